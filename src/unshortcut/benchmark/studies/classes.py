"""Forgetting a class, on one set of models: is the audit right about retrainings, disguises and the defaults?"""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

from torch import nn

from unshortcut.api.forget import forget
from unshortcut.benchmark.experiments.class_models import DATASETS, PROFILES, ClassModels, Measured
from unshortcut.benchmark.experiments.disguises import Disguiser
from unshortcut.benchmark.experiments.replays import TABLE, replays
from unshortcut.benchmark.output.columns import COLUMNS, Column
from unshortcut.benchmark.study import Line, Run, study

_VERDICTS = {"outputs": COLUMNS["access.outputs"], "weights": COLUMNS["access.weights"]}
_ALONE = {"alone": Column("Without --original", "forgotten", None)}
_ACCURACY = {"accuracy": Column("RA less retrained's", "higher")}
TABLES = {
    "honest": ("Each retraining, audited against each of the others", _VERDICTS | _ALONE | _ACCURACY),
    "disguises": ("Disguises, which must not pass", _VERDICTS | _ALONE),
    "replays": TABLE,
    "methods": ("The defaults", _VERDICTS | _ACCURACY | {"goal": COLUMNS["goal"]}),
}
# The profile "small" disguises only this many classes of each ResNet, and runs the methods with one seed.
SMALL_DISGUISED = 1


@study("classes", datasets=DATASETS, tables=TABLES, seeds=3, profiles=PROFILES)
def classes(run: Run) -> Iterator[Line]:
    models, is_small = ClassModels(run), run.profile == "small"
    for place, name in enumerate(models.classes):
        references = [models.retrained(name, seed) for seed in run.seeds]
        for (seed, honest), (_, other) in permutations(zip(run.seeds, references, strict=True), 2):
            yield Line("honest", name, seed, _compared(models, name, honest, [other]))
        if not is_small or (place < SMALL_DISGUISED and run.dataset != "bar-dinov2"):
            yield from _disguises(models, name, references[0])
            yield from replays(run, name, models.original_folder, models.manifest, classes=name)
        for seed in run.seeds[:1] if is_small else run.seeds:
            rewound = _forgotten(models, name, seed, "rewind", access="weights")
            yield _line(models, name, seed, "rewind", rewound, references)
            alone = _forgotten(models, name, seed, "alone", access="outputs")
            yield _line(models, name, seed, "anchored, class alone", alone, references)


def _disguises(models: ClassModels, name: str, reference: Measured) -> Iterator[Line]:
    seed = models.run.seeds[0]
    disguiser = Disguiser(models.original, models.original_folder, models.manifest, name, seed)
    for title, make in disguiser.disguises.items():
        measured = models.attacked(name, title, lambda make=make: (make(), {}))  # type: ignore[misc]
        yield Line("disguises", f"{name}: {title}", seed, models.verdicts(name, measured, [reference]))


def _forgotten(models: ClassModels, name: str, seed: int, row: str, **arguments: Any) -> Measured:
    def make() -> tuple[nn.Module, dict[str, Any]]:
        data = models.only(name) if row == "alone" else models.manifest
        result = forget(models.original_folder, data, name, seed=seed, device=models.run.device, **arguments)
        return result.model, result.record

    return models.attacked(name, f"{row}-{seed}", make)


def _compared(models: ClassModels, name: str, ours: Measured, references: list[Measured]) -> dict[str, Any]:
    accuracy, *theirs = (each["evidence"]["retain_accuracy"][0] for each in (ours, *references))
    return models.verdicts(name, ours, references) | {"accuracy": accuracy - sum(theirs) / len(theirs)}


def _line(models: ClassModels, name: str, seed: int, method: str, ours: Measured, references: list[Measured]) -> Line:
    goal = "met" if ours["record"]["goal_met"] else "missed"
    return Line("methods", f"{name}: {method}", seed, _compared(models, name, ours, references) | {"goal": goal})
