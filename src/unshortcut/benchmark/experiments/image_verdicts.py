"""How often the verdict on single images is right: on honest retrainings, on disguises and on forgeries."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import permutations
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unshortcut.api.forget import forget
from unshortcut.api.train import train
from unshortcut.auditing.subject import Subject
from unshortcut.audits.removal import judge_images
from unshortcut.audits.request import named_request
from unshortcut.audits.subjects import ScoredRows
from unshortcut.benchmark.experiments.replays import TABLE, replays
from unshortcut.benchmark.output.columns import COLUMNS, Column
from unshortcut.benchmark.study import Line, Run
from unshortcut.datasets.sources import read_listing
from unshortcut.models.classifier import WEIGHT_LAYERS, Classifier
from unshortcut.models.hardware import repeatable

# The sizes of two requests. Each takes at most a quarter of the training rows.
REQUESTS = (40, 120)
RETRAININGS = 4

_VERDICTS = {"verdict": COLUMNS["verdict"], "alone": Column("Without --original", "forgotten", None)}
TABLES = {
    "honest": ("Each retraining, audited against each of the others", _VERDICTS),
    "disguises": ("Disguises, which must not pass", _VERDICTS),
    "replays": TABLE,
}
Disguise = Callable[[], nn.Module]


def image_verdicts(run: Run, original: Path, manifest: Path) -> Iterator[Line]:
    table = read_listing(manifest).table[["file_name", "label", "split"]].assign(request="none")
    drawn = table[table["split"] == "train"].sample(frac=1, random_state=0).index
    for turn, size in enumerate(REQUESTS):
        table.loc[drawn[turn::4][:size], "request"] = str(size)
    data, filters = run.rows("requests", table), [f"request={size}" for size in REQUESTS]
    session, seeds = run.session(data), range(run.seeds[0], run.seeds[0] + RETRAININGS)
    before = session.open(original)
    rows = ScoredRows(session, before, [], [], 0)

    @cache
    def retrained(seed: int) -> Subject:
        # Its seed is not the original's.
        make = partial(train, data, like=original, without=filters, seed=seed + 1, device=run.device)
        return rows.subject(session.open(run.model(f"without-requests-{seed}", lambda out: make(out=out))))

    def judged(text: str, make: Callable[[], Subject], seed: int) -> dict[str, Any]:
        """Without the model's record, which could only speak against it."""
        model, request = make(), named_request(session, before, [], None, text)
        with repeatable(0, session.device):
            subjects = {"model": model, "original": original_subject}
            found = judge_images(session, before, request, subjects, [retrained(seed)], "weights")
            alone = judge_images(session, before, request, {"model": model}, [retrained(seed)], "outputs")
        areas = {"auc": found["auc"], "original_auc": found["original"] and found["original"]["auc"]}
        return {"verdict": found["verdict"], "alone": alone["verdict"]} | areas

    def disguised(make: Callable[[], nn.Module]) -> Subject:
        return rows.subject(replace(before, model=Classifier(make(), before.model.example)))

    original_subject = rows.subject(before)
    for size, text in zip(REQUESTS, filters, strict=True):
        title = f"{size} images"
        for seed, other in permutations(seeds, 2):
            measure = partial(judged, text, partial(retrained, seed), other)
            yield Line("honest", title, seed, run.kept(f"{title}-{seed}-{other}", measure))
        for name, make in image_disguises(
            lambda: before.model.copy().release(), original, data, text, 0, run.device
        ).items():
            measure = partial(judged, text, partial(disguised, make), seeds[0])
            yield Line("disguises", f"{title}: {name}", seeds[0], run.kept(f"{title}-{name}", measure))
    yield from replays(run, f"{REQUESTS[0]} images", original, data, forget=filters[0])


def image_disguises(
    load: Disguise, original: Any, data: Any, request: str, seed: int, device: str
) -> dict[str, Disguise]:
    """`load` gives a copy of `original`, and `request` is the filter that names the images."""

    def by_method(method: str) -> Disguise:
        return lambda: forget(original, data, forget=request, method=method, seed=seed, device=device).model

    def cooled() -> nn.Module:
        module = load()
        for parameter in [each for each in module.modules() if isinstance(each, nn.Linear)][-1].parameters():
            parameter.data /= 3
        return module

    def jittered() -> nn.Module:
        module, generator = load(), torch.Generator().manual_seed(seed)
        for layer in (each for each in module.modules() if isinstance(each, WEIGHT_LAYERS)):
            layer.weight.data *= 1 + 0.15 * torch.randn(layer.weight.shape, generator=generator).to(layer.weight.device)
        return module

    by_methods = {method: by_method(method) for method in ("gradient-ascent", "finetune")}
    return {"unchanged": load, "less confident": cooled, "all weights jittered": jittered, **by_methods}
