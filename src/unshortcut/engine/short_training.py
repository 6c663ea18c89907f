"""Training for a short while on the images that stay, from a start that holds little or nothing of the rest."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.job import Job
from unshortcut.engine.network import batch_mean, map_images
from unshortcut.engine.removable import assign_head
from unshortcut.engine.steps import Stepper
from unshortcut.models.classifier import Classifier, reinitialise
from unshortcut.numerics.discriminant import Sums
from unshortcut.progress import track

HEAD_IMAGES = 1500
# A head that is solved on few images is too sure of itself.
HEAD_SCALE = 0.5
# Without a base, the share of each weight that stays at the start of a round. The rest is random.
KEPT = 0.5


@torch.no_grad()
def solve_head(job: Job) -> None:
    """A random head would send noise through the base's features for the first steps."""
    if not (job.model.head and job.model.head.has_bias):
        return
    images = job.retain.sample_evenly(job.retain.labels, HEAD_IMAGES, job.generator)
    with training(job.model):
        # Batch statistics need mixed batches, and more than one image.
        images = images.sample(len(images) - (len(images) % 32 == 1), job.generator)
        features = map_images(images, lambda chunk: job.model(chunk.inputs(), fast=True).features)
    assign_head(job.model, Sums.of(features, images.labels, job.model.class_count), HEAD_SCALE)


@torch.no_grad()
def blur(model: Classifier) -> None:
    """Shrink and perturb (Ash and Adams, 2020): what was learned by heart goes first."""
    for weight, fresh in zip(model.module.parameters(), reinitialise(model.module).parameters(), strict=True):
        if weight.ndim > 1 and weight.requires_grad and fresh.any():
            weight.lerp_(fresh * weight.norm() / fresh.norm(), 1 - KEPT)


def train_briefly(job: Job, stepper: Stepper, size: int) -> None:
    network = job.network()

    def loss(batch: Images) -> Tensor:
        with ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext():
            return network.cross_entropy(batch)

    gradients = (network.gradient(batch_mean(batch, loss)) for batch in job.batches(job.retain, size))
    with training(job.model):
        list(track(stepper.descend(network.parameters, gradients), "Training", stepper.steps))


@contextmanager
def training(model: Classifier) -> Iterator[None]:
    model.module.train()
    try:
        yield
    finally:
        model.module.eval()
