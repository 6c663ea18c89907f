from dataclasses import dataclass, replace

from unshortcut.algorithms.registry import method
from unshortcut.engine.fresh_start import FreshStartJudge, matched_rate
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.short_training import train_briefly
from unshortcut.engine.steps import Stepper
from unshortcut.models.classifier import reinitialise
from unshortcut.options import bounded

RATE_FACTORS = (1.0, 2.0, 0.5, 4.0, 0.25)


@dataclass(frozen=True)
class ShortOptions:
    lr: float | None = bounded(None)
    # The steps, as a share of the recipe's.
    share: float = bounded(0.25, above=0)
    trials: int = bounded(3, least=1, most=len(RATE_FACTORS))


@method("retrain-short", "forget", needs=("retain", "every-class"), fresh=True)
def retrain_short(job: Job, options: ShortOptions) -> Outcome:
    """The sceptic's baseline: retraining cut short, with its rate tuned."""
    judge, base = FreshStartJudge(job), job.base()
    start = base.snapshot() if base else reinitialise(job.model.module).state_dict()
    recipe = replace(job.recipe, pretrained=base is not None)
    size = max(min(recipe.batch_size, len(job.retain)), 2)
    steps = max(round(options.share * recipe.epochs * (len(job.retain) + len(job.val.in_split("train"))) / size), 1)
    rates = [factor * matched_rate(job, recipe, steps) for factor in RATE_FACTORS[: options.trials]]
    tried = []
    for rate in rates if options.lr is None else [options.lr]:
        job.model.restore(start)
        check = train_briefly(job, Stepper(rate, steps, "adamw", recipe.weight_decay, "trapezoid"), size, judge.check)
        tried.append((check, rate, job.model.snapshot()))
    check, rate, weights = max(tried, key=lambda each: each[0].rank)
    job.model.restore(weights)
    search = [{"lr": each, "goal_met": result.met, **result.figures} for result, each, _ in tried]
    return Outcome(check, {"lr": rate}, search, {"steps": steps}, exact=True)
