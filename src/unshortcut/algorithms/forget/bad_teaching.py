from collections.abc import Iterator

import torch
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel, Gradient, batch_mean, divergence
from unshortcut.engine.search import StepOptions, tune
from unshortcut.models.classifier import Classifier
from unshortcut.models.initialisation import reinitialise


@method("bad-teaching", "forget", needs=("retain",), images=True)
def bad_teaching(job: Job, options: StepOptions) -> Outcome:
    """Follow a random network on the class, and the original elsewhere (Chundawat et al., 2023)."""
    network = job.network(options.layers)
    incompetent = FrozenModel(Classifier(reinitialise(job.model.module), job.model.example), fast=True)

    def from_bad_teacher(batch: Images) -> Tensor:
        logits = incompetent(batch).logits
        # An untrained network gives every image the same top class. Where that is the class to
        # forget, it would teach the class, so that output takes the teacher's lowest logit.
        is_forgotten = torch.isin(torch.arange(logits.shape[1]), torch.tensor(job.forgotten)).to(logits.device)
        return divergence(logits.amin(1, keepdim=True).where(is_forgotten, logits), network.logits(batch))

    def from_original(batch: Images) -> Tensor:
        return divergence(job.original(batch).logits, network.logits(batch))

    def descent() -> Iterator[Gradient]:
        sides = (job.batches(images, options.batch_size) for images in (job.to_forget, job.retain))
        for to_forget, retain in zip(*sides, strict=True):
            yield network.gradient(batch_mean(to_forget, from_bad_teacher) + batch_mean(retain, from_original))

    return tune(job, network, descent, options, repairs=True)
