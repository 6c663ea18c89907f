"""Co-BUM: one score for debiasing by unlearning. The components are ours, so it is not the paper's number."""

from collections.abc import Iterable
from statistics import harmonic_mean
from typing import Any

from unshortcut.catalogue import CO_BUM_PARTS

UTILITY_FLOOR = 0.8


def co_bum(
    *,
    balanced_accuracy: float,
    original_balanced_accuracy: float,
    class_count: int,
    drops: Iterable[float | None],
    mia_auc: float | None,
    forget_accuracy: float,
    retrained_forget_accuracy: float,
    seconds: float | None,
    retrained_seconds: float | None,
) -> dict[str, Any]:
    """The harmonic mean of the defined components. `reason` says why a score is undefined or 0."""
    chance, defined = 100 / class_count, [each for each in drops if each is not None]
    headroom = original_balanced_accuracy - chance
    raw = {
        "utility": (balanced_accuracy - chance) / headroom if headroom > 0 else None,
        "fairness": sum(defined) / len(defined) / 100 if defined else None,
        "privacy": None if mia_auc is None else 1 - 2 * abs(mia_auc - 0.5),
        "quality": 1 - abs(forget_accuracy - retrained_forget_accuracy) / 100,
        "efficiency": 1 / (1 + seconds / retrained_seconds) if seconds is not None and retrained_seconds else None,
    }
    components = {name: None if value is None else min(max(value, 0.0), 1.0) for name, value in raw.items()}
    if components["utility"] is None:
        return undefined("the original is no better than chance, so there is no utility to keep", components)
    untimed = {"unlearning": "--unlearning-seconds"} if seconds is None else {}
    untimed |= {} if retrained_seconds else {"retraining": "--training-seconds"}
    if untimed:
        steps, flags = " and ".join(untimed), " and ".join(untimed.values())
        return undefined(f"no record says how long {steps} took. Pass {flags}", components)
    measured = {name: value for name, value in components.items() if value is not None}
    score, reason = 0.0, None
    if measured["utility"] < UTILITY_FLOOR:
        reason = f"Co-BUM is 0: the model keeps under {UTILITY_FLOOR:.0%} of the original's accuracy above chance."
    elif zeros := [name for name, value in measured.items() if value == 0]:
        reason = f"Co-BUM is 0: the model scores 0 for {' and '.join(zeros)}."
    else:
        score = harmonic_mean(measured.values())
    return {"score": score, "components": components, "reason": reason}


def undefined(why: str, components: dict[str, float | None] | None = None) -> dict[str, Any]:
    return {
        "score": None,
        "components": components or dict.fromkeys(CO_BUM_PARTS),
        "reason": f"Co-BUM is undefined: {why}.",
    }
