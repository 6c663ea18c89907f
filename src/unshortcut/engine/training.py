"""Ordinary training, for `train` and for the method `retrain`."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.groups import attribute_values
from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.network import Gradient, Network, batch_mean
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.options import bounded
from unshortcut.progress import track


@dataclass(frozen=True)
class Recipe:
    """AdamW on a cosine schedule."""

    epochs: int = bounded(6, least=1)
    lr: float | None = bounded(None)
    batch_size: int = bounded(64, least=2)
    weight_decay: float = bounded(1e-3)
    pretrained: bool = True
    augment: bool = False

    def rate_for(self, model: Classifier) -> float:
        if self.lr is not None:
            return self.lr
        # The rate that suits a convolutional network wrecks a pretrained transformer.
        return 3e-5 if model.is_transformer and self.pretrained else 1e-3


@dataclass
class Training:
    """Learning curves, one entry per epoch, split and group."""

    curves: list[dict[str, Any]]
    diverged: bool = False


def fit(
    model: Classifier, train: Images, val: Images, recipe: Recipe, seed: int, columns: Sequence[str] = ()
) -> Training:
    """Train in place. If the weights stop being finite, the last whole epoch's are kept."""
    batch_size = min(recipe.batch_size, len(train))
    if batch_size < max(2, ranks.count()):
        raise InputError("Training needs batches of at least 2 images, and one for each process.")
    network, generator = Network(model), torch.Generator().manual_seed(seed)
    steps_per_epoch = len(train) // batch_size
    # Loss, hit and a count for each row, as seen during the epoch.
    seen = torch.zeros(train.total_rows, 3, device=model.device)
    crops = torch.zeros(train.total_rows, 4)

    def loss(batch: Images) -> Tensor:
        inputs = _crop_and_flip(batch.inputs(), crops[batch.rows]) if recipe.augment else batch.inputs()
        with ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext():
            logits = model(inputs, fast=True).logits
        seen[batch.rows] = _scores(logits.detach(), batch)
        return batch.task.loss(logits, batch.targets)

    def gradients() -> Iterator[Gradient]:
        while True:
            crops.uniform_(generator=generator)
            for batch in train.sample(steps_per_epoch * batch_size, generator).chunks(batch_size):
                yield network.gradient(batch_mean(batch, loss))

    stepper = Stepper(recipe.rate_for(model), recipe.epochs * steps_per_epoch, "adamw", recipe.weight_decay, "cosine")
    steps = track(stepper.descend(network.parameters, gradients()), "Training", stepper.steps)
    curves: list[dict[str, Any]] = []
    for epoch in range(1, recipe.epochs + 1):
        before = model.snapshot()
        seen.zero_()
        model.module.train()
        try:
            list(islice(steps, steps_per_epoch))
            if not model.is_finite():
                raise Diverged
        except Diverged:
            model.restore(before)
            return Training(curves, diverged=True)
        finally:
            model.module.eval()
        curves += _by_group(train, ranks.add_up([seen])[0].cpu()[train.rows], columns, epoch, "train")
        if len(val):
            curves += _by_group(val, _scores(network.predict(val), val), columns, epoch, "val")
    list(steps)  # Closes the progress bar.
    return Training(curves)


def _scores(logits: Tensor, images: Images) -> Tensor:
    truth = images.truth.to(logits.device)
    loss = images.task.loss(logits, truth).nan_to_num(1e30, 1e30)
    return torch.stack([loss, images.task.correct(logits, truth).float(), torch.ones_like(loss)], dim=1)


def _by_group(images: Images, scores: Tensor, columns: Sequence[str], epoch: int, split: str) -> list[dict[str, Any]]:
    keys = [images.table["label"].to_numpy(), attribute_values(images, columns)]
    sums = pd.DataFrame(scores.double().numpy()).groupby(keys).sum()
    return [
        {"epoch": epoch, "split": split, "label": label, "attribute": attribute or None}
        | {"count": int(count), "loss": loss / count, "accuracy": 100 * hits / count}
        for (label, attribute), loss, hits, count in sums.itertuples(name=None)
        if count
    ]


def _crop_and_flip(inputs: Tensor, draws: Tensor) -> Tensor:
    """Crop 70 to 100% of each side at a random place, and mirror half. `draws` holds four uniforms each."""
    side, across, down, mirror = draws.to(inputs.device).T
    side = 0.7 + 0.3 * side
    zero = torch.zeros_like(side)
    rows = [
        side * (0.5 - mirror).sign(),
        zero,
        (2 * across - 1) * (1 - side),
        zero,
        side,
        (2 * down - 1) * (1 - side),
    ]
    places = F.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), list(inputs.shape), align_corners=False)
    return F.grid_sample(inputs, places, padding_mode="border", align_corners=False)
