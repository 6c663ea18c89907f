from dataclasses import dataclass

import torch
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Network, batch_mean
from unshortcut.engine.selection import choose, given_or, grid
from unshortcut.options import bounded
from unshortcut.progress import track


@dataclass(frozen=True)
class SsdOptions:
    alpha: float | None = bounded(None, above=0)
    dampening: float | None = bounded(None)
    batch_size: int = bounded(16, least=1)
    # How many images of the class, and of the rest, estimate the importances.
    samples: int = bounded(512, least=1)


@method("ssd", "forget", needs=("retain",), images=True)
def ssd(job: Job, options: SsdOptions) -> Outcome:
    """Shrink the weights that matter far more to the class than to the rest (Foster et al., 2024)."""
    network = job.network()
    of_class, retain = (_importance(job, network, images, options) for images in (job.to_forget, job.retain))
    share = len(job.to_forget) / (len(job.to_forget) + len(job.retain))
    overall = [torch.lerp(of_retain, of_forget, share) for of_forget, of_retain in zip(of_class, retain, strict=True)]
    details = {}

    @torch.no_grad()
    def dampen(alpha: float, dampening: float) -> None:
        details["changed_weights"] = 0
        for parameter, of_forget, of_all in zip(network.parameters, of_class, overall, strict=True):
            selected = of_forget > alpha * of_all
            parameter.mul_((dampening * of_all / of_forget).clamp(max=1).where(selected, 1.0))
            details["changed_weights"] += int(selected.sum())

    # The ratio of importances cannot pass 1 / share, so the published alpha of 10 often selects nothing.
    alphas = given_or(options.alpha, *(part / share for part in (0.95, 0.9, 0.8, 0.7, 0.55, 0.4, 0.25, 0.1)))
    outcome = choose(job, network.predict, grid(alpha=alphas, dampening=given_or(options.dampening, 1.0, 0.1)), dampen)
    outcome.details = details
    return outcome


def _importance(job: Job, network: Network, images: Images, options: SsdOptions) -> list[Tensor]:
    """The mean squared batch gradient. Batches hold one class, or the forget side alone would add up."""
    images = images.sample(options.samples, job.generator)
    batches = images[images.labels.argsort(stable=True)].chunks(options.batch_size)
    total = [torch.zeros_like(parameter) for parameter in network.parameters]
    for batch in track(batches, "Weighing importance"):
        slope = network.gradient(batch_mean(batch, network.cross_entropy))
        torch._foreach_addcmul_(total, slope, slope, value=1 / len(batches))
    return total
