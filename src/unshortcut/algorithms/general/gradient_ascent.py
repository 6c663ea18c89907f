from collections.abc import Iterator
from dataclasses import dataclass

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, Network, batch_mean
from unshortcut.engine.search import StepOptions, tune
from unshortcut.options import bounded


@dataclass(frozen=True)
class AscentOptions(StepOptions):
    alpha: float = bounded(1.0)


@method("gradient-ascent", "forget", "debias", needs=("retain", "biased-rows"), images=True)
def gradient_ascent(job: Job, options: AscentOptions) -> Outcome:
    """Raise the loss on the rows to forget while lowering it on the rest (Aylapuram et al., 2025)."""
    network = job.network(options.layers)
    return tune(
        job,
        network,
        lambda: opposed_losses(job, network, options.batch_size, options.alpha, 1.0),
        options,
        repairs=True,
    )


def opposed_losses(
    job: Job, network: Network, batch_size: int, retain_weight: float, forget_weight: float
) -> Iterator[Gradient]:
    """Gradients of retain_weight * CE(retain) - forget_weight * CE(forget), one batch of each per step."""
    for to_forget, retain in zip(
        job.batches(job.to_forget, batch_size), job.batches(job.retain, batch_size), strict=True
    ):
        kept, forgotten = (batch_mean(batch, network.cross_entropy) for batch in (retain, to_forget))
        yield network.gradient(retain_weight * kept - forget_weight * forgotten)
