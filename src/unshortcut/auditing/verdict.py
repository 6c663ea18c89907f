"""The verdict on `--class`, with its reason. docs/audit.md explains the thresholds."""

import math
from typing import Any

from unshortcut.auditing.recovery import ATTACKS

Figures = dict[str, Any]

REMEMBERED_ABOVE = 10.0
# Points that two retrained models may differ by, on top of sampling error.
ATTACK_ALLOWANCES = {"rebias": 5.0, "prototype": 10.0, "probe": 10.0, "relearn": 10.0}
DAMAGE_ALLOWANCE = 5.0
AUC_ALLOWANCE = 0.1
# How close to the control's mean an attack mean must come to count as hidden.
CONTROL_ALLOWANCE = 10.0


def verdict(
    model: Figures, original: Figures | None, retrained: Figures | None, control: Figures | None
) -> tuple[str, str]:
    """Return the verdict and one sentence on why."""
    if model["forget_accuracy"] > REMEMBERED_ABOVE:
        return "remembered", f"The model still recognises {model['forget_accuracy']:.1f}% of the class."
    if reason := _beats_retrained(model, retrained) if retrained else _matches_control(model, control):
        return "hidden", reason
    if control and retrained and _is_control(model, control) and not _is_control(retrained, control):
        return "hidden", (
            "The class is no longer predicted, but the attacks give exactly the figures that they give after "
            "merely lowering the original's logit."
        )
    reference, name = (retrained, "retrained") if retrained else (original, "original")
    if reference and _excess(reference, model, "retain_accuracy", DAMAGE_ALLOWANCE) > 0:
        return "damaged", (
            f"The class is no longer predicted, but the others are at {model['retain_accuracy']:.1f}%, "
            f"against {reference['retain_accuracy']:.1f}% for the {name} model."
        )
    if model["recovery"]["rebias"] is None:
        return "no-reference", (
            "The class is no longer predicted, but the attacks could not run: they need several images "
            "of it, and test images of other classes."
        )
    if not retrained:
        return (
            "no-reference",
            "The class is no longer predicted. Only a retrained model can show whether it is gone.",
        )
    return "forgotten", (
        "The class is no longer predicted, no attack recovers clearly more of it than from the retrained "
        "model, and the other classes held up."
    )


def _beats_retrained(model: Figures, retrained: Figures) -> str | None:
    ours, theirs = model["recovery"], retrained["recovery"]
    excess, attack = max((_excess(ours, theirs, attack, ATTACK_ALLOWANCES[attack]), attack) for attack in ATTACKS)
    if excess <= 0:
        if _excess(ours, theirs, "rebias_auc", AUC_ALLOWANCE) <= 0:
            return None
        return (
            f"The class is no longer predicted, but its logit still ranks its images first: the AUC is "
            f"{ours['rebias_auc']:.2f}, against {theirs['rebias_auc']:.2f} for the retrained model."
        )
    return (
        f"The class is no longer predicted, but the {attack} attack recovers {ours[attack]:.1f}% of it, "
        f"against {theirs[attack]:.1f}% from the retrained model."
    )


def _matches_control(model: Figures, control: Figures | None) -> str | None:
    if control is None:
        return None
    attacks = [a for a in ATTACKS if None not in (model["recovery"][a], control["recovery"][a])]
    if not attacks:
        return None
    ours, theirs = (sum(figures["recovery"][a] for a in attacks) / len(attacks) for figures in (model, control))
    if ours < theirs - CONTROL_ALLOWANCE:
        return None
    return (
        f"The class is no longer predicted, but the attacks recover {ours:.1f}% of it on average, about as "
        f"much as after merely lowering its logit ({theirs:.1f}%)."
    )


def _is_control(model: Figures, control: Figures) -> bool:
    """Catches a lowered logit even where the attacks are too weak to tell the original from a retraining."""
    ours, theirs = model["recovery"], control["recovery"]
    # Relearning trains, so it does not repeat exactly.
    keys = ("rebias", "rebias_auc", "prototype", "probe")
    return ours["rebias_auc"] is not None and all(ours[key] == theirs[key] for key in keys)


def _excess(higher: Figures, lower: Figures, key: str, allowance: float) -> float:
    """How far the difference passes the allowance, after taking off its one-sided 95% sampling error."""
    if higher[key] is None or lower[key] is None:
        return -math.inf
    error = math.hypot(higher[key] - higher["intervals"][key][0], lower["intervals"][key][1] - lower[key])
    return higher[key] - lower[key] - error * 1.645 / 1.96 - allowance
