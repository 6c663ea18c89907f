"""Typed options: dataclasses filled from `--set key=value` text or from Python values. pydantic checks each value."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from unshortcut.errors import InputError, unknown

Options = TypeVar("Options")

_FINITE = ConfigDict(allow_inf_nan=False)
# What a value must be, by the first word of pydantic's error type or by all of it.
_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a finite number",
    "finite": "a finite number",
    "string": "text in quotes",
    "list": "a list",
    "dict": "a table",
    "model": "a table",
    "literal": "one of {expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:g}",
}


def bounded(default: Any, *, above: float | None = None, least: float = 0, most: float | None = None) -> Any:
    """A numeric field in `least..most`, or strictly over `above`."""
    lowest = {"ge": least} if above is None else {"gt": above}
    return dataclasses.field(default=default, metadata=lowest | {"le": most})


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes key=value, such as lr=1e-4, but got {assignment!r}.")
        values[key.strip()] = value.strip()
    return values


def build_options(kind: type[Options], values: Mapping[str, Any] | None, owner: str) -> Options:
    bounds = {field.name: field.metadata for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    hints, typed = get_type_hints(kind), {}
    for given, value in (values or {}).items():
        # A value is read as its text, so a Python caller and --set get the same answer.
        key, text = str(given).replace("-", "_"), str(value).strip()
        if key not in bounds:
            raise unknown(f"option of {owner}", str(given), bounds)
        is_unset = type(None) in get_args(hints[key]) and text.lower() in ("none", "auto")
        hint: Any = Annotated[hints[key], Field(**bounds[key])]
        try:
            typed[key] = None if is_unset else TypeAdapter(hint, config=_FINITE).validate_python(text)
        except ValidationError as error:
            raise InputError(f"Option {key} of {owner} must be {expected(error)}, but got {value!r}.") from None
    return kind(**typed)


def expected(error: ValidationError) -> str:
    """What the first value that pydantic refused must be."""
    first = error.errors()[0]
    wording = _EXPECTED.get(first["type"]) or _EXPECTED.get(first["type"].partition("_")[0])
    if wording is None:
        return f"valid ({first['msg']})"
    return wording.format(**first.get("ctx", {})).replace("' or '", ", ").replace("'", "")
