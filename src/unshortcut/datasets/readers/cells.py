"""Labels and attribute values as the text of a table's cell, whatever library handed them over."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pandas as pd

from unshortcut.datasets.readers.csv_table import clean_name
from unshortcut.errors import InputError

LABEL_SEPARATOR = "|"
# What `astype(str)` makes of a missing value. "NA" and "None" are left alone, since people use them as values.
_MISSING = ("nan", "NaN", "<NA>", "NaT")


def plain(value: Any) -> Any:
    """Tensors and arrays as lists and numbers, and a sequence of one element as that element."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return plain(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def as_cell(value: Any) -> str:
    """One value as text. A missing one is blank."""
    value = plain(value)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if pd.api.types.is_scalar(value) and pd.isna(value) else clean_name(str(value))


def whole_number(text: str) -> str:
    """`1.0` as `1`: one missing value makes pandas store a column of integers as floats."""
    return text[:-2] if re.fullmatch(r"-?\d+\.0", text) else text


def tidy_attribute(cells: pd.Series) -> pd.Series:
    """Blank for every missing value, and one spelling for a number that the column has in two."""
    values = set(cells.fillna(""))
    spelling = {value: whole_number(value) if whole_number(value) in values else value for value in values}
    return cells.fillna("").map(spelling | dict.fromkeys(_MISSING, ""))


def join_labels(names: Iterable[str]) -> str:
    """An image's labels in one cell, in one order."""
    kept = sorted(set(names) - {""})
    for name in kept:
        if LABEL_SEPARATOR in name:
            raise InputError(f"The label {name!r} holds {LABEL_SEPARATOR!r}, which separates labels. Rename it.")
    return LABEL_SEPARATOR.join(kept)


def split_labels(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cell.split(LABEL_SEPARATOR))))


def typed_labels(cell: str) -> list[str]:
    """The names in `cat|dog`, or in a list as Python, JSON or numpy prints it."""
    if cell.startswith("[") and cell.endswith("]"):
        # numpy prints no commas, and Python would run its items together.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return list(map(as_cell, ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ",", cell))))
        return (
            cell[1:-1].split() if re.fullmatch(r"[\d.\s]+", cell[1:-1]) else typed_labels(cell[1:-1].replace(",", "|"))
        )
    return [] if cell in _MISSING else list(split_labels(cell))


def from_multi_hot(lists: list[list[str]]) -> list[list[int]] | None:
    """The positions of the ones, if the lists are vectors of 0 and 1. None if they are lists of labels."""
    flags = dict.fromkeys(("0", "0.", "0.0", "False"), False) | dict.fromkeys(("1", "1.", "1.0", "True"), True)
    widths = set(map(len, lists))
    if len(widths) != 1 or widths.pop() < 2 or not all(flags.keys() >= set(each) for each in lists):
        return None
    return [[index for index, flag in enumerate(each) if flags[flag]] for each in lists]
