"""The audit's result: every model's figures, and what follows from comparing them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unshortcut.auditing.attacks.registry import Access, described_attacks
from unshortcut.auditing.classes.evidence import Panel
from unshortcut.auditing.classes.recovery import Recovery, recover
from unshortcut.auditing.classes.verdict import verdicts
from unshortcut.auditing.figures import Figures, model_figures
from unshortcut.auditing.subject import Subject
from unshortcut.auditing.verdict import Verdict
from unshortcut.catalogue import value_at
from unshortcut.metrics.co_bum import co_bum, undefined
from unshortcut.metrics.fairness import drop
from unshortcut.progress import track
from unshortcut.records import Record

GAPS = ("demographic_parity", "equalized_odds")
# By the key of its drop.
_OTHER_GAPS = {"accuracy_gap": "accuracy_gap"} | {f"biased_class_{gap}": f"biased_class.{gap}" for gap in GAPS}


class Seconds(NamedTuple):
    """The times that the user gave for Co-BUM. They count before those in the records."""

    training: float | None = None
    unlearning: float | None = None


def compare(subjects: dict[str, Subject], forget_filter: dict[str, str] | None, given: Seconds) -> dict[str, Figures]:
    """`subjects` has "model", and may have "original" and "retrained"."""
    models = {role: model_figures(subjects[role], forget_filter) for role in track(subjects, "Measuring models")}
    audited = subjects["model"]
    if audited.attributes and "original" in models:
        for figures in models.values():
            figures |= drops_of(figures, models["original"])
    if not (forget_filter and audited.attributes):
        return models
    if not {"original", "retrained"} <= models.keys():
        lacking = "it compares the model with the original and a retraining. Pass --original and --retrain 1"
        models["model"]["co_bum"] = undefined(lacking)
        return models
    seconds = {
        role: (given.unlearning if role == "model" else given.training) or each.record.seconds
        for role, each in subjects.items()
    }
    for role, figures in models.items():
        class_count = len(audited.test.labels.unique())
        figures["co_bum"] = co_bum_of(figures, models, class_count, seconds[role], seconds["retrained"])
    return models


def attack_all(
    subjects: dict[str, Subject],
    references: Sequence[Subject],
    base: Subject | None,
    models: dict[str, Figures],
    access: Access,
    proof: Verdict | None,
    obstacle: str | None,
) -> dict[str, Any]:
    """Add `recovery` to each of `models`, and return the verdicts with the figures of the other models."""
    attacked = {role: recover(subject, access) for role, subject in track(subjects.items(), "Attacking models")}
    for role, recovery in attacked.items():
        models[role]["recovery"] = recovery.figures
    # The first reference is the subject "retrained".
    of_references = [attacked["retrained"], *(recover(each, access) for each in references[1:])] if references else []
    of_base = recover(base, access) if base and access == "weights" else None
    of_original: Recovery | None = attacked.get("original")
    panel = Panel(
        attacked["model"].evidence,
        of_original.evidence if of_original else None,
        [each.evidence for each in of_references],
        of_base.evidence if of_base else None,
        shares_base=base is not None,
        kept_layers=_kept_layers(subjects["model"].record),
    )
    control = subjects["original"].control() if of_original else None
    return verdicts(panel, access, proof, obstacle) | {
        "attacks": described_attacks(access),
        "control": control
        and model_figures(control, None) | {"recovery": recover(control, access, of_original).figures},
        "references": [{"recovery": each.figures} for each in of_references],
        "base": of_base and {"recovery": of_base.figures},
    }


def _kept_layers(record: Record) -> bool:
    """The record can only worsen a verdict, since it is the model owner's own claim."""
    is_edit = record.job == "forget" and bool(record.classes) and not record.exact
    return is_edit and record.layers <= 0.5


def drops_of(figures: Figures, original: Figures) -> dict[str, dict[str, float | None]]:
    """A constant classifier has no fairness gap, which must not count as a drop."""

    def dropped(key: str) -> float | None:
        return None if figures.get("only_answer") else drop(value_at(original, key), value_at(figures, key))

    others = {name: dropped(key) for name, key in _OTHER_GAPS.items() if value_at(original, key) is not None}
    return {"drops": {gap: dropped(gap) for gap in GAPS} | others}


def co_bum_of(
    figures: Figures,
    models: dict[str, Figures],
    class_count: int,
    seconds: float | None,
    retrained_seconds: float | None,
) -> dict[str, Any]:
    return co_bum(
        balanced_accuracy=figures["balanced_accuracy"],
        original_balanced_accuracy=models["original"]["balanced_accuracy"],
        class_count=class_count,
        drops=[figures["drops"][gap] for gap in GAPS],
        mia_auc=figures["train"]["mia_auc"],
        forget_accuracy=figures["train"]["forget_accuracy"],
        retrained_forget_accuracy=models["retrained"]["train"]["forget_accuracy"],
        seconds=seconds,
        retrained_seconds=retrained_seconds,
    )
