from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean, divergence
from unshortcut.engine.search import StepOptions, tune
from unshortcut.options import bounded


@dataclass(frozen=True)
class ScrubOptions(StepOptions):
    # "joint" is the debiasing paper's one loss. "alternating" is the original's max and min passes.
    schedule: Literal["joint", "alternating"] = "joint"
    retain_weight: float = bounded(1.0)
    forget_weight: float = bounded(0.5)
    temperature: float = bounded(4.0, above=0)
    pass_steps: int = bounded(4, least=1)
    max_passes: int = bounded(3, least=1)


@method("scrub", "forget", "debias", needs=("retain", "biased-rows"), images=True)
def scrub(job: Job, options: ScrubOptions) -> Outcome:
    """Move away from the original on the rows to forget, and stay near it elsewhere (Kurmanji et al., 2023)."""
    network = job.network(options.layers)

    def distance(batch: Images, logits: Tensor) -> Tensor:
        warm = options.temperature
        return warm**2 * divergence(job.original(batch).logits / warm, logits / warm)

    def retain_loss(batch: Images) -> Tensor:
        logits = network.logits(batch)
        return F.cross_entropy(logits, batch.targets, reduction="none") + options.retain_weight * distance(
            batch, logits
        )

    def forget_loss(batch: Images) -> Tensor:
        return -options.forget_weight * distance(batch, network.logits(batch))

    def descent() -> Iterator[Gradient]:
        to_forget, retain = (job.batches(images, options.batch_size) for images in (job.to_forget, job.retain))
        for step in count():
            passes = step // options.pass_steps
            if options.schedule == "joint":
                yield network.gradient(batch_mean(next(retain), retain_loss) + batch_mean(next(to_forget), forget_loss))
            # A min pass comes first: the divergence has no gradient until the model has moved.
            elif passes % 2 and passes < 2 * options.max_passes:
                yield network.gradient(batch_mean(next(to_forget), forget_loss))
            else:
                yield network.gradient(batch_mean(next(retain), retain_loss))

    return tune(job, network, descent, options, repairs=True)
