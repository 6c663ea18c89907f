from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unshortcut.algorithms.forget.random_label import mislabelled_loss
from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import CHUNK_SIZE, Gradient, Network, batch_mean
from unshortcut.engine.search import StepOptions, tune
from unshortcut.numerics.tensors import top_share
from unshortcut.options import bounded
from unshortcut.progress import track


@dataclass(frozen=True)
class SalunOptions(StepOptions):
    mask_share: float = bounded(0.5, most=1)


@method("salun", "forget", needs=("retain",), images=True)
def salun(job: Job, options: SalunOptions) -> Outcome:
    """Random labels, on the weights most salient for the class only (Fan et al., 2024)."""
    network = job.network(options.layers)
    mask = saliency_mask(job, network, options.mask_share)

    def descent() -> Iterator[Gradient]:
        sides = (job.batches(images, options.batch_size) for images in (job.to_forget, job.retain))
        for to_forget, retain in zip(*sides, strict=True):
            batch = to_forget + retain
            yield network.gradient(batch_mean(batch, mislabelled_loss(job, network, batch)))

    return tune(job, network, descent, options, mask=mask, repairs=True)


def saliency_mask(job: Job, network: Network, share: float) -> list[Tensor]:
    """The weights with the largest |gradient summed over the forget set|."""
    total = [torch.zeros_like(parameter) for parameter in network.parameters]
    for batch in track(job.to_forget.chunks(CHUNK_SIZE), "Finding salient weights"):
        torch._foreach_add_(total, network.gradient(len(batch) * batch_mean(batch, network.cross_entropy)))
    return top_share([part.abs() for part in total], share)
