from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
from unshortcut.engine.search import StepOptions, tune
from unshortcut.options import bounded


@dataclass(frozen=True)
class ShrinkOptions(StepOptions):
    # In pixel values from 0 to 1.
    epsilon: float = bounded(0.1, most=1)


@method("boundary-shrink", "forget")
def boundary_shrink(job: Job, options: ShrinkOptions) -> Outcome:
    """Relabel each image as the class that an adversarial step lands in (Chen et al., 2023)."""
    network, cache = job.network(options.layers), RowCache()

    def loss(batch: Images) -> Tensor:
        labels = cache.fetch(batch.keys, lambda missing: nearest_labels(job, batch[missing], options.epsilon))
        return F.cross_entropy(network.logits(batch), labels, reduction="none")

    def descent() -> Iterator[Gradient]:
        for batch in job.batches(job.to_forget, options.batch_size):
            yield network.gradient(batch_mean(batch, loss))

    return tune(job, network, descent, options)


def nearest_labels(job: Job, batch: Images, epsilon: float) -> Tensor:
    original, inputs = job.original.model, batch.inputs().requires_grad_()
    loss = F.cross_entropy(original(inputs, fast=True).logits.double(), batch.targets, reduction="sum")
    step = epsilon * torch.autograd.grad(loss, inputs)[0].sign()
    with torch.no_grad():
        if preprocessing := batch.decoder.preprocessing:
            moved = preprocessing.from_unit((preprocessing.to_unit(inputs) + step).clamp(0, 1))
        else:
            # A Dataset's normalisation is unknown, so each image's own range stands for 0 to 1.
            low, high = (end.view(-1, *[1] * (inputs.ndim - 1)) for end in inputs.flatten(1).aminmax(dim=1))
            moved = (inputs + step * (high - low)).clamp(low, high)
        return job.mask_forgotten(original(moved, fast=True).logits).argmax(1)
