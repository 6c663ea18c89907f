"""Accuracy against time: the recipe beside timm's, and the default for a class and for images beside retraining."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unshortcut import records
from unshortcut.api.forget import forget
from unshortcut.api.train import train
from unshortcut.benchmark.experiments.timm_training import train_as_timm
from unshortcut.benchmark.output.columns import COLUMNS, Column
from unshortcut.benchmark.study import Line, Run, study
from unshortcut.datasets.sources import read_listing
from unshortcut.engine.recipe import Stage
from unshortcut.engine.training import Learner
from unshortcut.errors import unknown
from unshortcut.models.hardware import choose_device, repeatable
from unshortcut.models.loading import ModelSource
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.recipes import TINY_RECIPE, recorded_recipe, starting_model

DINOV2, RESNET_50 = "vit_small_patch14_dinov2.lvd142m", {"arch": "resnet50.a1_in1k", "size": 224}
# What `train` is told, by profile. The small one's images are as large as two CPU cores can bear.
MODELS: dict[str, dict[str, dict[str, Any]]] = {
    "small": {
        "cifar10": {"arch": "resnet18.tv_in1k", "size": 32},
        "leaves": {"size": 64},
        "styles": {"size": 64},
        "bar": {"size": 96},
        "cub": {"arch": DINOV2, "size": 98},
        "fashion": TINY_RECIPE,
    },
    "full": {
        **dict.fromkeys(("cifar10", "leaves", "styles", "bar"), RESNET_50),
        "cub": {"arch": DINOV2, "size": 224},
        "fashion": TINY_RECIPE,
    },
}
# The small profile's rows of each class, where DATA is too large for it.
PER_CLASS = {"cifar10": {"train": 120, "val": 20, "test": 200}}
# The values of --budget.
BUDGETS = {"small": (0.25,), "full": (0.05, 0.1, 0.25, 0.5)}
# Of the train rows: those that are removed, and those that become val rows where DATA has none.
REMOVED_EVERY, VAL_EVERY, MOST_VAL_PER_CLASS = 20, 6, 200
# The search for timm's rate takes steps of this factor.
RATE_STEP = 3

_TEST, _EXACT = Column("Test accuracy", "higher"), Column("Exact", "yes", None)
_COLUMNS = {
    "accuracy": _TEST,
    "lead": Column("Less retraining's", "higher"),
    "worst": Column("Worst class, less retraining's", "higher"),
    "time": Column("Share of retraining's time", "lower", 2),
    "exact": _EXACT,
    "goal": COLUMNS["goal"],
}
TABLES = {
    "recipe": ("Training", {"accuracy": _TEST, "time": Column("Share of the recipe's time", "lower", 2)}),
    "class": ("Forgetting a class", _COLUMNS),
    "images": ("Forgetting one image in 20", _COLUMNS),
}

Measured = dict[str, Any]


@study("accuracy", datasets=tuple(MODELS["small"]), tables=TABLES, seeds=3, profiles=tuple(MODELS))
def accuracy(run: Run) -> Iterator[Line]:
    """--only DATASET/PART picks `recipe`, `images` or a class. The small profile repeats only the default."""
    trials = _Trials(run)
    for part in set(run.classes) - {*trials.labels, "recipe", "images"}:
        raise unknown(f"part of {run.dataset}", part, [*trials.labels, "recipe", "images"])
    for part in run.classes or ("recipe", trials.labels[0], "images"):
        yield from trials.recipes() if part == "recipe" else trials.removals(None if part == "images" else part)


class _Trials:
    def __init__(self, run: Run) -> None:
        self._run, self._table = run, _rows(run)
        self.labels, self._manifest = sorted(set(self._table["label"])), run.rows("accuracy", self._table)
        self._few_seeds = run.seeds[:1] if run.profile == "small" else run.seeds
        # Other work on the machine adds no processor time. A GPU's time does not show in it.
        self._clock = time.process_time if choose_device(run.device).type == "cpu" else time.perf_counter

    def recipes(self) -> Iterator[Line]:
        ours = self._scores(self._original) | {"seconds": records.read(self._original)["seconds"]}
        frozen = self._run.kept("frozen", lambda: self._from_base(None))
        # From the recipe's rate and a higher one, on in the direction that gains on the val rows.
        tried = {power: self._timms(power) for power in (0, 1)}
        while (best := max(tried, key=lambda power: tried[power]["val"])) in (min(tried), max(tried)):
            power = best + (1 if best == max(tried) else -1)
            tried[power] = self._timms(power)
        for row, measured in {"recipe": ours, "frozen backbone": frozen, "timm, tuned": tried[best]}.items():
            values = {"accuracy": measured["accuracy"], "time": measured["seconds"] / ours["seconds"]}
            yield Line("recipe", row, self._run.seeds[0], values)

    def removals(self, name: str | None) -> Iterator[Line]:
        """Of the class, or without one of the images."""
        table, seeds = "class" if name else "images", self._run.seeds
        # Its worst class shows how far two full trainings differ by chance.
        original = self._run.kept(f"{name or table}-original", lambda: self._scores(self._original, name))
        references = [self._forgotten(name, "retrain", seed, method="retrain") for seed in self._few_seeds]
        for seed, reference in zip(seeds, references, strict=False):
            yield Line(table, "retrain", seed, _compared(reference, references))
        yield Line(table, "original", seeds[0], _compared(original, references))
        for seed in seeds:
            yield Line(table, "default", seed, _compared(self._forgotten(name, "default", seed), references))
        for seed in self._few_seeds:
            for budget in reversed(BUDGETS[self._run.profile]):
                row = f"default, budget {budget:g}"
                yield Line(table, row, seed, _compared(self._forgotten(name, row, seed, budget=budget), references))

    @cached_property
    def _original(self) -> Path:
        # Another seed than the results', which would otherwise share its batches.
        run = self._run
        settings: dict[str, Any] = MODELS[run.profile][run.dataset] | {
            "seed": run.seeds[0] + 1000,
            "device": run.device,
        }
        return run.model("original", lambda out: train(self._manifest, out=out, **settings))

    def _forgotten(self, name: str | None, row: str, seed: int, **arguments: Any) -> Measured:
        """The whole call is timed, with loading, decoding and every check."""

        def measure() -> Measured:
            named: dict[str, Any] = {"classes": name} if name else {"forget": "request=erase"}
            original, start = self._original, self._clock()
            result = forget(original, self._manifest, seed=seed, device=self._run.device, **named, **arguments)
            seconds = self._clock() - start
            kept = {key: result.record[key] for key in ("exact", "goal_met", "accuracy_change", "options", "search")}
            return self._scores(result.model, name) | kept | {"seconds": seconds}

        return self._run.kept(f"{name or 'images'}-{row}-{seed}", measure)

    def _timms(self, power: int) -> Measured:
        return self._run.kept(f"timm-{power}", lambda: self._from_base(RATE_STEP**power))

    def _from_base(self, rate_factor: float | None) -> Measured:
        """timm's training at this multiple of the recipe's rate. Without one, only the head is fitted."""
        session, seed = self._run.session(self._manifest), self._run.seeds[0]
        with repeatable(seed, session.device):
            bound = session.open(self._original)
            model = starting_model(bound, BaseFinder(session, bound, None)(), seed)
            recipe = recorded_recipe(bound.record)
            # The clock that the original's record used.
            start, rows = time.perf_counter(), bound.images.in_split("train")
            if rate_factor and recipe.lr:
                module, val = train_as_timm(bound, model, replace(recipe, lr=rate_factor * recipe.lr))
            else:
                Learner(model, rows, seed).run(Stage(head_images=len(rows)))
                module, val = model.module, None
            measured = {"val": val, "seconds": time.perf_counter() - start}
            bound.model.restore(module.state_dict())
            return measured | self._by_class(self._run.hits_of(bound), None)

    def _scores(self, model: ModelSource, without: str | None = None) -> Measured:
        return self._by_class(self._run.hits(model, self._manifest, without), without)

    def _by_class(self, hits: np.ndarray, without: str | None) -> Measured:
        scores = pd.Series(100.0 * hits, self._table["label"][self._table["split"] == "test"].to_numpy())
        scores = scores.drop(without) if without else scores
        return {"accuracy": scores.mean(), "classes": scores.groupby(level=0).mean().to_dict()}


def _rows(run: Run) -> pd.DataFrame:
    is_cut = run.profile == "small" and run.dataset in PER_CLASS
    manifest = run.first_rows(PER_CLASS[run.dataset]) if is_cut else run.manifest
    table = read_listing(manifest).table[["file_name", "label", "split"]].copy()
    if not (table["split"] == "val").any():
        place = table.groupby(["label", "split"]).cumcount()
        is_val = (table["split"] == "train") & (place % VAL_EVERY == 0) & (place < VAL_EVERY * MOST_VAL_PER_CLASS)
        table.loc[is_val, "split"] = "val"
    is_removed = (table["split"] == "train") & (table.groupby("split").cumcount() % REMOVED_EVERY == 0)
    return table.assign(request=np.where(is_removed, "erase", "none"))


def _compared(ours: Measured, references: list[Measured]) -> dict[str, Any]:
    """Against the mean of the retrainings."""
    theirs = pd.DataFrame(references)
    by_class = pd.Series(ours["classes"]) - pd.DataFrame(list(theirs["classes"])).mean()
    lead = ours["accuracy"] - theirs["accuracy"].mean()
    figures = {"accuracy": float(ours["accuracy"]), "lead": float(lead), "worst": float(by_class.min())}
    if "seconds" in ours:
        figures |= {"time": ours["seconds"] / float(theirs["seconds"].mean()), "seconds": ours["seconds"]}
    if "exact" not in ours:
        return figures
    return figures | {"exact": "yes" if ours["exact"] else "no", "goal": "met" if ours["goal_met"] else "missed"}
