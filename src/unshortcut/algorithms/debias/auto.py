from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from unshortcut.algorithms.registry import find_method, method, offered_by
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.groups import GroupGoal
from unshortcut.engine.job import Job
from unshortcut.errors import InputError
from unshortcut.options import build_options


@dataclass(frozen=True)
class AutoOptions:
    # Names between commas, all of which are tried. By default they follow from what is known of the shortcut.
    candidates: str | None = None


class _Result(NamedTuple):
    name: str
    outcome: Outcome
    weights: dict[str, Tensor]


def _candidates(job: Job, met: list[_Result]) -> Iterator[str]:
    """`met` gains each result that meets the goal, before the next name is asked for."""
    goal = job.goal
    assert isinstance(goal, GroupGoal)
    if job.removable_head:
        yield "balance"
        if met:
            return
    # Exact copies are as good as real images, and rough ones are all there is where no real image fails.
    by_cues = {column for cue in job.cues for column in cue.conditions} <= {*job.attributes}
    edits_first = bool(job.cues) and (all(cue.is_exact for cue in job.cues) or (by_cues and not goal.fails_on_real))
    edits_first |= any(cue.is_required for cue in job.cues)
    if edits_first:
        yield "transplant"
        if any(each.outcome.check.finished for each in met):
            return
    yield "reweight"
    if goal.may_lag:
        if job.teacher:
            yield "distil"
        # A teacher whose features are only the base's may know less than the network can learn by itself.
        if not (job.teacher and job.teacher.name and met and met[0].name == "distil"):
            yield "relearn"
    # These learn from val, which is worth it where that has enough of every group, or where there is no base.
    if not goal.wanted or not (met or job.base()):
        yield from ("dfr", "afr", "leace", "fmd", "rebalance")
    if not (edits_first or any(each.outcome.check.finished for each in met)):
        yield "transplant"


@method("auto", "debias")
def auto(job: Job, options: AutoOptions) -> Outcome:
    """The default: edit the shortcut away where that is exact, and otherwise keep the best of the balanced remedies."""
    met: list[_Result] = []
    named = None if options.candidates is None else [each.strip() for each in options.candidates.split(",")]
    if auto in [find_method(name, "debias").function for name in named or ()]:
        raise InputError("The method auto cannot be its own candidate.")
    offered, skipped, tried = offered_by(job), {}, dict[str, Outcome]()
    for name in named or _candidates(job, met):
        candidate = find_method(name, "debias")
        if lacking := candidate.lacking(offered):
            skipped[name] = f"needs {' and '.join(lacking)}"
            continue
        job.reset()
        settings: Any = build_options(candidate.options, None, name)
        tried[name] = outcome = candidate.run(job, settings)
        outcome.chosen = asdict(settings) | outcome.chosen
        if outcome.check.met and all(outcome.check.score > each.outcome.check.score for each in met):
            met[:] = [_Result(name, outcome, job.model.snapshot())]
    job.reset()
    search = [{"method": name, "goal_met": each.check.met, **each.check.figures} for name, each in tried.items()]
    if not met:
        reason = "No method gave a clear gain at a bearable cost, so nothing changed."
        closest = sorted(tried, key=lambda name: -tried[name].check.score)[:1]
        causes = [f"The closest was {name}. {' '.join(tried[name].check.missed)}" for name in closest]
        causes = causes or [f"Method {name} {why}." for name, why in skipped.items()][:1]
        check = replace(job.goal.check(job.original.predict), missed=[" ".join([reason, *causes])])
        return Outcome(check, {}, search, {"chosen_method": None, "reason": reason, "skipped": skipped})
    name, outcome, weights = met[0]
    job.model.restore(weights)
    reason = f"{name} met the goal{f', and did best of the {len(tried)} methods tried' if len(tried) > 1 else ''}."
    choice = {"chosen_method": name, "chosen_options": outcome.chosen, "reason": reason, "skipped": skipped}
    return replace(outcome, chosen={}, search=search, details=choice | outcome.details)
