"""What a model that is built for removal gives up: its test accuracy, beside a fine-tuned ResNet-18's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from unshortcut.api.train import DEFAULT_ARCH, FROZEN_ARCH, train
from unshortcut.benchmark.output.columns import Column
from unshortcut.benchmark.study import EMBEDDED, Line, Run, study
from unshortcut.datasets.sources import read_listing
from unshortcut.pipeline.recipes import TINY_RECIPE

# ResNet-18's and DINOv2's, whose patches are 14 px.
SIZES = {"small": (64, 112), "full": (224, 224)}
# The small profile's images for each class. Datasets with many classes get fewer.
PER_CLASS = {"train": 250, "val": 50, "test": 150}
FEWER_PER_CLASS = {"cifar10": {"train": 40, "val": 0, "test": 40}, "cub": {"train": 8, "val": 0, "test": 8}}
TABLES = {
    "accuracy": (
        "Built for removal",
        {"accuracy": Column("Test accuracy", "higher"), "lead": Column("Less the fine-tuned model's", "higher")},
    )
}


@study("removable", datasets=("cifar10", "bar", "cub", "celeba", EMBEDDED), tables=TABLES, profiles=tuple(SIZES))
def removable(run: Run) -> Iterator[Line]:
    """Every other train row is core."""
    per_class = FEWER_PER_CLASS.get(run.dataset, PER_CLASS)
    table = read_listing(run.first_rows(per_class) if run.profile == "small" else run.manifest).table
    is_core = table.groupby(["label", "split"]).cumcount() % 2 == 0
    rows = run.rows("removable", table[["file_name", "label", "split"]].assign(owner=np.where(is_core, "us", "them")))
    size, dino_size = SIZES[run.profile]
    tuned = TINY_RECIPE if run.dataset == EMBEDDED else {"arch": DEFAULT_ARCH, "size": size}
    models = {
        "fine-tuned": tuned,
        "removable": {key: tuned[key] for key in tuned.keys() & {"arch", "size", "pretrained"}} | {"removable": True},
        "removable, half core": tuned | {"removable": True, "core": "owner=us"},
    }
    if run.dataset != EMBEDDED:
        models["removable, DINOv2-small"] = {"arch": FROZEN_ARCH, "size": dino_size, "removable": True}

    def measure(seed: int, settings: dict[str, Any]) -> dict[str, Any]:
        model = train(rows, seed=seed, device=run.device, attributes=[], **settings).model
        return {"accuracy": 100 * float(run.hits(model, rows).mean())}

    for seed in run.seeds:
        scores = {name: run.kept(f"{name}-{seed}", partial(measure, seed, each)) for name, each in models.items()}
        for name, score in scores.items():
            yield Line("accuracy", name, seed, score | {"lead": score["accuracy"] - scores["fine-tuned"]["accuracy"]})
