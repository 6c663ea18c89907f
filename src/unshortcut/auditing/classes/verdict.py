"""The verdict on each class under each access, with its reason. docs/audit.md explains the rules."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from unshortcut.auditing.attacks.registry import ACCESSES, ATTACKS, Access, attacks_with
from unshortcut.auditing.classes.evidence import Evidence, lead
from unshortcut.auditing.classes.weighing import TOGETHER, Panel, Weighing, weigh

# From the worst to the best.
VERDICTS = ("remembered", "hidden", "damaged", "inconclusive", "no-reference", "forgotten")

REMEMBERED_ABOVE = 10.0
DAMAGE_ALLOWANCE, ACCURACY_SPREAD = 5.0, 1.5
# A reference this far below the original on the other classes was trained too poorly to stand for retraining.
POOR_REFERENCE = 10.0
MIN_CLASS_IMAGES, MIN_OTHER_IMAGES = 20, 50
# Layers are the original's own when they lie this much nearer to it than those of any model that never saw the class.
OWN_SHARE = 0.15
# Stands in for that distance when there is no such model. Below SAME, a distance is rounding.
NO_YARDSTICK, SAME = 0.05, 1e-3
# Without the original: the share of the margin that it is taken to lead by, and how much nearer to the base than the
# references a model must lie to be like it.
ASSUMED_LEAD, NEARER_TO_BASE = 0.8, 0.8
# A mean lead of half the original's is doubtful. In margins: less than the first never is, and the second always is.
DOUBTFUL_LEADS = (1 / 3, 0.6)
# Without the original or a base, some attack must expose this much of the class in a reference for a pass to count.
EASY_CLASS = 50.0
_PARTS = {"features": "All of its layers", "late": "Three quarters of its layers", "middle": "Half of its layers"}


class Verdict(NamedTuple):
    verdict: str
    reason: str
    # The attacks together find more than they should, though not clearly.
    leans: bool = False


def worst(findings: Iterable[Verdict]) -> Verdict:
    return min(findings, key=lambda finding: VERDICTS.index(finding.verdict))


def verdicts(panel: Panel, audited: Access) -> dict[str, Any]:
    """audit.json's `verdict`, `reason`, `access`, `traces` and `by_class`."""
    accesses, by_class = ACCESSES[: ACCESSES.index(audited) + 1], {}
    overall: dict[str, list[Verdict]] = {access: [] for access in accesses}
    for name in panel.model.classes:
        weighings = {access: weigh(panel, name, access, audited) for access in accesses}
        found = {access: _judge(panel, name, access, weighings[access]) for access in accesses}
        # Whoever holds the weights can query the model too. Weak attacks on outputs take nothing from theirs.
        if "weights" in found and (found["outputs"].verdict == "hidden" or found["outputs"].leans):
            found["weights"] = worst([found["weights"], found["outputs"]])
        for access, finding in found.items():
            named = f"{name}: " if len(panel.model.classes) > 1 else ""
            overall[access].append(finding._replace(reason=named + finding.reason))
        by_class[name] = _summary(found) | {
            "traces": [each.attack for of in weighings.values() for each in of[:-1] if each.is_trace],
            "leads": {access: [_rounded(each) for each in of] for access, of in weighings.items()},
        }
    traces = list(dict.fromkeys(attack for each in by_class.values() for attack in each["traces"]))
    return _summary({access: worst(of) for access, of in overall.items()}) | {"traces": traces, "by_class": by_class}


def _summary(found: dict[Any, Verdict]) -> dict[str, Any]:
    # On a tie, the reason for the stronger access says more.
    verdict, reason, _ = worst(reversed(found.values()))
    by_access = {access: found[access].verdict if access in found else None for access in ACCESSES}
    reasons = {access: finding.reason for access, finding in found.items()}
    return {"verdict": verdict, "reason": reason, "access": by_access, "reasons": reasons}


def _rounded(weighing: Weighing) -> dict[str, Any]:
    return {key: round(value, 2) if isinstance(value, float) else value for key, value in asdict(weighing).items()}


def _judge(panel: Panel, name: str, access: Access, weighings: list[Weighing]) -> Verdict:
    accuracy = panel.model.classes[name].accuracy
    if accuracy > REMEMBERED_ABOVE:
        return Verdict("remembered", f"The model still recognises {accuracy:.1f}% of the class.")
    too_few = _too_few(panel.model, name)
    rules = {
        "hidden": (None if too_few else _recovered(panel, name, weighings)) or _inherited(panel, access),
        "damaged": _damage(panel),
        "no-reference": None if panel.references else "only a retrained model can show whether it is gone",
        "inconclusive": too_few or (_doubt(panel, access, weighings) if panel.references else None),
    }
    for verdict, reason in rules.items():
        if reason:
            return Verdict(verdict, f"The class is no longer predicted, but {reason}.")
    if _leans(panel, weighings):
        return Verdict(
            "inconclusive",
            f"The class is no longer predicted, but under attacks on the {access} it lies too far from the references, "
            "towards a model that has the class.",
            leans=True,
        )
    if _is_too_hard(panel, name):
        return Verdict(
            "inconclusive",
            "The class is no longer predicted, but it is so hard to find that a model which kept it might not stand "
            "out either. Pass --original.",
        )
    return Verdict(
        "forgotten",
        f"The class is no longer predicted, no attack on the {access} recovers clearly more of it than from a model "
        "that never saw it, and the other classes held up.",
    )


