"""The study `speed`: loading and training beside timm, forgetting beside retraining, and growth with DATA."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from unshortcut.api.audit import audit
from unshortcut.api.forget import forget
from unshortcut.benchmark.experiments import loading, many_rows, plain_loops, training_step
from unshortcut.benchmark.experiments.class_models import DATASETS, PROFILES, ClassModels
from unshortcut.benchmark.experiments.timing import isolated
from unshortcut.benchmark.output.columns import Column
from unshortcut.benchmark.study import EMBEDDED, Line, Run, study
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.sources import read_listing
from unshortcut.engine.sharpness import sharpness
from unshortcut.models.hardware import choose_device

STEPS, SHARPNESS_IMAGES = 20, 64
_COST = {"share": Column("Share of retraining's time", "lower", 2), "mib": Column("Peak MiB", "lower", 0)}
_COST |= {"tenfold": Column("Time at ten times the retain images", "lower", 2)}
_COST |= {"tenfold_mib": Column("Memory at ten times", "lower", 2)}
_SPEED_UP = {"speed": Column("Times as fast", "higher", 2), "spearman": Column("Spearman", "higher", 4)}
_LOADING = {
    "rate": Column("Images a second", "higher", 0),
    "first": Column("First pass", "higher", 2),
    "later": Column("Later passes", "higher", 1),
    "first_cpu": Column("First pass, by CPU time", "higher", 2),
    "later_cpu": Column("Later passes, by CPU time", "higher", 1),
}
_STEP = {"speed": _SPEED_UP["speed"], "speed_cpu": Column("By CPU time", "higher", 2)}
_ROWS = {"rows": Column("Rows", "higher", 0), "seconds": Column("Seconds", "lower"), "mib": _COST["mib"]}
_ROWS |= {"share": Column("Share of training's time", "lower", 3)}
_ROWS |= {"share_cpu": Column("Share of its CPU time", "lower", 3)}
_ROWS |= {"tenfold": Column("Time, against a tenth of the rows", "lower", 2)}
_ROWS |= {"tenfold_cpu": Column("By CPU time", "lower", 2)}
_ROWS |= {"tenfold_process": Column("By CPU time, with start-up", "lower", 2)}
_ROWS |= {"row_kib": Column("KiB for each added row", "lower", 2)}
TABLES = {
    "loading": ("Images into the model at 224 px, as multiples of the speed of timm's loader", _LOADING),
    "training": ("A training step, against the loop of timm's script", _STEP),
    "rows": ("A removable model, at ten times the rows", _ROWS),
    "cost": ("Against retraining", _COST),
    "plain": ("Against the plain form of the same method", _SPEED_UP),
}
# By profile. A dataset with fewer rows than this gives its own number.
_PHOTOS = {"small": 1024, "full": 8192}
_FEWER_ROWS = {"small": 5_000, "full": 50_000}
_TRAINING_SIZE = {"small": 64, "full": 224}


@study("speed", datasets=DATASETS, tables=TABLES, profiles=PROFILES)
def speed(run: Run) -> Iterator[Line]:
    """--only names parts: `loading`, `training`, `rows`, or the class to forget. By default all run."""
    parts = {"loading": _loading, "training": _training, "rows": _many_rows}
    for name, part in parts.items():
        if name in run.classes or not run.classes:
            yield from part(run, read_listing(run.manifest))
    if (classes := [name for name in run.classes if name not in parts]) or not run.classes:
        yield from _forgetting_a_class(replace(run, classes=classes))


def _loading(run: Run, listing: Listing) -> Iterator[Line]:
    count = min(len(listing.files), _PHOTOS[run.profile])
    for kind in loading.KINDS:
        share = max(count // 8, 1) if kind == loading.LARGE else count
        measure = partial(loading.compare, kind, listing.files, share, choose_device(run.device))
        yield Line("loading", kind, run.seeds[0], run.kept(f"loading-{kind}", measure))


def _training(run: Run, listing: Listing) -> Iterator[Line]:
    arch, size = ("test_resnet", 32) if run.dataset == EMBEDDED else ("resnet18", _TRAINING_SIZE[run.profile])
    measure = partial(training_step.compare, listing, arch, size, STEPS, choose_device(run.device))
    yield Line("training", f"{arch} at {size} px", run.seeds[0], run.kept("training", measure))


def _many_rows(run: Run, listing: Listing) -> Iterator[Line]:
    rows = max(min(len(listing.table), _FEWER_ROWS[run.profile]), 10)
    arch = "test_resnet" if run.dataset == EMBEDDED else "resnet18"
    for step, values in run.kept("rows", partial(many_rows.compare, rows, arch, run.device, isolated)).items():
        yield Line("rows", step, run.seeds[0], values)


def _forgetting_a_class(run: Run) -> Iterator[Line]:
    models, seed = ClassModels(run), run.seeds[0]
    name, original, data = models.classes[0], models.original_folder, models.manifest
    table = read_listing(data).table
    retained = table[(table["label"] != name) & (table["split"] == "train")]
    larger = run.rows("tenfold", pd.concat([table, *[retained] * 9]))

    def timed(title: str, work: Callable[..., object], *arguments: Any, **options: Any) -> dict[str, float]:
        return run.kept(f"{name}-{title}", partial(isolated, work, *arguments, **options))

    def method(title: str, rows: Path, **arguments: Any) -> dict[str, float]:
        return timed(title, _forgetting, original, rows, name, seed=seed, device=run.device, **arguments)

    retraining = method("retrain", data, method="retrain")

    def line(title: str, cost: dict[str, float], tenfold: dict[str, float] | None = None) -> Line:
        values = {"seconds": cost["seconds"], "share": cost["seconds"] / retraining["seconds"], "mib": cost.get("mib")}
        if tenfold:
            values |= {"tenfold": tenfold["seconds"] / cost["seconds"], "tenfold_mib": tenfold["mib"] / cost["mib"]}
        return Line("cost", title, seed, values)

    yield line("retrain", retraining)
    for each in ("rewind", "anchored"):
        yield line(each, method(each, data, method=each), method(f"{each}-tenfold", larger, method=each))
    yield line("anchored, class alone", method("alone", models.only(name), access="outputs"))
    yield line("the same, as a whole command", run.kept(f"{name}-command", partial(_command, models, name)))
    judged = models.retrained_folder(name, seed + 1)
    for title, more in (("audit", {}), ("audit, with the original", {"original": original})):
        for access in ("weights", "outputs"):
            given = {"retrained": models.retrained_folder(name, seed), "access": access, "device": run.device, **more}
            yield line(f"{title}, {access}", timed(f"{title}-{access}", _auditing, judged, data, name, **given))
    for each in ("neggrad", "salun", "scrub"):
        ours = method(f"{each}-steps", data, method=each, options={"lr": plain_loops.RATE, "steps": STEPS})
        theirs = timed(f"{each}-plain", plain_loops.run, each, original, data, name, STEPS, run.device)
        yield Line("plain", each, seed, {"speed": theirs["seconds"] / ours["seconds"]})
    yield Line("plain", "sharpness", seed, run.kept(f"{name}-sharpness", partial(_sharpness, models, name)))


def _forgetting(*sources: Any, **arguments: Any) -> float:
    return float(forget(*sources, **arguments).record["seconds"])


def _auditing(*sources: Any, **arguments: Any) -> None:
    with TemporaryDirectory() as scratch:
        audit(*sources, **arguments, out=Path(scratch, "out"))


def _command(models: ClassModels, name: str) -> dict[str, float]:
    command: list[Any] = [sys.executable, "-m", "unshortcut", "forget", models.original_folder, models.only(name)]
    with TemporaryDirectory() as scratch:
        flags: list[Any] = ["--class", name, "--access", "outputs", "--device", models.run.device]
        flags += ["--out", Path(scratch, "out")]
        start = time.perf_counter()
        subprocess.run([*command, *flags], check=True, capture_output=True)
        return {"seconds": time.perf_counter() - start}


def _sharpness(models: ClassModels, name: str) -> dict[str, float]:
    """CUPID's batched form against the loop over images."""
    joined = models.run.session(models.manifest).open(models.original_folder)
    chosen = joined.images.of_classes(joined.outputs_named([name]))[:SHARPNESS_IMAGES]
    chosen.inputs()  # Decoded beforehand, so that neither form pays for it.
    values, seconds = {}, {}
    for form in ("fast", "exact"):
        start = time.perf_counter()
        values[form] = sharpness(joined.model, chosen, exact=form == "exact").numpy()
        seconds[form] = time.perf_counter() - start
    return {"speed": seconds["exact"] / seconds["fast"], "spearman": pd.DataFrame(values).corr("spearman").iloc[0, 1]}
