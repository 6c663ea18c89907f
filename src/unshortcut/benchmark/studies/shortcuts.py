"""Finding and removing a shortcut with no attribute column, and with validation rows that share the bias."""

import shutil
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL.Image import Image

from unshortcut import records
from unshortcut.api.debias import debias
from unshortcut.api.discover import discover
from unshortcut.api.train import train
from unshortcut.benchmark.output.columns import Column
from unshortcut.benchmark.studies.real_shortcuts import COLUMNS, Case, cases
from unshortcut.benchmark.study import Line, Run, study
from unshortcut.datasets.pictures import open_picture
from unshortcut.datasets.planted import SHORTCUTS, Plant, write_planted
from unshortcut.datasets.sources import read_listing
from unshortcut.errors import InputError, unknown
from unshortcut.outputs import OutputFolder
from unshortcut.pipeline.recipes import TINY_RECIPE

CLEAN = "clean"
# Each shortcut's class, by its place in the sorted names. Every further seed takes the next.
PLANTED_ON = {"watermark": 7, "cast": 3, "logo": 8, "blur": 4, "frame": 5}
# The images of each class, and the recipe.
SIZES = {"small": {"train": 300, "val": 60, "test": 200}, "full": {"train": 500, "val": 100, "test": 1000}}
RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    ("cifar10", "small"): {"size": 32, "epochs": 4},
    ("cifar10", "full"): {"size": 48, "epochs": 6},
}
# Real shortcuts are learned by plain fine-tuning, as most users' models were. The full profile has twice the size.
PLAIN = {"lr": 1e-3, "fit_head": False, "warmup": 0.0, "augment": False}
EPOCHS = {"waterbirds": 3, "leaves": 4, "bar": 4, "styles": 6, "faces": 6}
SMALL_SIDE, SMALL_ROWS = 64, 2800

FOUND = {
    "first": Column("First confirmed finding", "the planted one", None),
    "effect": Column("Effect", "higher"),
    "confirmed": Column("Confirmed", "1, or 0 if clean", 0),
    "time": Column("Time over training's", "lower", 2),
    "tenfold": Column("Time with ten times the rows", "lower", 2),
}
CHOICE = {
    "chosen": Column("Method", "any", None),
    "groups": Column("Groups", "any", None),
    "evidence": Column("Evidence", "real or edited", None),
    "cure_time": Column("Time over training's", "lower", 2),
}
STAGES = ("biased", "debiased", "unbiased")
CURED = {
    f"{test}_{stage}": Column(f"{test.title()}: {stage}", "higher") for test in ("marked", CLEAN) for stage in STAGES
}
GROUPS = {
    f"{key}_{stage}": Column(f"{title}: {stage}", "higher")
    for key, title in (("worst", "Worst group"), ("weak", "Weakest quarter"), ("accuracy", "Mean group"))
    for stage in STAGES[:2]
}


@study(
    "shortcuts",
    datasets=("fashion", "cifar10", *COLUMNS),
    tables={
        "found": ("What discover finds", FOUND),
        "cured": ("Test accuracy with the shortcut on every image, and on none", CURED | CHOICE),
        "groups": ("Test accuracy by class and attribute", GROUPS | CHOICE),
        "values": ("Test accuracy by attribute", {stage: Column(stage.title(), "higher") for stage in STAGES[:2]}),
    },
    profiles=tuple(SIZES),
)
def shortcuts(run: Run) -> Iterator[Line]:
    table = read_listing(run.manifest).table
    if not (table["split"] == "test").any():
        raise InputError(f"{run.manifest} has no test rows, and the study is scored on those. Add some.")
    if run.dataset in COLUMNS:
        found = {each.name: each for each in cases(run.dataset, run.manifest, table, _most_rows(run))}
        for name in run.classes or found:
            if name not in found:
                raise unknown(f"part of {run.dataset}", name, found)
            yield from _real(run, found[name])
        return
    for name in run.classes:
        if name not in PLANTED_ON:
            raise unknown("shortcut", name, PLANTED_ON)
    for seed in run.seeds:
        yield from _planted(run, table, seed)


def _planted(run: Run, table: pd.DataFrame, seed: int) -> Iterator[Line]:
    sizes, labels = SIZES[run.profile], sorted(set(table["label"]))
    rows = table[table["split"] != "test"].groupby("label").head(sizes["train"] + sizes["val"])
    place = rows.groupby("label").cumcount() / rows.groupby("label")["label"].transform("size")
    rows = rows.assign(split=np.where(place < sizes["train"] / (sizes["train"] + sizes["val"]), "train", "val"))
    test = table[table["split"] == "test"].groupby("label").head(sizes["test"])

    def prepared(name: str, plants: dict[str, Plant]) -> tuple[Path, Path]:
        data = run.model(f"{name}-data-{seed}", partial(_write, rows, plants, seed)) / "manifest.csv"
        return _trained(run, f"{name}-{seed}", data, seed), data

    unbiased, data = prepared(CLEAN, {})
    yield Line("found", CLEAN, seed, run.kept(f"found-{CLEAN}-{seed}", partial(_found, run, unbiased, data, seed)))
    for name in run.classes or PLANTED_ON:
        label = labels[(PLANTED_ON[name] + seed) % len(labels)]
        biased, data = prepared(name, {label: SHORTCUTS[name]})
        found = run.kept(f"found-{name}-{seed}", partial(_found, run, biased, data, seed, scales=name == "watermark"))
        yield Line("found", name, seed, found | {"planted_on": label})
        models = dict(
            zip(STAGES, (biased, _debiased(run, f"{name}-{seed}", biased, data, seed), unbiased), strict=True)
        )
        cured = run.kept(f"cured-{name}-{seed}", partial(_accuracies, run, models, test, SHORTCUTS[name], seed))
        yield Line("cured", name, seed, cured | _choice(biased, models["debiased"]))


