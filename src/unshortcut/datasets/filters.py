"""FILTER: `label=bird,patch=red` picks the rows that meet every condition."""

import re

import numpy as np
import pandas as pd

from unshortcut.datasets.readers.cells import split_labels, whole_number
from unshortcut.datasets.readers.csv_table import clean_name, column_name
from unshortcut.errors import InputError, unknown

# A comma starts a new condition only before `column=`, so a value may hold commas.
_SEPARATOR = re.compile(r",(?=[^,=]+=)")


def parse_filter(text: str) -> dict[str, str]:
    conditions: dict[str, str] = {}
    for condition in _SEPARATOR.split(text):
        column, _, value = condition.partition("=")
        column, value = column_name(column), clean_name(value)
        if not column or not value:
            raise InputError(f"A filter reads column=value,column=value, but got {text!r}.")
        if conditions.setdefault(column, value) != value:
            raise InputError(f"The filter {text!r} gives {column!r} two values, so it matches no row.")
    return conditions


def matching(table: pd.DataFrame, conditions: dict[str, str]) -> np.ndarray:
    """Which rows meet every condition."""
    hits = np.ones(len(table), dtype=bool)
    for column, value in conditions.items():
        if column not in table:
            raise unknown("column", column, table.columns)
        hits &= table[column].isin(_cells_meeting(table[column], value)).to_numpy()
    return hits


def _cells_meeting(cells: pd.Series, value: str) -> list[str]:
    """`label=cat` is met by every set of labels that holds cat, and `site=1` by pandas' `1.0`."""
    return [
        cell
        for cell in cells.unique()
        if whole_number(value) == whole_number(cell) or (cells.name == "label" and value in split_labels(cell))
    ]


def split_by_filter(table: pd.DataFrame, conditions: dict[str, str]) -> np.ndarray:
    """Like `matching`, for training rows that must fall on both sides of the filter."""
    hits, text = matching(table, conditions), format_filter(conditions)
    for column, value in conditions.items():
        if not _cells_meeting(table[column], value):
            raise unknown(column, value, table[column], f"The filter {text!r} matches no row.")
    if not hits.any():
        raise InputError(f"The filter {text!r} matches no row of the train split. Loosen it.")
    if hits.all():
        raise InputError(f"The filter {text!r} matches every row of the train split. Narrow it.")
    return hits


def format_filter(conditions: dict[str, str]) -> str:
    return ",".join(f"{column}={value}" for column, value in conditions.items())
