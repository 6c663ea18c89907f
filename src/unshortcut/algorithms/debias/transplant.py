from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.cues import shuffle_cues
from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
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
    """Take the cue off the images that carry it, paste it on images of every class, and train on those."""
    network, train = job.network(options.layers), job.train
    draws = torch.zeros(train.total_rows, dtype=torch.long)

    def loss(batch: Images) -> Tensor:
        logits = job.model(shuffle_cues(job.cues, batch, draws[batch.rows]), fast=True).logits
        fit, teacher = F.cross_entropy(logits, batch.targets, reduction="none"), job.original(batch).logits
        # What the original says of an image with the cue rests on the cue.
        is_plain = ~torch.stack([cue.carried_by(batch) for cue in job.cues]).any(0).to(fit.device)
        taught = batch.task.divergence(teacher, logits) + options.label_weight * fit
        return taught.where(is_plain, (1 + options.label_weight) * fit)

    def descent() -> Iterator[Gradient]:
        # The few images that conflict with the bias by nature are the best lessons, but too few to be half of them.
        groups = group_ids(train, job.attributes)
        odds = (train.labels.bincount()[train.labels] / groups.bincount()[groups]).sqrt().clamp(max=4)
        while True:
            batch = train[torch.multinomial(odds, min(options.batch_size, len(train)), generator=job.generator)]
            draws[batch.rows] = torch.randint(2**30, (len(batch),), generator=job.generator)
            yield network.gradient(batch_mean(batch, loss))

    outcome = tune(job, network, descent, options, repairs=True, schedule="cosine")
    outcome.details = {"cues": [cue.described for cue in job.cues]}
    return outcome