def _real(run: Run, case: Case) -> Iterator[Line]:
    """One original for all seeds, which are those of `debias`. Where there are spare images, it runs with them too."""
    column, data = COLUMNS[run.dataset], run.rows(case.name, case.rows)
    test = case.test.sample(frac=1, random_state=0).groupby(["label", column]).head(2 * SIZES[run.profile]["test"])
    # At the small size, a bird of Waterbirds is too few pixels for any model.
    is_small = _most_rows(run) and run.dataset != "waterbirds"
    recipe: dict[str, Any] = PLAIN | {"epochs": EPOCHS[run.dataset], "size": SMALL_SIDE * (1 if is_small else 2)}
    biased = run.model(case.name, lambda out: train(data, out=out, device=run.device, **recipe))
    named = [column] if column in case.rows else None

    def by_group(model: Path) -> dict[str, Any]:
        hits = 100 * pd.Series(_hits(run, model, map(open_picture, test["file_name"]), test["label"]), test.index)
        groups = hits.groupby([test["label"], test[column]]).mean()
        figures = {"worst": groups.min(), "weak": groups.nsmallest(max(len(groups) // 4, 1)).mean()}
        return figures | {"accuracy": groups.mean(), "values": hits.groupby(test[column]).mean().to_dict()}

    def mend(seed: int, spare: pd.Series, out: Path) -> None:
        with TemporaryDirectory() as folder:
            # Under new names, since the old ones may hold the label.
            for place, file in enumerate(spare):
                shutil.copyfile(file, Path(folder, f"{place:05}{Path(file).suffix}"))
            debias(
                biased, data, named, out=out, unlabelled=folder if len(spare) else None, seed=seed, device=run.device
            )

    before, spare = run.kept(f"groups-{case.name}", partial(by_group, biased)), case.spare["file_name"]
    # Without spare images, the two are one.
    variants = {f"{case.name}{' + unlabelled' * bool(len(each))}": each for each in (spare[:0], spare)}
    for seed, (row, files) in product(run.seeds, variants.items()):
        debiased = run.model(f"{row}-debiased-{seed}", partial(mend, seed, files))
        scores = {"biased": before, "debiased": run.kept(f"groups-{row}-{seed}", partial(by_group, debiased))}
        values = {
            f"{key}_{stage}": each[key] for stage, each in scores.items() for key in ("worst", "weak", "accuracy")
        }
        yield Line("groups", row, seed, values | _choice(biased, debiased))
        for value in before["values"]:
            yield Line("values", f"{row}: {value}", seed, {k: each["values"][value] for k, each in scores.items()})


def _most_rows(run: Run) -> int | None:
    return SMALL_ROWS if run.profile == "small" else None


def _write(rows: pd.DataFrame, plants: dict[str, Plant], seed: int, out: Path) -> None:
    with OutputFolder(out, overwrite=False).writing() as folder:
        write_planted(rows, folder, plants, seed)


def _trained(run: Run, name: str, data: Path, seed: int) -> Path:
    recipe: dict[str, Any] = RECIPES.get((run.dataset, run.profile), TINY_RECIPE) | {"augment": False}
    return run.model(name, lambda out: train(data, out=out, seed=seed, device=run.device, **recipe))


def _debiased(run: Run, name: str, model: Path, data: Path, seed: int) -> Path:
    return run.model(f"{name}-debiased", lambda out: debias(model, data, out=out, seed=seed, device=run.device))


def _found(run: Run, model: Path, data: Path, seed: int, scales: bool = False) -> dict[str, Any]:
    def timed(manifest: Path) -> tuple[dict[str, Any], float]:
        start = time.perf_counter()
        with TemporaryDirectory() as scratch:
            found = discover(model, manifest, out=Path(scratch, "out"), seed=seed, device=run.device)
        return found, time.perf_counter() - start

    found, seconds = timed(data)
    confirmed = [each for each in found["findings"] if each["status"] == "confirmed"]
    values = {"first": "none", "effect": None, "confirmed": len(confirmed), "tenfold": None, "seconds": seconds}
    if confirmed:
        values |= {"first": confirmed[0]["column"], "effect": confirmed[0]["effect"]}
    if scales:
        with TemporaryDirectory() as scratch:
            pd.concat([read_listing(data).table] * 10).to_csv(Path(scratch, "tenfold.csv"), index=False)
            values["tenfold"] = timed(Path(scratch, "tenfold.csv"))[1] / seconds
    return values | {"time": seconds / records.read(model)["seconds"], "findings": found["findings"]}


def _accuracies(run: Run, models: dict[str, Path], test: pd.DataFrame, plant: Plant, seed: int) -> dict[str, float]:
    random, clean = np.random.default_rng(seed), list(map(open_picture, test["file_name"]))
    versions = {"marked": [plant(picture, random) for picture in clean], CLEAN: clean}
    return {
        f"{version}_{stage}": 100 * _hits(run, model, pictures, test["label"]).mean()
        for version, pictures in versions.items()
        for stage, model in models.items()
    }


def _hits(run: Run, model: Path, pictures: Iterable[Image], labels: pd.Series) -> np.ndarray:
    labelled: Any = list(zip(pictures, labels, strict=True))
    return run.hits(model, {"test": labelled})


def _choice(biased: Path, debiased: Path) -> dict[str, Any]:
    record = records.read(debiased)
    choice = {"chosen": record["details"]["chosen_method"] or "none", "goal": "met" if record["goal_met"] else "missed"}
    return choice | {
        "groups": ", ".join(record["attributes"]) or "none",
        "evidence": record["evidence"],
        "gain": record["gain"],
        "cure_time": record["seconds"] / records.read(biased)["seconds"],
    }
