"""Co-BUM: one score for debiasing by unlearning. The components are ours, so it is not the paper's number."""

from collections.abc import Iterable
from typing import Any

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
    """The harmonic mean of the defined components. Without both times there is no score."""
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
    values = [value for value in components.values() if value is not None]
    if components["efficiency"] is None or components["utility"] is None:
        score = None
    elif 0 in values or components["utility"] < UTILITY_FLOOR:
        score = 0.0
    else:
        score = len(values) / sum(1 / value for value in values)
    return {"score": score, "components": components}
