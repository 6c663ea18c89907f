"""Reading TOML tables with errors that name the file, the key and what it should hold."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from unshortcut.errors import InputError, unknown


@dataclass(frozen=True)
class Section:
    values: dict[str, Any]
    origin: str
    path: str = ""

    def allow(self, *keys: str) -> None:
        self.require_known("key", self.values, keys)

    def require_known(self, kind: str, names: Collection[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                raise self.error(str(unknown(kind, name, known)))

    def section(self, key: str) -> "Section":
        values = self.values.get(key, {})
        self._expect(key, isinstance(values, dict), "a table")
        return Section(values, self.origin, f"{self.path}.{key}".removeprefix("."))

    def sections(self, key: str) -> dict[str, "Section"]:
        parent = self.section(key)
        return {name: parent.section(name) for name in parent.values}

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        self._expect(key, value is None or (isinstance(value, str) and value.strip() != ""), "text in quotes")
        return value

    def count(self, key: str) -> int | None:
        value = self.values.get(key)
        self._expect(key, value is None or (type(value) is int and value >= 1), "a whole number from 1")
        return value

    def names(self, key: str) -> list[str]:
        """One name or a list of them."""
        value = self.values.get(key, [])
        names = value if isinstance(value, list) else [value]
        self._expect(key, all(isinstance(name, str) for name in names), "a list of names in quotes")
        return list(dict.fromkeys(names))

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}{f', [{self.path}]' if self.path else ''}: {message}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add this place to the errors of checks that know nothing of files."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def _expect(self, key: str, holds: bool, expected: str) -> None:
        if not holds:
            raise self.error(f"{key} must be {expected}, but got {self.values[key]!r}.")


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key. Anything else is replaced."""
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
