from dataclasses import dataclass, replace

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.verdict import check_removal
from unshortcut.options import bounded

RATE_FACTORS = (1.0, 2.0, 0.5, 4.0, 0.25)


@dataclass(frozen=True)
class ShortOptions:
    lr: float | None = bounded(None)
    # The steps, as a share of the recipe's.
    share: float = bounded(0.25, above=0)
    # How many multiples of the recipe's rate are tried.
    trials: int = bounded(3, least=1, most=len(RATE_FACTORS))


@method("retrain-short", "forget", needs=("retain", "every-class"), images=True, retrains=True, strict=True)
def retrain_short(job: Job, options: ShortOptions) -> Outcome:
    """The sceptic's baseline: the recipe cut short, with its rate tuned."""
    factors = RATE_FACTORS[: options.trials if options.lr is None else 1]
    share = min(options.share, job.limits.budget / len(factors)) if job.limits.budget else options.share
    rate, search, best = options.lr, [], None
    for factor in factors:
        trained = job.retrain({} if rate is None else {"lr": factor * rate}, share)
        rate = trained.recipe["lr"] if rate is None else rate
        job.model.restore(trained.model.snapshot())
        check = job.goal.check(job.network().predict)
        check = replace(check, missed=trained.missed + check.missed)
        search.append({"lr": trained.recipe["lr"], "goal_met": check.met, **check.figures})
        best = (check, trained) if best is None or check.rank > best[0].rank else best
    assert best is not None
    trained = best[1]
    job.model.restore(trained.model.snapshot())
    check = check_removal(job)
    check = replace(check, missed=trained.missed + check.missed)
    chosen, details = {"lr": trained.recipe["lr"], "share": share}, {"steps": trained.plan.stages[-1].steps}
    consulted = ("Which learning rate to use.",) if len(factors) > 1 else ()
    return Outcome(check, chosen, search, details, plan=trained.plan.described, consulted=consulted)
