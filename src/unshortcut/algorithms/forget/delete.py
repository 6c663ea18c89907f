from collections.abc import Iterator

from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
from unshortcut.engine.search import StepOptions, tune


@method("delete", "forget", multi_label=True)
def delete(job: Job, options: StepOptions) -> Outcome:
    """Distil the original's prediction with the class struck out (Zhou et al., 2025)."""
    network = job.network(options.layers)

    def loss(batch: Images) -> Tensor:
        return batch.task.divergence(job.mask_forgotten(job.original(batch).logits), network.logits(batch))

    def descent() -> Iterator[Gradient]:
        for batch in job.batches(job.to_forget, options.batch_size):
            yield network.gradient(batch_mean(batch, loss))

    return tune(job, network, descent, options)
