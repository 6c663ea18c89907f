"""What the studies of class forgetting share: the originals and retrainings, each attacked once."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from unshortcut import records
from unshortcut.api.train import train
from unshortcut.auditing.classes.evidence import Evidence, Panel
from unshortcut.auditing.classes.recovery import recover
from unshortcut.auditing.classes.verdict import verdicts
from unshortcut.audits.subjects import ScoredRows
from unshortcut.benchmark.study import Run
from unshortcut.errors import unknown
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import repeatable
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.recipes import TINY_RECIPE
from unshortcut.session import BoundModel

PROFILES = ("small", "full")
_RECIPES: dict[str, dict[str, Any]] = {
    "bar": {"size": 64},
    "bar-dinov2": {"arch": "vit_small_patch14_dinov2.lvd142m", "size": 70, "epochs": 4},
    "cifar10": {"size": 32, "epochs": 4},
    "cifar10-scratch": {"size": 32, "epochs": 10, "pretrained": False},
    "fashion": TINY_RECIPE,
    "leaves": {"size": 32, "epochs": 4},
    "leaves-scratch": TINY_RECIPE,
}
DATASETS = tuple(_RECIPES)
_FULL: dict[str, dict[str, Any]] = {"bar": {"size": 96}, "bar-dinov2": {"size": 224}}
# The small profile's images of each class.
PER_CLASS = {"train": 500, "val": 100, "test": 200}

Measured = dict[str, Any]


class ClassModels:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.manifest = run.first_rows(PER_CLASS) if run.profile == "small" else run.manifest
        self._session = run.session(self.manifest)
        labels = sorted(set(self._session.data.listing.table["label"]))
        for name in set(run.classes) - set(labels):
            raise unknown(f"class of {run.dataset}", name, labels)
        self.classes = run.classes or labels
        self._rows: dict[str, ScoredRows] = {}

    @cached_property
    def original_folder(self) -> Path:
        """One original serves every seed."""
        recipe = _RECIPES[self.run.dataset] | (_FULL.get(self.run.dataset, {}) if self.run.profile == "full" else {})
        return self.run.model("original", lambda out: train(self.manifest, out=out, device=self.run.device, **recipe))

    @cached_property
    def original(self) -> BoundModel:
        return self._session.open(self.original_folder)

    def only(self, name: str) -> Path:
        """A manifest of one class's training images."""
        table = self._session.data.listing.table
        return self.run.rows(f"{name}-alone", table[(table["label"] == name) & (table["split"] == "train")])

    def retrained_folder(self, name: str, seed: int) -> Path:
        common: dict[str, Any] = {
            "like": self.original_folder,
            "without": name,
            "seed": seed,
            "device": self.run.device,
        }
        return self.run.model(f"without-{name}-{seed}", lambda out: train(self.manifest, out=out, **common))

    def retrained(self, name: str, seed: int) -> Measured:
        folder = self.retrained_folder(name, seed)
        return self.attacked(
            name, f"retrained-{seed}", lambda: (self._session.open(folder).model.module, records.read(folder))
        )

    def attacked(self, name: str, row: str, make: Callable[[], tuple[nn.Module | None, dict[str, Any]]]) -> Measured:
        """The attacks on the module that `make` gives with its record. It is empty if there is no module."""

        def measure() -> Measured:
            with repeatable(0, self._session.device):
                module, record = make()
                if module is None:
                    return {}
                if name not in self._rows:
                    self._rows[name] = ScoredRows(self._session, self.original, [name], [], 0)
                joined = replace(self.original, model=Classifier(module, self.original.model.example))
                recovery = recover(self._rows[name].subject(joined), "weights")
            kept = {key: record.get(key) for key in ("seconds", "goal_met", "exact", "options")}
            return {"figures": recovery.figures, "evidence": asdict(recovery.evidence), "record": kept}

        return self.run.kept(f"{name}-{row}", measure)

    def verdicts(self, name: str, model: Measured, references: list[Measured]) -> dict[str, Any]:
        """By access, as `audit --original --retrained` gives them. `alone` is without the original or a record."""

        def base() -> tuple[nn.Module | None, dict[str, Any]]:
            finder = BaseFinder(self._session, self.original, None)
            is_clean = not finder.doubt(self.original.images[:0], self.original.outputs_named([name]))
            return found.module if is_clean and (found := finder()) else None, {}

        original = self.attacked(name, "original", lambda: (self.original.model.copy().module, {}))
        ours, before, *theirs = (Evidence.from_json(each["evidence"]) for each in (model, original, *references))
        of_base = Evidence.from_json(found["evidence"]) if (found := self.attacked(name, "base", base)) else None
        panel = Panel(ours, before, theirs, of_base, of_base is not None)
        alone = verdicts(replace(panel, original=None), "weights")["verdict"]
        return verdicts(panel, "weights")["access"] | {"alone": alone}
