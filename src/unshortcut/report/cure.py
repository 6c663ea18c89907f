"""The `debias` command that removes some of what `discover` found."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from unshortcut.commands import shell_command


@dataclass(frozen=True)
class Cure:
    """A shell command, or a Python call if an input is a Python object."""

    model: object
    data: object
    flags: Mapping[str, Any]
    # Without a manifest to name columns in, `debias` finds the confirmed cues again by itself.
    has_columns: bool
    # The user's edits as they were given, by name.
    edits: Mapping[str, object]

    def __call__(self, names: Sequence[str]) -> str:
        """`names` are those of columns and edits."""
        return "".join(text for _, text in self.pieces(names))

    def pieces(self, names: Sequence[str]) -> list[tuple[str | None, str]]:
        """The command for all of `names`. A piece with a name can be left out, and the rest is still valid."""
        edits = [name for name in names if name in self.edits]
        columns = [name for name in names if name not in edits and self.has_columns]
        flags = {flag: value for flag, value in self.flags.items() if value is not None}
        inputs = self.model, self.data, *flags.values()
        if all(isinstance(each, str | int | os.PathLike) for each in (*inputs, *map(self.edits.get, edits))):
            out = next(name for n in count(1) if not Path(name := "debiased" + f"-{n}" * (n > 1)).exists())
            start = shell_command("debias", inputs[:2], {})
            return [
                (None, start),
                *((name, f" --attribute {shlex.quote(name)}") for name in columns),
                *((name, f" --edit {shlex.quote(str(self.edits[name]))}") for name in edits),
                (None, shell_command("debias", inputs[:2], flags | {"--out": out}).removeprefix(start)),
            ]
        keywords = {flag.removeprefix("--").replace("-", "_"): value for flag, value in flags.items()}
        functions = [_spelled(self._variable(name), self.edits[name]) for name in edits]
        return [
            (None, f"unshortcut.debias({_spelled('model', self.model)}, {_spelled('data', self.data)}"),
            *_listed("", columns, [*map(repr, columns)]),
            *_listed("edits=", edits, functions),
            (None, "".join(f", {key}={_spelled(key, value)}" for key, value in keywords.items()) + ")"),
        ]

    def _variable(self, edit: str) -> str:
        name = getattr(self.edits[edit], "__name__", "")
        return name if name.isidentifier() else f"edits[{[*self.edits].index(edit)}]"


def _listed(keyword: str, names: list[str], texts: list[str]) -> list[tuple[str | None, str]]:
    items = [(name, text + ", " * (name != names[-1])) for name, text in zip(names, texts, strict=True)]
    return [(None, f", {keyword}["), *items, (None, "]")] if names else []


def _spelled(name: str, value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return repr(value) if isinstance(value, str | int) else name
