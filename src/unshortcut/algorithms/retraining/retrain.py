from dataclasses import asdict, dataclass

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.options import bounded


@dataclass(frozen=True)
class RetrainOptions:
    """Changes to the recipe in the model's record."""

    epochs: int | None = bounded(None, least=1)
    lr: float | None = bounded(None)
    batch_size: int | None = bounded(None, least=2)
    weight_decay: float | None = bounded(None)
    pretrained: bool | None = None
    augment: bool | None = None


@method(
    "retrain",
    "forget",
    "debias",
    needs=("retain", "biased-rows", "every-class"),
    multi_label=True,
    images=True,
    fresh=True,
)
def retrain(job: Job, options: RetrainOptions) -> Outcome:
    """Train again without the rows to forget. The reference for every other method."""
    network = job.network()
    retrained, recipe = job.retrain({key: value for key, value in asdict(options).items() if value is not None})
    job.model.restore(retrained.snapshot())
    return Outcome(job.goal.check(network.predict), recipe, exact=True)
