"""Forgetting a class, on one set of models: is the audit right, and how near to retraining do the defaults come?"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from unshortcut.api.forget import forget
from unshortcut.auditing.attacks.registry import ATTACKS
from unshortcut.benchmark.experiments.class_models import DATASETS, PROFILES, ClassModels, Measured
from unshortcut.benchmark.experiments.disguises import Disguiser
from unshortcut.benchmark.output.columns import COLUMNS, Column
from unshortcut.benchmark.study import Line, Run, study

_VERDICTS = {"outputs": COLUMNS["access.outputs"], "weights": COLUMNS["access.weights"]}
_ALONE = {"alone": Column("Without --original", "forgotten", None)}
_AGAINST_RETRAINING = {
    "accuracy": Column("RA less retrained's", "higher"),
    "above": Column("Most above", "lower"),
    "below": Column("Most below", "higher"),
}
_COST = {"time": Column("Share of the time", "lower", 2), "goal": COLUMNS["goal"]}
TABLES = {
    "honest": ("Each retraining, audited against the next seed's", _VERDICTS | _ALONE | _AGAINST_RETRAINING),
    "disguises": ("Disguises, which must not pass", _VERDICTS | _ALONE),
    "methods": ("Methods against the mean of the retrainings", _VERDICTS | _AGAINST_RETRAINING | _COST),
}
# The profile "small" disguises only this many classes of each ResNet, and runs all but the default with one seed.
SMALL_DISGUISED = 1
# It retrains with the first seeds only, except on the embedded images, where that is cheap.
SMALL_REFERENCES = 2


@study("classes", datasets=DATASETS, tables=TABLES, seeds=3, profiles=PROFILES)
def classes(run: Run) -> Iterator[Line]:
    models, is_small = ClassModels(run), run.profile == "small"
    retrained_seeds = run.seeds[:SMALL_REFERENCES] if is_small and run.dataset != "fashion" else run.seeds
    short_rate = None
    for place, name in enumerate(models.classes):
        references = [models.retrained(name, seed) for seed in retrained_seeds]
        for turn, seed in enumerate(retrained_seeds if len(references) > 1 else []):
            following = references[(turn + 1) % len(references)]
            yield Line("honest", name, seed, _compared(models, name, references[turn], [following]))
        if not is_small or (place < SMALL_DISGUISED and run.dataset != "bar-dinov2"):
            yield from _disguises(models, name, references[0])
        for seed in run.seeds:
            rewound = _forgotten(models, name, seed, "rewind", access="weights")
            yield _line(models, name, seed, "rewind", rewound, references)
            if is_small and seed != run.seeds[0]:
                continue
            # The baseline gets the time that rewind took. Its rate is searched once, and that time is not counted.
            options = {"share": round(_time_share(rewound, references), 2)}
            short_rate = short_rate or _searched_rate(models, name, options)
            short = _forgotten(
                models, name, seed, "short", method="retrain-short", options=options | {"lr": short_rate}
            )
            yield _line(models, name, seed, "retrain-short", short, references)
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


def _searched_rate(models: ClassModels, name: str, options: dict[str, Any]) -> float:
    def search() -> dict[str, Any]:
        sources, device = (models.original_folder, models.manifest), models.run.device
        record = forget(*sources, name, method="retrain-short", options=options, device=device).record
        return {"lr": record["options"]["lr"], "search": record["search"]}

    return float(models.run.kept("short-rate", search)["lr"])


def _time_share(measured: Measured, references: list[Measured]) -> float:
    """Against the fastest retraining, since other work on the machine only ever adds time."""
    return float(measured["record"]["seconds"] / min(each["record"]["seconds"] for each in references))


def _compared(models: ClassModels, name: str, ours: Measured, references: list[Measured]) -> dict[str, Any]:
    def lead(figure: Any) -> float:
        return float(figure(ours) - sum(map(figure, references)) / len(references))

    leads = {attack: lead(lambda each, attack=attack: each["figures"][attack]) for attack in ATTACKS}
    values = models.verdicts(name, ours, references) | {"leads": leads}
    values |= {"accuracy": lead(lambda each: each["evidence"]["retain_accuracy"][0])}
    return values | {"above": max(leads.values()), "below": min(leads.values())}


def _line(models: ClassModels, name: str, seed: int, method: str, ours: Measured, references: list[Measured]) -> Line:
    cost = {"time": _time_share(ours, references), "goal": "met" if ours["record"]["goal_met"] else "missed"}
    return Line("methods", f"{name}: {method}", seed, _compared(models, name, ours, references) | cost)
