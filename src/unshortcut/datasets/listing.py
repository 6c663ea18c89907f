"""DATA as one table, before any image is opened."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import pandas as pd
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.pictures import WHOLE, Reading, as_seen, check_pictures, file_content, file_sizes, open_picture
from unshortcut.datasets.readers.cells import join_labels, split_labels
from unshortcut.datasets.readers.csv_table import column_name, refuse_blanks
from unshortcut.errors import InputError, unknown

RESERVED_COLUMNS = ("file_name", "label", "split", "pair")
# The columns of `discover`'s concepts start so. The subject is a concept too, so they serve only when named.
CONCEPT_COLUMN = "concept_"
MAX_GUESSED_VALUES = 20
# `id` and `name` count only alone, since `site_id` and `scanner_name` are ordinary attributes.
_ABOUT_PEOPLE = re.compile(
    r"(?<![a-z])(owner|user|customer|client|patient|person|subject|author|photographer|uploader|e?mail)"
    r"(s|id|name)?(?![a-z])|^(id|(first|last|full|sur)?_?name)$"
)
LABELS_AS_INDICES = caveat("labels-as-indices")


@dataclass(frozen=True)
class Items:
    """The way to images that are no files on disk, by their keys. Either may give the bytes of an image file."""

    image: Callable[[str], Any]
    # The image before the user's transform.
    original: Callable[[str], Any]
    # The Datasets behind the keys, which then read `part/position`.
    parts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    """Rows of `file_name`, `label`, `split` and attributes, all text, indexed by the user's row number."""

    table: pd.DataFrame
    origin: str
    # Set for a Dataset or an archive, whose file names are only keys.
    items: Items | None = None
    class_names: tuple[str, ...] | None = None
    # Some row has several labels or none. Its `label` then reads "cat|dog", or is blank.
    multi_label: bool = False
    # What the reader assumed or left out. The user has been told, and the record should keep it.
    notes: Notes = field(default_factory=Notes)
    # The labels came as indices, and `class_names` were found behind them.
    is_numbered: bool = False
    # The tables and folders that gave the labels, where `origin` is a folder.
    labelled_by: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """One line on what was read."""
        names, counts = sorted(self.label_names()), self.table["split"].value_counts()
        splits = ", ".join(f"{counts[split]:,} {split}" for split in ("train", "val", "test") if split in counts)
        kind = "label" if self.multi_label else "class"
        kind += "" if len(names) == 1 else "s" if self.multi_label else "es"
        return (
            f"Read {len(self.table):,} image{'s' * (len(self.table) != 1)} ({splits}) "
            f"{'with' if self.multi_label else 'in'} {len(names):,} {kind} ({_first(names, 10)}) "
            f"from {_first(self.labelled_by or [self.origin], 4)}."
        )

    @property
    def files(self) -> list[str]:
        return [] if self.items else self.table["file_name"].tolist()

    @property
    def datasets(self) -> list[Any]:
        """The user's own Datasets that the images come from."""
        return list(self.items.parts.values()) if self.items else []

    @property
    def fetch_item(self) -> Callable[[str], Any] | None:
        """`open`, where the file names are only keys."""
        return self.open if self.items else None

    def open(self, file_name: str, reading: Reading = WHOLE) -> Any:
        """A picture as a person sees it, or whatever else a Dataset gives."""
        item = self.items.image(file_name) if self.items else None
        if self.items and not isinstance(item, bytes):
            return as_seen(item, reading) if isinstance(item, Image.Image) else item
        return open_picture(file_name, None if item is None else io.BytesIO(item), reading)

    def original(self, file_name: str) -> Any:
        """The bytes of a row's file wherever there is one, or else its image before any transform."""
        return self.items.original(file_name) if self.items else file_content(file_name)

    def subset(self, file_names: Sequence[str]) -> Subset[Any]:
        """These rows as the user's own Dataset gives them, or without one, as pairs of a picture and its label."""
        if not (self.items and self.items.parts):
            return Subset(_Labelled(self, file_names), range(len(file_names)))
        keys = [name.rpartition("/") for name in file_names]
        used = {part: self.items.parts[part] for part, _, _ in keys}
        starts = dict(zip(used, accumulate(map(len, used.values()), initial=0), strict=False))
        whole = next(iter(used.values())) if len(used) == 1 else ConcatDataset(used.values())
        return Subset(whole, [starts[part] + int(position) for part, _, position in keys])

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
        notes.add(
            LABELS_AS_INDICES, "The model names no classes, so each label of the Dataset is taken as an output's index."
        )
        return {name: f"#{index}" for index, name in enumerate(self.class_names or ())}

    def with_files(self, files: Sequence[str], split: str) -> "Listing":
        """With rows for these files on disk, blank but for their split."""
        if not files:
            return self
        table = pd.concat([self.table, pd.DataFrame({"file_name": pd.Series(files, dtype=object), "split": split})])
        on_disk, items = set(files), self.items

        def reader(read: Callable[[str], Any]) -> Callable[[str], Any]:
            return lambda name: file_content(name) if name in on_disk else read(name)

        items = items and replace(items, image=reader(items.image), original=reader(items.original))
        return replace(self, table=table.fillna(""), items=items)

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
        """Columns with a few repeated values that are not just the label under another name.

        A guessed column's values go into records and reports, so those that may name people are never guessed.
        """
        extra = (column for column in self.table if column not in RESERVED_COLUMNS)
        return [
            column
            for column in extra
            if not column.startswith(CONCEPT_COLUMN)
            and 2 <= self.table[column].replace("", None).nunique() <= MAX_GUESSED_VALUES
            and not names_people(self.table[column])
            and self.table.groupby("label")[column].nunique().max() > 1
        ]

    def verify(self) -> str:
        """Check once that the image files can be read, and return `digest`."""
        return self._verified

    @cached_property
    def digest(self) -> str:
        """A hash of the rows and of the files' sizes. No file is opened, and a missing one is refused."""
        digest = hashlib.sha256(self.table.drop(columns="file_name").to_csv(index=False).encode())
        if not self.items:
            digest.update(repr(file_sizes(self.table["file_name"], self.origin)).encode())
        return digest.hexdigest()

    @cached_property
    def _verified(self) -> str:
        digest = self.digest
        check_pictures(self.files)
        return digest


def _first(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if len(names) > count else "")


def names_people(cells: pd.Series) -> bool:
    return bool(_ABOUT_PEOPLE.search(str(cells.name))) or any("@" in str(value) for value in cells.unique())


class _Labelled(Dataset[tuple[Image.Image, str]]):
    def __init__(self, listing: Listing, file_names: Sequence[str]) -> None:
        labels = dict(zip(listing.table["file_name"], listing.table["label"], strict=True))
        self._open, self._rows = listing.open, [(name, labels[name]) for name in file_names]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, str]:
        name, label = self._rows[index]
        return self._open(name), label
