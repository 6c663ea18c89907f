"""Training for a short while on the images that stay, from a start that holds little or nothing of the rest."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import CHUNK_SIZE, Network, Predict, batch_mean
from unshortcut.engine.removable import assign_head
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.models.batch_norm import adopting_statistics
from unshortcut.models.classifier import Classifier, reinitialise
from unshortcut.numerics.discriminant import SufficientStatistics
from unshortcut.progress import track

HEAD_IMAGES, HEAD_IMAGES_PER_CLASS = 1500, 40
# A step, as a share of the weights' usual size.
MOST_STEP = 0.025
# Without a base, the share of each weight that stays at the start of a round. The rest is random.
KEPT = 0.5


def start_from(base: Classifier, job: Job, layers: float, head_scale: float, kept: float = 1.0) -> Network:
    """Go back to the base's weights, ready for a short training. Returns the last `layers`, which are to train.

    `kept` is how far the base's function survives the move to this data's BatchNorm statistics.
    """
    job.model.restore(base.snapshot())
    # The early layers of a base are general, and hold nothing that the original learned.
    network = Network(job.model, layers)
    classes = len(job.remaining)
    count = min(HEAD_IMAGES_PER_CLASS * classes, max(HEAD_IMAGES, 5 * classes))
    images = job.retain.sample_evenly(job.retain.labels, count, job.generator)

    @torch.no_grad()
    def read() -> Tensor:
        return torch.cat([network(chunk).features.cpu() for chunk in images.chunks(CHUNK_SIZE)])

    with adopting_statistics(network.cut.later_modules(), kept):
        features = read()
    features = read() if kept < 1 else features
    if job.model.head and job.model.head.has_bias:
        # A random head would send noise through the base's features for the first steps.
        assign_head(job.model, SufficientStatistics.of(features, images.labels, job.model.class_count), head_scale)
    return network


def capped_rate(rate: float, network: Network) -> float:
    """The recipe may be a guess, and a rate that suits one base wipes out another whose weights are smaller."""
    sizes = [weight.detach().square().mean().sqrt().item() for weight in network.parameters if weight.ndim > 1]
    return min(rate, MOST_STEP * statistics.median(sizes)) if any(sizes) else rate


@torch.no_grad()
def shrink_and_perturb(model: Classifier, kept: float = KEPT) -> None:
    """Shrink and perturb (Ash and Adams, 2020): what was learned by heart goes first."""
    for weight, fresh in zip(model.module.parameters(), reinitialise(model.module).parameters(), strict=True):
        if weight.ndim > 1 and weight.requires_grad and fresh.any():
            weight.lerp_(fresh * weight.norm() / fresh.norm(), 1 - kept)


def train_briefly(
    job: Job,
    stepper: Stepper,
    size: int,
    check: Callable[[Predict], Check],
    network: Network | None = None,
    loss: Callable[[Images], Tensor] | None = None,
) -> Check:
    """Train, and check the result. By default every layer trains, on the labels. Steps that diverge are undone."""
    later, start = network or job.network(), job.model.snapshot()

    def shared_loss(batch: Images) -> Tensor:
        with ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext():
            return (loss or later.cross_entropy)(batch)

    gradients = (later.gradient(batch_mean(batch, shared_loss)) for batch in job.batches(job.retain, size))
    try:
        with training(later):
            list(track(stepper.descend(later.parameters, gradients), "Training", stepper.steps))
    except Diverged:
        job.model.restore(start)
        return Check(-1e9, {}, ["The steps diverged. Lower lr."], collapsed=True)
    return check(later.predict)


class Rounds:
    """Short trainings, each from where the last one ended. The best of them is kept."""

    def __init__(
        self,
        job: Job,
        network: Network,
        size: int,
        check: Callable[[Predict], Check],
        loss: Callable[[Images], Tensor] | None = None,
    ) -> None:
        self._job, self._size = job, size
        self._train = partial(train_briefly, job, size=size, check=check, network=network, loss=loss)
        self._search: list[dict[str, Any]] = []
        self._best: tuple[Check, dict[str, Tensor]] | None = None

    def run(self, rate: float, steps: int) -> Check:
        check = self._train(Stepper(rate, steps, "adamw", self._job.recipe.weight_decay, "trapezoid", (0.9, 0.99)))
        self._search.append({"lr": rate, "steps": steps, "goal_met": check.met, **check.figures})
        if self._best is None or check.rank > self._best[0].rank:
            self._best = check, self._job.model.snapshot()
        return check

    def finish(self) -> Outcome:
        """Put the best round's weights back."""
        assert self._best is not None
        check, weights = self._best
        self._job.model.restore(weights)
        chosen = {"lr": self._search[0]["lr"], "batch_size": self._size, "rounds": len(self._search)}
        return Outcome(check, chosen, self._search)


@contextmanager
def training(network: Network) -> Iterator[None]:
    """Only the layers that train take batch statistics, since the earlier ones' activations are cached."""
    for module in network.cut.later_modules():
        module.training = True
    try:
        yield
    finally:
        network.model.module.eval()
