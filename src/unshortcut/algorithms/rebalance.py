from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import balancing_weights, group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
from unshortcut.engine.selection import cross_fit, given_or, grid
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.options import bounded
from unshortcut.progress import track

TRAINING_IMAGES = 1024


@dataclass(frozen=True)
class RebalanceOptions:
    lr: float | None = bounded(None)
    steps: int = bounded(60, least=1)
    batch_size: int = bounded(64, least=1)
    layers: float = bounded(0.25, above=0, most=1)


@method("rebalance", "debias", needs=("every-class",))
def rebalance(job: Job, options: RebalanceOptions) -> Outcome:
    """Fine-tune the last stage on batches in which every group is equally common."""
    network = job.network(options.layers)
    train = job.train.sample_evenly(group_ids(job.train, job.attributes), TRAINING_IMAGES, job.generator)

    def descent(images: Images) -> Iterator[Gradient]:
        weights = balancing_weights(group_ids(images, job.attributes))
        while True:
            batch = images[torch.multinomial(weights, options.batch_size, True, generator=job.generator)]
            yield network.gradient(batch_mean(batch, network.cross_entropy))

    def fit(val: Images, lr: float) -> None:
        steps = Stepper(lr, options.steps, schedule="cosine").descend(network.parameters, descent(val + train))
        with suppress(Diverged):
            list(track(steps, "Rebalancing", options.steps))
            return
        job.reset()

    rate = 3e-5 if job.model.is_transformer else 3e-4
    return cross_fit(job, network.predict, grid(lr=given_or(options.lr, rate)), fit, folds=2)
