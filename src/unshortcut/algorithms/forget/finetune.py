from collections.abc import Iterator

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
from unshortcut.engine.search import StepOptions, tune


@method("finetune", "forget", needs=("retain",), images=True)
def finetune(job: Job, options: StepOptions) -> Outcome:
    """Fine-tune on the other classes, and rely on catastrophic forgetting."""
    network = job.network(options.layers)

    def descent() -> Iterator[Gradient]:
        for batch in job.batches(job.retain, options.batch_size):
            yield network.gradient(batch_mean(batch, network.cross_entropy))

    # No loss term targets the class, so it takes a learning rate as high as training's.
    return tune(job, network, descent, options, repairs=True, schedule="cosine", rate_scale=10)
