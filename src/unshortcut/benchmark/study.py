"""What a study is given, what it yields, and the list of them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unshortcut import records
from unshortcut.api.session import DataSource, Session
from unshortcut.benchmark.folder import MODELS_FOLDER, Folder, file_name, write_whole
from unshortcut.benchmark.output.columns import Column
from unshortcut.datasets.readers.paths import read_listing
from unshortcut.engine.network import Network
from unshortcut.models.loading import ModelSource
from unshortcut.progress import log


class Line(NamedTuple):
    """One measurement. Lines with the same table and row are averaged, and results.json also keeps each."""

    table: str
    row: str
    seed: int
    values: dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One dataset of a study. What is made through `model` and `kept` outlives a killed run."""

    dataset: str
    manifest: Path
    seeds: list[int]
    # The classes that --only names for this dataset. Empty means the study's own choice.
    classes: list[str]
    profile: str
    device: str
    folder: Folder

    def session(self, data: DataSource) -> Session:
        """For scoring models on the test rows of `data`."""
        return Session(data, {"device": self.device}, reads_test=True)

    def hits(self, model: ModelSource, data: DataSource) -> np.ndarray:
        """Whether the model is right on each test row."""
        joined = self.session(data).open(model)
        test = joined.images.in_split("test")
        return (Network(joined.model).predict(test).argmax(1) == test.labels).numpy()

    def rows(self, name: str, table: pd.DataFrame) -> Path:
        """A manifest of these rows."""
        file = self.folder.data(self.dataset) / f"{file_name(name)}.csv"
        write_whole(file, table.to_csv(index=False))
        return file

    def first_rows(self, per_class: Mapping[str, int]) -> Path:
        """A manifest with at most this many rows of each class, by split."""
        table = read_listing(self.manifest).table
        return self.rows(
            "first-rows", table[table.groupby(["label", "split"]).cumcount() < table["split"].map(per_class)]
        )

    def model(self, name: str, make: Callable[[Path], object]) -> Path:
        """The folder called `name`, which `make(out)` writes unless it is there."""
        out = self.folder.path / MODELS_FOLDER / file_name(self.dataset) / file_name(name)
        if not out.exists():
            log.info("%s: making %s.", self.dataset, name)
            make(out)
        return out

    def kept(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The JSON object called `name`, which `measure` gives unless it is there."""
        file = self.folder.path / "cells" / file_name(self.dataset) / f"{file_name(name)}.json"
        if not file.exists():
            log.info("%s: measuring %s.", self.dataset, name)
            write_whole(file, records.to_json(measure()))
        return records.read_json(file)


Program = Callable[[Run], Iterator[Line]]


@dataclass(frozen=True)
class Study:
    name: str
    datasets: Sequence[str]
    # By name: the title, and the columns by their keys in a line's values.
    tables: Mapping[str, tuple[str, Mapping[str, Column]]]
    seeds: int
    profiles: Sequence[str]
    program: Program


STUDIES: dict[str, Study] = {}


def study(
    name: str,
    *,
    datasets: Sequence[str],
    tables: Mapping[str, tuple[str, Mapping[str, Column]]],
    seeds: int = 1,
    profiles: Sequence[str] = ("small",),
) -> Callable[[Program], Program]:
    """Register `program(run)` as `bench NAME`. The dataset `fashion` is embedded, and others need --data."""

    def register(program: Program) -> Program:
        if name in STUDIES:
            raise ValueError(f"Two studies are named {name!r}.")
        STUDIES[name] = Study(name, datasets, tables, seeds, profiles, program)
        return program

    return register
