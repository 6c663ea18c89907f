"""Fine-tuning from the base with every group drawn equally often, for the methods `relearn` and `distil`."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from unshortcut.datasets.groups import balancing_weights, group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.augmentation import survives_mirroring
from unshortcut.engine.goals.goal import NOT_FINITE, Outcome
from unshortcut.engine.goals.groups import MAX_ACCURACY_DROP
from unshortcut.engine.goals.validation import SCORED_IMAGES
from unshortcut.engine.job import Job
from unshortcut.engine.network import CHUNK_SIZE, FrozenModel, Gradient, Network, Predict, batch_mean
from unshortcut.engine.recipe import Recipe
from unshortcut.engine.selection import FITTED_IMAGES, cross_validate
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.models.batch_norm import adopting_statistics
from unshortcut.numerics.linear_models import balanced_logistic
from unshortcut.options import bounded
from unshortcut.progress import track

# By default a run is one epoch, within these numbers of steps.
LEAST_STEPS, MOST_STEPS = 50, 1000


@dataclass(frozen=True)
class FineTuningOptions:
    # By default that of `train`, which suits the size of the weights.
    lr: float | None = bounded(None)
    steps: int | None = bounded(None, least=1)
    batch_size: int = bounded(32, least=2)
    # The share of the layers that train. By default the later half, or all where the base's features are too weak.
    layers: float | None = bounded(None, above=0, most=1)


class Examples(NamedTuple):
    """Images, each with its chance to be drawn and a probability for every class."""

    images: Images
    odds: Tensor
    targets: Tensor
    # Whether each drawn image is blended with another, and its target with that one's (Zhang et al., 2018).
    mixup: bool = False
    # Added to each image's logits in the loss.
    offsets: Tensor | None = None


def balanced(job: Job, train: Images, columns: list[str]) -> Examples:
    targets = F.one_hot(train.labels, job.model.class_count).float()
    return Examples(train, balancing_weights(group_ids(train, columns)), targets)


def restart(job: Job, start: FrozenModel, train: Images, columns: list[str]) -> None:
    """Take `start`'s weights, under a head that is balanced over these columns' groups."""
    job.reset()
    job.model.start_from(start.model)
    # A random head would send noise through the base's features for the first steps (Kumar et al., 2022).
    fitted = train.sample_evenly(group_ids(train, columns), FITTED_IMAGES, job.generator)
    features, groups = start.outputs(fitted).features, group_ids(fitted, columns)
    job.model.linear_head.assign(*balanced_logistic(features, fitted.labels, groups, job.model.class_count))


def fine_tuned(
    job: Job, options: FineTuningOptions, examples: Callable[[Images], Examples], count: int, *, folds: bool = True
) -> Outcome:
    """Train on what `examples` makes of the train images. `count` images are an epoch.

    With `folds`, `examples` vouches that it takes nothing from a train image that it is not given.
    """
    model, base = job.model, job.frozen_base()
    start = base or job.original
    lr = options.lr if options.lr is not None else Recipe(augment=False).settled(start.model, job.train).lr
    steps = options.steps or min(max(count // options.batch_size, LEAST_STEPS), MOST_STEPS)
    assert lr is not None
    stepper = Stepper(lr, steps, schedule="trapezoid")

    restart(job, start, job.train, job.attributes)
    layers = options.layers or (1.0 if _head_falls_short(job, start) else 0.5)
    # The layers before its cut stay the base's, so its cache serves every fit.
    network = Network(model, layers)
    # Crops are left out, so that the audit's zoom and shift stay edits that no method trains on.
    mirror = network.cut.block is None and job.train.decoder.gives_pictures and survives_mirroring(job.train)

    def fit(train: Images, columns: list[str]) -> Predict:
        restart(job, start, train, columns)
        drawn = examples(train) if columns else balanced(job, train, [])
        _descend(network, drawn, stepper, options.batch_size, mirror, job.generator)
        return network.predict

    chosen, details = {"lr": lr, "steps": steps, "layers": layers}, {"rewound": base is not None}
    try:
        return Outcome(cross_validate(job, fit, is_unseen=folds and base is not None), chosen, details=details)
    except Diverged:
        job.reset()
        return Outcome(NOT_FINITE, chosen, details=details)


@torch.no_grad()
def _head_falls_short(job: Job, start: FrozenModel) -> bool:
    """Whether the head that the model has now, on `start`'s features, is far behind the original on val."""
    val = job.val.sample(SCORED_IMAGES, job.generator)
    before, after = job.original.predict(val), job.model.linear_head(start.outputs(val).features)
    fall = (before.argmax(1) == val.labels).double().mean() - (after.argmax(1) == val.labels).double().mean()
    return 100 * fall.item() > MAX_ACCURACY_DROP


def _descend(
    network: Network, examples: Examples, stepper: Stepper, size: int, mirror: bool, generator: torch.Generator
) -> None:
    images, size = examples.images, max(size, 2 * ranks.count())
    offsets = torch.zeros_like(examples.targets) if examples.offsets is None else examples.offsets
    norms = [each for each in network.cut.later_modules() if isinstance(each, _BatchNorm)]
    with torch.no_grad(), adopting_statistics(norms):
        for chunk in images.sample(4 * CHUNK_SIZE if norms else 0, generator).chunks(CHUNK_SIZE):
            network(chunk)

    def descent() -> Iterator[Gradient]:
        while True:
            yield step(torch.multinomial(examples.odds, 2 * size, True, generator=generator).view(2, size))

    def step(drawn: Tensor) -> Gradient:
        blends, flips = torch.rand(2, size, generator=generator)

        def loss(slots: Images) -> Tensor:
            first, second = drawn[:, slots.rows]
            inputs, targets = network.activations(images[first]), examples.targets[first]
            offset, shape = offsets[first], (-1, *[1] * (inputs.ndim - 1))
            if examples.mixup:
                share = blends[slots.rows] / 2
                inputs = inputs.lerp(network.activations(images[second]), share.to(inputs).view(shape))
                targets = targets.lerp(examples.targets[second], share[:, None])
                offset = offset.lerp(offsets[second], share[:, None])
            if mirror:
                inputs = inputs.flip(-1).where((flips[slots.rows] < 0.5).to(inputs.device).view(shape), inputs)
            with ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext():
                logits = network.cut.after(inputs, fast=True).logits
            return F.cross_entropy(logits + offset.to(logits), targets.to(logits), reduction="none")

        # An image may be drawn twice, so the ranks share out the places in the batch.
        return network.gradient(batch_mean(replace(images, rows=torch.arange(size)), loss))

    for norm in norms:
        norm.train()
    try:
        for _ in track(stepper.descend(network.parameters, descent()), "Fine-tuning", stepper.steps):
            pass
    finally:
        network.model.module.eval()
