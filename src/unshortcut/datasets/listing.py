"""DATA as one table, before any image is opened."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from unshortcut.caveats import Notes
from unshortcut.datasets.pictures import check_pictures, open_picture
from unshortcut.datasets.readers.cells import join_labels, split_labels
from unshortcut.datasets.readers.csv_table import column_name, refuse_blanks
from unshortcut.errors import InputError, unknown

RESERVED_COLUMNS = ("file_name", "label", "split", "pair")
MAX_GUESSED_VALUES = 20


@dataclass(frozen=True)
class Listing:
    """Rows of `file_name`, `label`, `split` and attributes, all text, indexed by the user's row number."""

    table: pd.DataFrame
    origin: str
    # Set for a torch Dataset, whose file names are only keys.
    fetch_item: Callable[[str], Any] | None = None
    class_names: tuple[str, ...] | None = None
    # Some row has several labels or none. Its `label` then reads "cat|dog", or is blank.
    multi_label: bool = False
    # What the reader assumed or left out. The user has been told, and the record should keep it.
    notes: tuple[str, ...] = ()
    # The labels came as indices, and `class_names` were found behind them.
    is_numbered: bool = False

    @property
    def files(self) -> list[str]:
        return [] if self.fetch_item else list(self.table["file_name"])

    def open(self, file_name: str) -> Any:
        return (self.fetch_item or open_picture)(file_name)

    def label_sets(self) -> list[tuple[str, ...]]:
        """Each row's labels, for a model that gives several."""
        return list(map(split_labels, self.table["label"]))

    def label_names(self) -> list[str]:
        cells = self.table["label"].unique()
        return list(
            dict.fromkeys(name for cell in cells for name in (split_labels(cell) if self.multi_label else [cell]))
        )

    def renamed(self, names: Mapping[str, str]) -> "Listing":
        def rename(cell: str) -> str:
            if self.multi_label:
                return join_labels(names.get(name, name) for name in split_labels(cell))
            return names.get(cell, cell)

        return replace(self, table=self.table.assign(label=[rename(cell) for cell in self.table["label"]]))

    def by_number(self, outputs: Sequence[str], notes: Notes) -> dict[str, str]:
        """A label map from the Dataset's names back to its indices, for a model whose outputs are only numbered."""
        is_unnamed = all(name in (str(i), f"#{i}", f"LABEL_{i}") for i, name in enumerate(outputs))
        if not (self.is_numbered and is_unnamed and set(outputs).isdisjoint(self.class_names or ())):
            return {}
        notes.add("The model names no classes, so each label of the Dataset is taken as an output's index.")
        return {name: f"#{index}" for index, name in enumerate(self.class_names or ())}

    def without_test(self) -> "Listing":
        kept = self.table[self.table["split"] != "test"]
        if not (kept["split"] == "train").any():
            raise InputError(
                f"{self.origin} has no train rows. Mark some rows as train: test rows are never learned from."
            )
        return replace(self, table=kept)

    def attribute_columns(self, names: Iterable[str]) -> list[str]:
        """The named columns in the table's spelling, each checked to be there and filled."""
        known = [column for column in self.table if column not in RESERVED_COLUMNS]
        columns = list(dict.fromkeys(map(column_name, names)))
        for column in columns:
            if column not in known:
                raise unknown("attribute column", column, known, "Attributes are extra columns of a manifest.")
        refuse_blanks(self.table, columns, self.origin)
        return columns

    def likely_attributes(self) -> list[str]:
        """Columns with a few repeated values that are not just the label under another name."""
        extra = (column for column in self.table if column not in RESERVED_COLUMNS)
        return [
            column
            for column in extra
            if 2 <= self.table[column].replace("", None).nunique() <= MAX_GUESSED_VALUES
            and self.table.groupby("label")[column].nunique().max() > 1
        ]

    def verify(self) -> str:
        """Check the image files, and return a hash of the rows and of the files' sizes."""
        digest = hashlib.sha256(self.table.drop(columns="file_name").to_csv(index=False).encode())
        if not self.fetch_item:
            digest.update(repr(check_pictures(self.table["file_name"], self.origin)).encode())
        return digest.hexdigest()
