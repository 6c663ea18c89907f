"""Typed options: dataclasses filled from `--set key=value` text or from Python values."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from unshortcut.errors import InputError, unknown

Options = TypeVar("Options")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def bounded(default: Any, *, above: float | None = None, least: float = 0, most: float = math.inf) -> Any:
    """A numeric field in `least..most`, or strictly over `above`."""
    return dataclasses.field(default=default, metadata={"above": above, "least": least, "most": most})


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes key=value, such as lr=1e-4, but got {assignment!r}.")
        values[key.strip()] = value.strip()
    return values


def build_options(kind: type[Options], values: Mapping[str, Any] | None, owner: str) -> Options:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(kind)
    typed = {}
    for given, value in (values or {}).items():
        key = str(given).replace("-", "_")
        if key not in fields:
            raise unknown(f"option of {owner}", str(given), fields)
        try:
            typed[key] = _convert(value, hints[key])
            _check_bounds(typed[key], fields[key].metadata)
        except ValueError as expected:
            raise InputError(f"Option {key} of {owner} must be {expected}, but got {value!r}.") from None
    return kind(**typed)


def _convert(value: Any, hint: Any) -> Any:
    """Return `value` as `hint`, or raise a ValueError that says what was expected."""
    text = str(value).strip()
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return None if text.lower() in ("none", "auto") else _convert(value, typing.get_args(hint)[0])
    if typing.get_origin(hint) is Literal:
        if text not in typing.get_args(hint):
            raise ValueError("one of " + ", ".join(typing.get_args(hint)))
        return text
    if hint is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text.lower()]
    if hint is str:
        return text
    try:
        number = hint(text)
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError("a whole number" if hint is int else "a finite number")


def _check_bounds(value: Any, bounds: Mapping[str, Any]) -> None:
    if value is None or not bounds:
        return
    if bounds["above"] is not None and value <= bounds["above"]:
        raise ValueError(f"above {bounds['above']}")
    if value < bounds["least"]:
        raise ValueError(f"at least {bounds['least']}")
    if value > bounds["most"]:
        raise ValueError(f"at most {bounds['most']}")
