import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from unshortcut.algorithms.registry import find_method, method, offered_by
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.groups import GroupGoal
from unshortcut.engine.job import Job
from unshortcut.errors import InputError
from unshortcut.options import build_options
from unshortcut.progress import track

# Whole-network searches would take several times as long as all the rest together.
_CANDIDATE_OPTIONS: dict[str, dict[str, Any]] = {
    name: {"layers": 0.25, "trials": 1, "max_steps": 20} for name in ("gradient-ascent", "scrub", "lora")
}

_HEAD_METHODS = ["dfr", "afr", "leace", "fmd", "rebalance"]
# They run only if nothing else met the goal.
_LAST_RESORT = ["gradient-ascent", "scrub"]


@dataclass(frozen=True)
class AutoOptions:
    # Names between commas, all of which are tried. By default the likeliest go first, until one is shown to work.
    candidates: str | None = None


def _rounds(job: Job) -> list[list[str]]:
    """The methods of one round are all tried."""
    assert isinstance(job.goal, GroupGoal)
    if not job.cues:
        return [[*_HEAD_METHODS, "reweight", "transplant"], _LAST_RESORT]
    likeliest = [["transplant"], ["reweight"]]
    # Exact copies are as good as real images, and training on them keeps what fine-tuning gained. Where copies
    # are rough and real images fail, the fine-tuned features owe too much to the shortcut.
    if not all(cue.is_exact for cue in job.cues) and job.goal.fails_on_real:
        likeliest.reverse()
    return [*likeliest, _HEAD_METHODS, _LAST_RESORT]


@method("auto", "debias")
def auto(job: Job, options: AutoOptions) -> Outcome:
    """The default: try the likeliest methods first, and stop when one is shown to work on validation data."""
    names = _rounds(job) if options.candidates is None else [options.candidates.split(",")]
    rounds = [[find_method(name.strip(), "debias") for name in each] for each in names]
    if any(candidate.function is auto for candidate in rounds[0]):
        raise InputError("The method auto cannot be its own candidate.")
    offered, tried, skipped = offered_by(job), [], {}
    best: tuple[str, Outcome, dict[str, Any]] | None = None
    closest: list[str] = []
    top_score = -math.inf
    for candidates in rounds:
        if best and (best[1].check.finished or candidates is rounds[-1]):
            break
        for candidate in track(candidates, "Trying methods"):
            if lacking := candidate.lacking(offered):
                skipped[candidate.name] = f"needs {' and '.join(lacking)}"
                continue
            job.reset()
            settings: Any = build_options(candidate.options, _CANDIDATE_OPTIONS.get(candidate.name), candidate.name)
            outcome = candidate.run(job, settings)
            outcome.chosen = asdict(settings) | outcome.chosen
            tried.append({"method": candidate.name, "goal_met": outcome.check.met, **outcome.check.figures})
            if outcome.check.score > top_score:
                top_score = outcome.check.score
                closest = [f"The closest was {candidate.name}. {' '.join(outcome.check.missed)}"]
            if outcome.check.met and (best is None or outcome.check.score > best[1].check.score):
                best = candidate.name, outcome, job.model.snapshot()
    job.reset()
    if best is None:
        reason = "No method gave a clear gain on validation images at a bearable cost, so nothing changed."
        check = replace(job.goal.check(job.original.predict), missed=[reason, *closest])
        return Outcome(check, {}, tried, {"chosen_method": None, "reason": reason, "skipped": skipped})
    name, outcome, weights = best
    job.model.restore(weights)
    figures = outcome.check.figures
    reason = (
        f"{name} met the goal{f', and did best of the {len(tried)} methods tried' if len(tried) > 1 else ''}. "
        f"Validation accuracy went from {figures['original_accuracy']:.1f}% to {figures['accuracy']:.1f}%."
    )
    choice = {"chosen_method": name, "chosen_options": outcome.chosen, "reason": reason, "skipped": skipped}
    return replace(outcome, chosen={}, search=tried, details=choice | outcome.details)
