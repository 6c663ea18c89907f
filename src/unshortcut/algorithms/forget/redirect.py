from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean, map_images
from unshortcut.engine.search import StepOptions, tune
from unshortcut.options import bounded


@dataclass(frozen=True)
class RedirectOptions(StepOptions):
    layers: float = bounded(0.25, above=0, most=1)
    depths: int = bounded(1, least=1)
    trials: int = bounded(4, least=1)
    forget_images: int = bounded(160, least=1)
    retain_images: int = bounded(256, least=1)
    # The weight of the retained images' drift.
    hold: float = bounded(2.0)


@method("redirect", "forget", needs=("retain",), strict=True)
def redirect(job: Job, options: RedirectOptions) -> Outcome:
    """For image-text models: move each image's embedding onto that of the nearest image of another class."""
    network = job.network(options.layers)
    to_forget = job.to_forget.sample_evenly(job.to_forget.labels, options.forget_images, job.generator)
    retain = job.retain.sample_evenly(job.retain.labels, options.retain_images, job.generator)
    with torch.no_grad():
        own, others = (map_images(images, lambda chunk: network(chunk).features) for images in (to_forget, retain))
        # No prompt enters the loss, so the result does not depend on the prompts' wording.
        is_safe = ~torch.isin(network.predict(retain).argmax(1), torch.tensor(job.forgotten))
    havens = others[is_safe] if is_safe.any() else others
    targets = torch.cat([havens[torch.cdist(own, havens).argmin(1)], others]).to(job.model.device)
    place = torch.zeros(to_forget.total_rows, dtype=torch.long)
    place[(to_forget + retain).rows] = torch.arange(len(targets))

    def distance(batch: Images) -> Tensor:
        return (network(batch).features - targets[place[batch.rows]]).square().sum(1)

    def descent() -> Iterator[Gradient]:
        sides = (job.batches(images, options.batch_size) for images in (to_forget, retain))
        for moved, held in zip(*sides, strict=True):
            yield network.gradient(batch_mean(moved, distance) + options.hold * batch_mean(held, distance))

    return tune(job, network, descent, options, repairs=True, rate_scale=10)
