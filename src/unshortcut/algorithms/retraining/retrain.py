from dataclasses import asdict, dataclass, replace

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.verdict import check_removal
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
    retrains=True,
    strict=True,
)
def retrain(job: Job, options: RetrainOptions) -> Outcome:
    """Train again without the rows to forget. The reference for every other method."""
    share = min(job.limits.budget or 1, 1)
    changes = {key: value for key, value in asdict(options).items() if value is not None}
    trained = job.retrain(changes, share)
    job.model.restore(trained.model.snapshot())
    check = check_removal(job) if job.kind == "forget" else job.goal.check(job.network().predict)
    check = replace(check, missed=trained.missed + check.missed)
    chosen = trained.recipe | ({"share": share} if share < 1 else {})
    # The settings differ where they were unknown or were changed. Without core rows, a removable model uses none.
    recorded = {key: value for key, value in asdict(job.recipe).items() if value is not None or key == "lr"}
    is_own = bool(trained.removable_head and not trained.plan.stages) or recorded.items() <= trained.recipe.items()
    outcome = Outcome(
        check,
        chosen,
        plan=trained.plan.described,
        removable_head=trained.removable_head,
        selected_on_val=trained.selected_on_val,
    )
    outcome.recipe = trained.recipe if trained.removable_head else None
    return replace(outcome, full_run="recipe" if is_own and share == 1 and job.lacking_rows == 0 else None)
