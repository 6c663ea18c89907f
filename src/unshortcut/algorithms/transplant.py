from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean, divergence
from unshortcut.engine.search import StepOptions, tune
from unshortcut.options import bounded


@dataclass(frozen=True)
class TransplantOptions(StepOptions):
    steps: int | None = bounded(150, least=1)
    batch_size: int = bounded(64, least=1)
    trials: int = bounded(2, least=1)
    # The weight of the true label beside the original's output.
    label_weight: float = bounded(0.5)


@method("transplant", "debias", needs=("biased-rows", "cue"))
def transplant(job: Job, options: TransplantOptions) -> Outcome:
    """Find the cue, paste it on other images, and teach the model that it changes nothing."""
    network = job.network(options.layers)
    plain = job.train
    for cue in job.cues:
        plain = plain[~cue.carried_by(plain)]
    # Several cues may cover every row between them.
    plain = plain if len(plain) else job.train
    # For each cue and row: an odd draw pastes the cue, and the rest of the draw picks the donor.
    draws = torch.zeros(len(job.cues), plain.total_rows, dtype=torch.long)

    def loss(batch: Images) -> Tensor:
        inputs = batch.inputs()
        for cue, draw in zip(job.cues, draws[:, batch.rows], strict=True):
            pasted = draw % 2 == 1
            inputs[pasted] = cue.paste(inputs[pasted], draw[pasted] // 2)
        logits = job.model(inputs, fast=True).logits
        fit = F.cross_entropy(logits, batch.targets, reduction="none")
        return divergence(job.original(batch).logits, logits) + options.label_weight * fit

    def descent() -> Iterator[Gradient]:
        for batch in job.batches(plain, options.batch_size):
            draws[:, batch.rows] = torch.randint(2**30, (len(job.cues), len(batch)), generator=job.generator)
            yield network.gradient(batch_mean(batch, loss))

    outcome = tune(job, network, descent, options, repairs=True, schedule="cosine")
    outcome.details = {
        "cues": [{"rows": str(cue), "area": cue.area, "fixed_place": cue.fixed_place} for cue in job.cues]
    }
    return outcome
