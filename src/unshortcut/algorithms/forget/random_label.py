from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, Network, batch_mean
from unshortcut.engine.search import StepOptions, tune


@method("random-label", "forget", images=True)
def random_label(job: Job, options: StepOptions) -> Outcome:
    """Train the class's images towards random wrong labels (Golatkar et al., 2020)."""
    network = job.network(options.layers)

    def descent() -> Iterator[Gradient]:
        for batch in job.batches(job.to_forget, options.batch_size):
            yield network.gradient(batch_mean(batch, mislabelled_loss(job, network, batch)))

    return tune(job, network, descent, options)


def mislabelled_loss(job: Job, network: Network, batch: Images) -> Callable[[Images], Tensor]:
    """Cross-entropy for this batch, with a new random wrong label for each image to forget."""
    wrong, remaining = batch - (batch - job.to_forget), job.remaining
    if job.classes:
        drawn = torch.randint(len(remaining), (len(wrong),), generator=job.generator)
    else:
        shift = torch.randint(1, max(len(remaining), 2), (len(wrong),), generator=job.generator)
        drawn = (torch.searchsorted(remaining, wrong.labels) + shift) % len(remaining)
    labels = batch.all_labels.clone()
    labels[wrong.rows] = remaining[drawn]
    return lambda mine: F.cross_entropy(network.logits(mine), labels[mine.rows].to(job.model.device), reduction="none")
