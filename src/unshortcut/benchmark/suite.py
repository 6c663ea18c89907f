"""A suite, once its file has been read and checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unshortcut.engine.job import JobKind

# The row of the model that every method starts from.
ORIGINAL = "original"
# The method whose rows are the others' reference.
RETRAIN = "retrain"
# The table of every method at each of some fixed rates.
SWEEP = "sweep"
PLOTS = ("shortcut", "partition", "grad-cam")


@dataclass(frozen=True)
class Dataset:
    """With several `classes`, a suite holds it once for each, as NAME/CLASS. They share the rows and the originals."""

    name: str
    # A class to forget, or else a filter for the biased rows. A study has neither.
    target: str | None = None
    forget: str | None = None
    classes: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    seeds: int = 1
    manifest: str | None = None
    # The most rows to keep of each split.
    limit: dict[str, int] = field(default_factory=dict)
    # For a dataset that needs no manifest: the embedded classes, and the share of each in another's colour.
    embedded: list[str] | None = None
    conflicting: float = 0.05
    # The original is the user's `model`, or else it is trained with these arguments of `train`.
    train: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    # The verbs' arguments that describe `model`, such as `arch` and `labels`.
    hints: dict[str, Any] = field(default_factory=dict)
    base: str | None = None
    trainer: str | None = None

    @property
    def job(self) -> JobKind:
        return "forget" if self.target else "debias"


@dataclass(frozen=True)
class Variant:
    """A method with its options, the tuning budget included."""

    method: str
    options: dict[str, Any]
    # It is given the class's images alone.
    alone: bool = False
    # It is one of a table's rates, and so never attacked.
    swept: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    # The names of the rows, for each dataset.
    rows: dict[str, list[str]]
    columns: list[str]
    # Fewer seeds than the datasets have, for a table that is costly.
    seeds: int | None
    # It has rates.
    swept: bool


@dataclass(frozen=True)
class Suite:
    name: str
    profile: str | None
    datasets: dict[str, Dataset]
    variants: dict[str, Variant]
    tables: list[Table]
    # The names of the plots. Stored runs hold them under this key.
    figures: list[str]
    # Where the suite's file lies, and so the user's code may too.
    folder: Path

    def seed_count(self, table: Table, dataset: str) -> int:
        count = self.datasets[dataset].seeds
        return min(count, table.seeds or count)

    def trainer(self, dataset: str, row: str) -> str | None:
        """The user's training function, if it makes this row."""
        return self.datasets[dataset].trainer if row != ORIGINAL and self.variants[row].method == RETRAIN else None

    def is_swept(self, row: str) -> bool:
        return row != ORIGINAL and self.variants[row].swept


def main_rows(tables: Iterable[Mapping[str, list[str]]], dataset: str) -> list[str]:
    """From each table's `rows`. A dataset's first table holds its methods, and later ones hold variants of them."""
    return next((rows[dataset] for rows in tables if dataset in rows), [])