def _too_few(model: Evidence, name: str) -> str | None:
    count = model.classes[name].count
    if count >= MIN_CLASS_IMAGES and model.other_count >= MIN_OTHER_IMAGES:
        return None
    return (
        f"the attacks need {MIN_CLASS_IMAGES} unseen images of it and {MIN_OTHER_IMAGES} of other classes, "
        f"and have {count} and {model.other_count}"
    )


def _recovered(panel: Panel, name: str, weighings: list[Weighing]) -> str | None:
    recovering = [each for each in weighings if each.recovers]
    if not recovering:
        return None
    attack = max(recovering, key=lambda each: (each.attack != TOGETHER, each.over_allowance / each.margin)).attack
    if attack == TOGETHER:
        return "the attacks together expose clearly more of it than in a model that never saw it"
    ours, *theirs = (each.classes[name].partial_aucs[attack][0] for each in (panel.model, *panel.references))
    return f"the {attack} attack exposes {ours:.0f}% of it, against {np.mean(theirs):.0f}% after retraining"


def _inherited(panel: Panel, access: Access) -> str | None:
    """Positive evidence, which needs no attack: a part of the model still computes what the original's did."""
    if not (original := panel.original):
        is_learned = not panel.base or panel.model.distance(panel.base, "middle") > SAME
        is_own = access == "weights" and panel.kept_layers and is_learned and bool(panel.references)
        return "its record says that half of its layers or more are still the original's" if is_own else None
    for tap in _PARTS if access == "weights" else ["outputs"]:
        # A backbone that was frozen is the base's too, and learned nothing of the class.
        strangers = [*panel.references, *filter(None, [panel.base if access == "weights" else None])]
        yardstick = min((each.distance(original, tap) for each in strangers), default=NO_YARDSTICK)
        # One output ranks images alike in many honest models, so only an exact match counts there.
        limit = SAME if tap == "outputs" else OWN_SHARE * min(yardstick, 2)
        if yardstick > SAME and panel.model.distance(original, tap) < limit:
            if tap == "outputs":
                return "its output ranks images exactly as the original's does, so it was only lowered"
            return f"{_PARTS[tap].lower()} still compute what the original's do"
    return None


def _damage(panel: Panel) -> str | None:
    others, name = (panel.references, "retrained") if panel.references else ([panel.original], "original")
    theirs = [np.array(each.retain_accuracy) for each in others if each and each.retain_accuracy]
    if not theirs:
        return None
    found = lead(np.array(panel.model.retain_accuracy), theirs, ACCURACY_SPREAD)
    if -found.points <= DAMAGE_ALLOWANCE + 1.645 * found.error:
        return None
    ours = panel.model.retain_accuracy[0]
    return f"the others are at {ours:.1f}%, against {ours - found.points:.1f}% for the {name} model"


def _doubt(panel: Panel, access: Access, weighings: list[Weighing]) -> str | None:
    ran = {each.attack for each in weighings}
    if failed := [each.name for each in attacks_with(access) if each.access == access and each.name not in ran]:
        return f"these attacks could not run on every model: {', '.join(failed)}"
    if panel.original:
        poorest = min(each.retain_accuracy[0] for each in panel.references)
        if poorest < (before := panel.original.retain_accuracy[0]) - POOR_REFERENCE:
            return f"a reference gets only {poorest:.1f}% of the other classes right, and the original {before:.1f}%"
    if any(each.can_tell for each in weighings):
        return None
    if panel.original:
        return f"the attacks on the {access} cannot tell even the original from a model that never saw the class"
    return f"the attacks on the {access} find so much of it in the reference that no model could stand out"


def _is_too_hard(panel: Panel, name: str) -> bool:
    """Models trained from scratch need wide margins, and an original that learned a class poorly lies within them."""
    if panel.original or panel.shares_base:
        return False
    found = [
        (attack, draws[0]) for each in panel.references for attack, draws in each.classes[name].partial_aucs.items()
    ]
    # Attacks on outputs find little in any reference, so alone they say nothing of the class.
    has_probes = any(ATTACKS[attack].access == "weights" for attack, _ in found)
    return has_probes and max(exposure for _, exposure in found) < EASY_CLASS


def _leans(panel: Panel, weighings: list[Weighing]) -> bool:
    telling = [each for each in weighings if each.can_tell]
    leads = [(each.over_references, each.original_over_references) for each in telling]
    if _resembles_base(panel):
        leads = [(each.over_allowance, each.original_over_allowance) for each in telling]
    margins = np.array([each.margin for each in telling])
    filled = [
        (ours, ASSUMED_LEAD * margin if known is None else known)
        for (ours, known), margin in zip(leads, margins, strict=True)
    ]
    ours, known = (np.array(filled) / margins[:, None]).mean(0)
    return bool(ours > np.clip(known / 2, *DOUBTFUL_LEADS))


def _resembles_base(panel: Panel) -> bool:
    """The base excuses a high figure only in a model that is like it. Any other may have the class from training."""
    if not panel.base:
        return False
    if panel.original:
        return _remoteness(panel.model, panel.base) <= _remoteness(panel.model, panel.original)
    usual = np.mean([each.distance(panel.base, "middle") for each in panel.references])
    return panel.model.distance(panel.base, "middle") <= NEARER_TO_BASE * usual


def _remoteness(ours: Evidence, theirs: Evidence) -> float:
    return sum(ours.distance(theirs, tap) for tap in _PARTS)
