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

# Guessed groups and swapped surroundings miss much of what fine-tuned features owe to a shortcut. Where only those can
# judge, a candidate on the base's features wins unless another leads by this much.
_REWOUND_EDGE = 5.0


@dataclass(frozen=True)
class AutoOptions:
    # Cheapest first, since a tie goes to the earlier one.
    candidates: str = "dfr,afr,leace,fmd,rebalance,reweight,transplant,gradient-ascent,scrub"


@method("auto", "debias")
def auto(job: Job, options: AutoOptions) -> Outcome:
    """The default: try the methods that the data allows, and keep the best on validation data."""
    candidates = [find_method(name.strip(), "debias") for name in options.candidates.split(",")]
    if any(candidate.function is auto for candidate in candidates):
        raise InputError("The method auto cannot be its own candidate.")
    offered, tried, skipped = offered_by(job), [], {}
    best: tuple[str, Outcome, dict[str, Any]] | None = None
    closest: list[str] = []
    top_score = best_score = -math.inf
    is_guesswork = isinstance(job.goal, GroupGoal) and len(job.goal.parts) > 1 and not job.cues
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
        score = outcome.check.score + _REWOUND_EDGE * (is_guesswork and outcome.details.get("rewound", False))
        if outcome.check.met and score > best_score:
            best, best_score = (candidate.name, outcome, job.model.snapshot()), score
    job.reset()
    if best is None:
        reason = "No method gave a clear gain on validation images at a bearable cost, so nothing changed."
        check = replace(job.goal.check(job.original.predict), missed=[reason, *closest])
        return Outcome(check, {}, tried, {"chosen_method": None, "reason": reason, "skipped": skipped})
    name, outcome, weights = best
    job.model.restore(weights)
    figures = outcome.check.figures
    reason = (
        f"Of the {len(tried)} methods tried, {name} did best by its weakest and mean validation groups: the worst went "
        f"from {figures['original_worst_group_accuracy']:.1f}% to {figures['worst_group_accuracy']:.1f}%, and "
        f"accuracy from {figures['original_accuracy']:.1f}% to {figures['accuracy']:.1f}%."
    )
    choice = {"chosen_method": name, "chosen_options": outcome.chosen, "reason": reason, "skipped": skipped}
    return replace(outcome, chosen={}, search=tried, details=choice | outcome.details)
