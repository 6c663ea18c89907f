"""A study is what `bench` runs: a program that fills tables, and keeps its cells and models through a `Run`.

`@study` registers one that is written in Python, and `grid.of_suite` makes one from a suite file.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unshortcut.benchmark import digests
from unshortcut.benchmark.folder import Folder, file_name, write_table
from unshortcut.benchmark.output.columns import Column
from unshortcut.benchmark.suite import Dataset
from unshortcut.benchmark.workers import Workers
from unshortcut.datasets.sources import read_listing
from unshortcut.engine.network import Network
from unshortcut.errors import unknown
from unshortcut.models.loading import ModelSource
from unshortcut.progress import log
from unshortcut.session import BoundModel, DataSource, Session

# By name: the title, and the columns by their keys in a line's values.
Tables = Mapping[str, tuple[str, Mapping[str, Column]]]

EMBEDDED = "fashion"
# With half of each class in other classes' colours, so that colour is no strong shortcut.
_EMBEDDED = Dataset(EMBEDDED, embedded=["t-shirt", "trouser", "pullover", "sneaker", "bag"], conflicting=0.5)


class Line(NamedTuple):
    """One measurement. Lines with the same table and row are averaged. `values` is None until it is finished."""

    table: str
    row: str
    seed: int
    values: dict[str, Any] | None


class Progress(NamedTuple):
    """The results so far: each dataset's lines, and the cells that results.json lists."""

    lines: dict[str, list[Line]]
    cells: list[dict[str, Any]]


class Inputs(NamedTuple):
    """Digests of the code, the rows and a dataset's settings. Its trained models may depend on less of the code."""

    cells: str
    models: str


@dataclass(frozen=True)
class Run:
    """One dataset of a study. Its cells and models outlive a killed run, and are reused while `inputs` stays."""

    dataset: str
    manifest: Path
    seeds: list[int]
    # The classes that --only names for this dataset. Empty means the study's own choice.
    classes: list[str]
    profile: str
    device: str
    folder: Folder
    inputs: Inputs
    # False for a dataset that only an earlier run into this folder asked for. Nothing new is measured on it.
    is_selected: bool = True

    def session(self, data: DataSource) -> Session:
        """For scoring models on the test rows of `data`."""
        return Session(data, {"device": self.device}, reads_test=True)

    def hits(self, model: ModelSource, data: DataSource, without: str | None = None) -> np.ndarray:
        return self.hits_of(self.session(data).open(model), without)

    def hits_of(self, bound: BoundModel, without: str | None = None) -> np.ndarray:
        """Whether the model is right on each test row, when it may not answer with the class `without`."""
        test = bound.images.in_split("test")
        logits = Network(bound.model).predict(test)
        logits[:, bound.outputs_named([without] if without else [])] = -np.inf
        return (logits.argmax(1) == test.labels).numpy()

    def rows(self, name: str, table: pd.DataFrame) -> Path:
        """A manifest of these rows."""
        file = self.folder.data(self.dataset) / f"{file_name(name)}.csv"
        write_table(file, table)
        return file

    def first_rows(self, per_class: Mapping[str, int]) -> Path:
        """A manifest with at most this many rows of each class, by split."""
        table = read_listing(self.manifest).table
        return self.rows(
            "first-rows", table[table.groupby(["label", "split"]).cumcount() < table["split"].map(per_class)]
        )

    def model_folder(self, name: str) -> Path:
        return self.folder.model(self.dataset, name, self.inputs.models)

    def model(self, name: str, make: Callable[[Path], object]) -> Path:
        """The folder called `name`, which `make(out)` writes unless it is there."""
        if not (out := self.model_folder(name)).exists():
            log.info("%s: making %s.", self.dataset, name)
            make(out)
        return out

    def load(self, place: Sequence[str], settings: Any = None) -> dict[str, Any] | None:
        """The cell at `place`, if it was stored with these inputs and `settings`."""
        return self.folder.load(place, digests.digest(self.inputs.cells, settings))

    def store(
        self, place: Sequence[str], content: dict[str, Any], settings: Any = None, maps: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Returns the cell as read back from JSON, so that a resumed run gives the same figures."""
        self.folder.store(place, digests.digest(self.inputs.cells, settings), content, maps)
        return self.load(place, settings) or {}

    def kept(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The JSON object called `name`, which `measure` gives unless it is there."""
        if (content := self.load(place := (self.dataset, name))) is not None:
            return content
        log.info("%s: measuring %s.", self.dataset, name)
        return self.store(place, measure())


@dataclass(frozen=True)
class Study:
    name: str
    # By their names in the tables.
    datasets: Mapping[str, Dataset]
    tables: Tables
    # Given a run for each of `datasets` that the folder holds. It yields at least once.
    program: Callable[[Mapping[str, Run], Workers], Iterator[Progress]]
    # The first is the default.
    profiles: Sequence[str] = ()
    # The datasets to run if none is named. Empty means all.
    defaults: Sequence[str] = ()
    # Its cells are independent, and each has its method's digest. Otherwise they depend on every method's code.
    is_grid: bool = False
    # What results.json says of it, beside its name and profile.
    settings: dict[str, Any] = field(default_factory=lambda: {"figures": []})

    @property
    def data(self) -> dict[str, Dataset]:
        """By the names that --data gives them."""
        return {each.name: each for each in self.datasets.values()}

    def profile(self, name: str | None) -> str | None:
        if name and name not in self.profiles:
            raise unknown(f"profile of the study {self.name}", name, self.profiles)
        return name or next(iter(self.profiles), None)

    def inputs(self, dataset: Dataset, folder: Folder) -> Inputs:
        files = [digests.of_input(each) for each in (dataset.model, dataset.base)]
        hints = {key: digests.of_input(value) for key, value in dataset.hints.items()}
        given = folder.load_data(dataset.name), dataset.attributes, dataset.train, files, hints
        cells = digests.digest(digests.of_package(methods=not self.is_grid), *given)
        return Inputs(cells, digests.digest(digests.of_training(), *given) if self.is_grid else cells)


Program = Callable[[Run], Iterator[Line]]
STUDIES: dict[str, Study] = {}


def study(
    name: str,
    *,
    datasets: Sequence[str],
    tables: Tables,
    seeds: int = 1,
    profiles: Sequence[str] = ("small",),
) -> Callable[[Program], Program]:
    """Register `program(run)` as `bench NAME`. The dataset `fashion` is embedded, and others need --data."""

    def register(program: Program) -> Program:
        if name in STUDIES:
            raise ValueError(f"Two studies are named {name!r}.")
        by_name = {each: replace(_EMBEDDED if each == EMBEDDED else Dataset(each), seeds=seeds) for each in datasets}
        default = EMBEDDED if EMBEDDED in datasets else datasets[0]
        STUDIES[name] = Study(name, by_name, tables, partial(_one_by_one, program), profiles, [default])
        return program

    return register


def _one_by_one(program: Program, runs: Mapping[str, Run], _: Workers) -> Iterator[Progress]:
    progress = Progress({name: [] for name, run in runs.items() if run.is_selected}, [])
    for name, lines in progress.lines.items():
        for line in program(runs[name]):
            lines.append(line)
            progress.cells.append({"dataset": name, "status": "done", **line._asdict()})
            yield progress
    yield progress
