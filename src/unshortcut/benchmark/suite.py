"""A suite, once its file has been read and checked."""

from dataclasses import dataclass
from typing import Any

from unshortcut.engine.job import JobKind

# The row of the model that every method starts from.
ORIGINAL = "original"
# The table of every method at each of some fixed rates.
SWEEP = "sweep"
PLOTS = ("shortcut", "partition", "grad-cam")


@dataclass(frozen=True)
class Dataset:
    name: str
    # A class to forget, or else a filter for the biased rows.
    target: str | None
    forget: str | None
    attributes: list[str]
    seeds: int
    # Arguments of `train`.
    train: dict[str, Any]
    # The most rows to keep of each split.
    limit: dict[str, int]
    # The classes of the embedded images, for a dataset that needs no manifest.
    embedded: list[str] | None

    @property
    def job(self) -> JobKind:
        return "forget" if self.target else "debias"


@dataclass(frozen=True)
class Variant:
    """A method with its options, the tuning budget included."""

    method: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    # The names of the rows, for each dataset.
    rows: dict[str, list[str]]
    columns: list[str]
    # Fewer seeds than the datasets have, for a table that is costly.
    seeds: int | None


@dataclass(frozen=True)
class Suite:
    name: str
    profile: str | None
    datasets: dict[str, Dataset]
    variants: dict[str, Variant]
    tables: list[Table]
    # The names of the plots. Stored runs hold them under this key.
    figures: list[str]

    def seed_count(self, table: Table, dataset: str) -> int:
        count = self.datasets[dataset].seeds
        return min(count, table.seeds or count)

    def is_swept(self, row: str) -> bool:
        """A point of the sweep is measured for accuracy alone."""
        shown_in = {table.name for table in self.tables for rows in table.rows.values() if row in rows}
        return row != ORIGINAL and shown_in == {SWEEP} and "lr" in self.variants[row].options
