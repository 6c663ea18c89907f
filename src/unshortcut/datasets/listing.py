"""DATA as one table, before any image is opened."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from unshortcut.datasets.csv_table import column_name, refuse_blanks
from unshortcut.datasets.pictures import check_pictures, open_picture
from unshortcut.errors import InputError, unknown

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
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

    @property
    def files(self) -> list[str]:
        return [] if self.fetch_item else list(self.table["file_name"])

    def open(self, file_name: str) -> Any:
        return (self.fetch_item or open_picture)(file_name)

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
