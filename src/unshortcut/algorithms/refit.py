from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.goal import Check, Outcome
from unshortcut.engine.image_goal import ImageGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import batch_mean, map_images
from unshortcut.engine.removable import assign_head
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.models.classifier import Classifier, reinitialise
from unshortcut.numerics.discriminant import Sums
from unshortcut.options import bounded
from unshortcut.progress import track

LEAST_STEPS = 30
HEAD_IMAGES = 1500
# A head that is solved on few images is too sure of itself.
HEAD_SCALE = 0.5
# Without a base, the share of each weight that stays at the start of a round. The rest is random.
KEPT = 0.5


@dataclass(frozen=True)
class RefitOptions:
    # By default a multiple of the recipe's rate, since a short run needs a high one.
    lr: float | None = bounded(None)
    # The first round's length, as a share of the recipe's.
    share: float = bounded(0.22, above=0)
    batch_size: int | None = bounded(None, least=2)
    # A round that misses the goal is followed by one twice as long.
    rounds: int = bounded(3, least=1)


@method("refit", needs=("retain", "every-class"))
def refit(job: Job, options: RefitOptions) -> Outcome:
    """The default for images: go back to the base, solve a head, and train briefly on the images that stay."""
    goal, base, predict = job.goal, job.base(), job.network().predict
    assert isinstance(goal, ImageGoal)
    goal.is_exact = base is not None
    goal.prepare(predict)
    size = min(options.batch_size or job.recipe.batch_size, len(job.retain))
    steps = max(round(options.share * job.recipe.epochs * len(job.retain) / size), LEAST_STEPS)
    rate = (
        options.lr
        if options.lr is not None
        else job.recipe.rate_for(job.model) * (1 if job.model.is_transformer else 3)
    )
    if base:
        job.model.restore(base.snapshot())
        _solve_head(job)
    search, best = [], None
    for _ in range(options.rounds):
        if not base:
            _blur(job.model)
        start = job.model.snapshot()
        try:
            _train(job, Stepper(rate, steps, "adamw", job.recipe.weight_decay, "trapezoid", (0.9, 0.99)), size)
            check = goal.check(predict)
        except Diverged:
            job.model.restore(start)
            check = Check(-1e9, {}, ["The steps diverged. Lower lr."], collapsed=True)
        search.append({"lr": rate, "steps": steps, "goal_met": check.met, **check.figures})
        if best is None or check.rank > best[0].rank:
            best = check, job.model.snapshot()
        if check.met and check.clean:
            break
        # Where the images are gone and only accuracy is lacking, a high rate is what stands in the way.
        rate, steps = rate / (2 if base or check.collapsed else 1), 2 * steps
    assert best is not None
    job.model.restore(best[1])
    chosen = {"lr": search[0]["lr"], "batch_size": size, "rounds": len(search)}
    return Outcome(best[0], chosen, search, exact=base is not None)


@torch.no_grad()
def _solve_head(job: Job) -> None:
    """A random head would send noise through the base's features for the first steps."""
    if not (job.model.head and job.model.head.has_bias):
        return
    images = job.retain.sample_evenly(job.retain.labels, HEAD_IMAGES, job.generator)
    with _training(job.model):
        # Batch statistics need mixed batches, and more than one image.
        images = images.sample(len(images) - (len(images) % 32 == 1), job.generator)
        features = map_images(images, lambda chunk: job.model(chunk.inputs(), fast=True).features)
    assign_head(job.model, Sums.of(features, images.labels, job.model.class_count), HEAD_SCALE)


@torch.no_grad()
def _blur(model: Classifier) -> None:
    """Shrink and perturb (Ash and Adams, 2020): what was learned by heart goes first."""
    for weight, fresh in zip(model.module.parameters(), reinitialise(model.module).parameters(), strict=True):
        if weight.ndim > 1 and weight.requires_grad and fresh.any():
            weight.lerp_(fresh * weight.norm() / fresh.norm(), 1 - KEPT)


def _train(job: Job, stepper: Stepper, size: int) -> None:
    network = job.network()

    def loss(batch: Images) -> Tensor:
        with ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext():
            return network.cross_entropy(batch)

    gradients = (network.gradient(batch_mean(batch, loss)) for batch in job.batches(job.retain, size))
    with _training(job.model):
        list(track(stepper.descend(network.parameters, gradients), "Training", stepper.steps))


@contextmanager
def _training(model: Classifier) -> Iterator[None]:
    model.module.train()
    try:
        yield
    finally:
        model.module.eval()
