"""The verdict on a forgotten class, from the attacks' results."""

from typing import Any

import numpy as np

from unshortcut.auditing.attacks.registry import Access, attacks_with
from unshortcut.auditing.classes.evidence import TOGETHER, Evidence, Panel, lead, weigh
from unshortcut.auditing.unchanged import SAME, distance, unchanged
from unshortcut.auditing.verdict import (
    REMEMBERED_ABOVE,
    Findings,
    Lead,
    Verdict,
    accesses_within,
    damage,
    judge,
    overall,
    summary,
)

# The standard deviation of accuracy between retrainings, in points.
ACCURACY_SPREAD = 1.5
# A reference this far below the original on the other classes was trained too poorly to stand for retraining.
POOR_REFERENCE = 10.0
MIN_CLASS_IMAGES, MIN_OTHER_IMAGES = 20, 50


def verdicts(
    panel: Panel, audited: Access, proof: Verdict | None = None, obstacle: str | None = None
) -> dict[str, Any]:
    """audit.json's `verdict`, `reason`, `access`, `reasons`, `traces` and `by_class`."""
    by_class = {}
    for name, of_class in panel.model.classes.items():
        leads = {access: weigh(panel, name, access, audited) for access in accesses_within(audited)}
        too_few, is_predicted = _too_few(panel.model, name), of_class.accuracy > REMEMBERED_ABOVE
        found = {
            access: Findings(
                f"The model still recognises {of_class.accuracy:.1f}% of the class." if is_predicted else None,
                proof,
                _unchanged(panel, access),
                () if too_few else each,
                _damage(panel),
                (obstacle or too_few or _obstacle(panel, access, each)) if panel.references else None,
            )
            for access, each in leads.items()
        }
        single = [each for of in leads.values() for each in of if each.attack != TOGETHER]
        by_class[name] = summary({access: judge(each) for access, each in found.items()}) | {
            "traces": [each.attack for each in single if each.points < -each.margin],
            "leads": {access: list(map(_described, of)) for access, of in leads.items()},
        }
    traces = list(dict.fromkeys(attack for each in by_class.values() for attack in each["traces"]))
    return overall(by_class) | {"traces": traces, "by_class": by_class}


def _described(lead: Lead) -> dict[str, Any]:
    figures = {"over_references": lead.points, "original_over_references": lead.original}
    figures |= {"error": lead.error, "margin": lead.margin}
    return {"attack": lead.attack} | {key: value and round(value, 2) for key, value in figures.items()}


def _too_few(model: Evidence, name: str) -> str | None:
    count = model.classes[name].count
    if count >= MIN_CLASS_IMAGES and model.other_count >= MIN_OTHER_IMAGES:
        return None
    return (
        f"The attacks need {MIN_CLASS_IMAGES} unseen images of the class and {MIN_OTHER_IMAGES} of others, "
        f"and have {count} and {model.other_count}."
    )


def _unchanged(panel: Panel, access: Access) -> str | None:
    ours, base = panel.model.fingerprints, panel.base if access == "weights" else None
    if panel.original:
        strangers = [each.fingerprints for each in (*panel.references, base) if each]
        return unchanged(ours, panel.original.fingerprints, strangers, access)
    is_learned = not base or distance(ours, base.fingerprints, "middle") > SAME
    is_own = access == "weights" and panel.kept_layers and is_learned and bool(panel.references)
    return "Its record says that half of its layers or more are still the original's." if is_own else None


def _damage(panel: Panel) -> str | None:
    others, role = (panel.references, "retrained") if panel.references else ([panel.original], "original")
    theirs = [np.array(each.retain_accuracy) for each in others if each and each.retain_accuracy]
    if not theirs:
        return None
    points, error = lead(np.array(panel.model.retain_accuracy), theirs, ACCURACY_SPREAD)
    ours = panel.model.retain_accuracy[0]
    return damage("the other classes", ours, ours - points, error, role)


def _obstacle(panel: Panel, access: Access, leads: list[Lead]) -> str | None:
    ran = {each.attack for each in leads}
    if failed := [each.name for each in attacks_with(access) if each.access == access and each.name not in ran]:
        return f"These attacks could not run on every model: {', '.join(failed)}."
    poorest = min(each.retain_accuracy[0] for each in panel.references)
    if panel.original and poorest < (before := panel.original.retain_accuracy[0]) - POOR_REFERENCE:
        return f"A reference gets only {poorest:.1f}% of the other classes right, and the original {before:.1f}%."
    return None
