from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, Network, batch_mean
from unshortcut.engine.search import StepOptions, tune


@method("boundary-expand", "forget", needs=("head",))
def boundary_expand(job: Job, options: StepOptions) -> Outcome:
    """Send the class to an extra output, then drop that output (Chen et al., 2023)."""
    network = Network(job.model, options.layers)
    extra = nn.Linear(job.model.linear_head.weight.shape[1], 1).to(job.model.device)
    # The extra output lives outside the model, so there is nothing to remove afterwards.
    weight, bias = nn.Parameter(extra.weight.detach().clone()), nn.Parameter(extra.bias.detach().clone())
    network.parameters += [weight, bias]

    def loss(batch: Images) -> Tensor:
        features, logits = network(batch)
        return -torch.cat([logits, F.linear(features, weight, bias)], dim=1).log_softmax(1)[:, -1]

    def descent() -> Iterator[Gradient]:
        with torch.no_grad():
            weight.copy_(extra.weight)
            bias.copy_(extra.bias)
        for batch in job.batches(job.to_forget, options.batch_size):
            yield network.gradient(batch_mean(batch, loss))

    return tune(job, network, descent, options)
