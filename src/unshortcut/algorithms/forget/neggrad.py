from collections.abc import Iterator

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
from unshortcut.engine.search import StepOptions, tune


@method("neggrad", "forget", images=True)
def neggrad(job: Job, options: StepOptions) -> Outcome:
    """Raise the loss on the class's images (Thudi et al., 2022)."""
    network = job.network(options.layers)

    def descent() -> Iterator[Gradient]:
        for batch in job.batches(job.to_forget, options.batch_size):
            yield network.gradient(-batch_mean(batch, network.cross_entropy))

    return tune(job, network, descent, options)
