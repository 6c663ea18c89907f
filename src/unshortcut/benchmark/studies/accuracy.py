"""Accuracy against time: the default for a class and for images, retraining cut short, and full retraining."""

import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unshortcut.api.forget import forget
from unshortcut.api.recipes import TINY_RECIPE
from unshortcut.api.train import train
from unshortcut.benchmark.output.columns import COLUMNS, Column
from unshortcut.benchmark.study import Line, Run, study
from unshortcut.datasets.sources import read_listing
from unshortcut.errors import unknown
from unshortcut.models.hardware import choose_device

DATASETS = ("cifar10", "leaves", "bar", "cub", "cub-dinov2", "fashion")
# By profile: the image size, the most images of each class, and the budgets besides the default's own.
SIZES = {"small": 64, "full": 224}
PER_CLASS = {"small": {"train": 100, "val": 30, "test": 100}, "full": {"train": 10**6, "val": 200, "test": 10**6}}
BUDGETS = {"small": (0.1, 0.25), "full": (0.05, 0.1, 0.25)}
SHORT_SHARES = {"small": (0.1, 0.25), "full": (0.05, 0.1, 0.25, 0.5)}
DINOV2, DINOV2_PATCH = "vit_small_patch14_dinov2.lvd142m", 14
# Of the train rows: those that are removed, and those that become val rows where DATA has none.
REMOVED_EVERY, VAL_EVERY = 20, 6

_COLUMNS = {
    "accuracy": Column("Test accuracy", "higher"),
    "lead": Column("Less retraining's", "higher"),
    "worst": Column("Worst class, less retraining's", "higher"),
    "time": Column("Share of retraining's time", "lower", 2),
    "exact": Column("Exact", "yes", None),
    "goal": COLUMNS["goal"],
}
TABLES = {"class": ("Forgetting a class", _COLUMNS), "images": ("Forgetting one image in 20", _COLUMNS)}

Measured = dict[str, Any]


@study("accuracy", datasets=DATASETS, tables=TABLES, seeds=3, profiles=tuple(SIZES))
def accuracy(run: Run) -> Iterator[Line]:
    trials = _Trials(run)
    for table in TABLES:
        references = [trials.measure(table, "retrain", seed, method="retrain") for seed in run.seeds]
        for seed, reference in zip(run.seeds, references, strict=True):
            rows: dict[str, dict[str, Any]] = {"default": {}}
            rows |= {f"default, budget {budget:g}": {"budget": budget} for budget in BUDGETS[run.profile]}
            for share in SHORT_SHARES[run.profile]:
                options = {"share": share, "lr": trials.short_rate}
                rows[f"retrain-short, share {share:g}"] = {"method": "retrain-short", "options": options}
            for row, arguments in rows.items():
                yield Line(table, row, seed, _compared(trials.measure(table, row, seed, **arguments), references))
            yield Line(table, "retrain", seed, _compared(reference, references))


class _Trials:
    def __init__(self, run: Run) -> None:
        self._run, self._table = run, _rows(run)
        labels = sorted(set(self._table["label"]))
        for name in set(run.classes) - set(labels):
            raise unknown(f"class of {run.dataset}", name, labels)
        self._class, self._manifest = (run.classes or labels)[0], run.rows("accuracy", self._table)
        # Other work on the machine adds no processor time. A GPU's time does not show in it.
        self._clock = time.process_time if choose_device(run.device).type == "cpu" else time.perf_counter

    @cached_property
    def _original(self) -> Path:
        run, size = self._run, SIZES[self._run.profile]
        recipe: dict[str, Any] = TINY_RECIPE if run.dataset == "fashion" else {"size": size}
        if run.dataset.endswith("dinov2"):
            recipe = {"arch": DINOV2, "size": DINOV2_PATCH * round(size / DINOV2_PATCH)}
        # Another seed than the results', which would otherwise share its batches.
        seed = max(run.seeds) + 1
        return run.model("original", lambda out: train(self._manifest, out=out, seed=seed, device=run.device, **recipe))

    @cached_property
    def short_rate(self) -> float:
        """The baseline's rate is searched once, on val rows, and that time is not counted."""

        def search() -> Measured:
            record = forget(
                self._original, self._manifest, self._class, method="retrain-short", device=self._run.device
            ).record
            return {"lr": record["options"]["lr"], "search": record["search"]}

        return float(self._run.kept("short-rate", search)["lr"])

    def measure(self, table: str, row: str, seed: int, **arguments: Any) -> Measured:
        """The whole call is timed, with loading, decoding and every check."""

        def measure() -> Measured:
            named: dict[str, Any] = {"classes": self._class} if table == "class" else {"forget": "request=erase"}
            original, start = self._original, self._clock()
            result = forget(original, self._manifest, seed=seed, device=self._run.device, **named, **arguments)
            seconds, test = self._clock() - start, self._table[self._table["split"] == "test"]
            hits = pd.Series(100.0 * self._run.hits(result.model, self._manifest), test["label"].to_numpy())
            hits = hits.drop(self._class) if table == "class" else hits
            measured = {"accuracy": hits.mean(), "classes": hits.groupby(level=0).mean().to_dict(), "seconds": seconds}
            return measured | {key: result.record[key] for key in ("exact", "goal_met", "accuracy_change", "options")}

        return self._run.kept(f"{table}-{self._class}-{row}-{seed}", measure)


def _rows(run: Run) -> pd.DataFrame:
    table = read_listing(run.manifest).table[["file_name", "label", "split"]].copy()
    if not (table["split"] == "val").any():
        table.loc[(table["split"] == "train") & (table.groupby("label").cumcount() % VAL_EVERY == 0), "split"] = "val"
    table = table[table.groupby(["label", "split"]).cumcount() < table["split"].map(PER_CLASS[run.profile])]
    is_removed = (table["split"] == "train") & (table.groupby("split").cumcount() % REMOVED_EVERY == 0)
    return table.assign(request=np.where(is_removed, "erase", "none"))


def _compared(ours: Measured, references: list[Measured]) -> dict[str, Any]:
    """Against the mean of the retrainings."""
    theirs = pd.DataFrame(references)
    by_class = pd.Series(ours["classes"]) - pd.DataFrame(list(theirs["classes"])).mean()
    values = {"accuracy": ours["accuracy"], "lead": ours["accuracy"] - theirs["accuracy"].mean()}
    values |= {"worst": by_class.min(), "time": ours["seconds"] / theirs["seconds"].mean(), "seconds": ours["seconds"]}
    figures = {key: float(value) for key, value in values.items()}
    return figures | {"exact": "yes" if ours["exact"] else "no", "goal": "met" if ours["goal_met"] else "missed"}
