from dataclasses import asdict, dataclass, replace

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.classes import ForgetGoal
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.images import ImageGoal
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
    mirror: bool | None = None


@method(
    "retrain",
    "forget",
    "debias",
    needs=("retain", "biased-rows", "every-class"),
    multi_label=True,
    images=True,
    fresh=True,
    strict=True,
)
def retrain(job: Job, options: RetrainOptions) -> Outcome:
    """Train again without the rows to forget. The reference for every other method."""
    share = min(job.limits.budget or 1, 1)
    trained = job.retrain({key: value for key, value in asdict(options).items() if value is not None}, share)
    job.model.restore(trained.model.snapshot())
    check = job.goal.check(job.network().predict)
    if isinstance(job.goal, ForgetGoal | ImageGoal):
        # The search's quick look at accuracy gives way to the full one, which follows.
        removal = job.goal.check_removal(job.network().predict)
        check = replace(removal, figures=check.figures)
    check = replace(check, missed=trained.missed + check.missed)
    chosen = trained.recipe | ({"share": share} if share < 1 else {})
    return Outcome(check, chosen, exact=True, plan=trained.plan.described, selected_on_val=trained.selected_on_val)
