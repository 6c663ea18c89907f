"""The audit's result: every model's figures, and what follows from comparing them."""

from typing import Any

from unshortcut.auditing.figures import model_figures
from unshortcut.auditing.subject import Subject
from unshortcut.auditing.verdict import Figures, verdict
from unshortcut.metrics.co_bum import co_bum
from unshortcut.metrics.fairness import drop
from unshortcut.progress import track

GAPS = ("demographic_parity", "equalized_odds")


def compare(subjects: dict[str, Subject], forget_filter: dict[str, str] | None) -> dict[str, Any]:
    """`subjects` has "model", and may have "original" and "retrained"."""
    models = {role: model_figures(subjects[role], forget_filter) for role in track(subjects, "Auditing models")}
    audited = subjects["model"]
    if audited.attributes and "original" in models:
        for figures in models.values():
            figures["drops"] = drops_of(figures, models["original"])
    result: dict[str, Any] = {"verdict": None, "reason": None, "models": models, "control": None}
    if audited.classes:
        control = subjects["original"].control() if "original" in subjects else None
        result["control"] = control and model_figures(control, None)
        result["verdict"], result["reason"] = verdict(
            models["model"], models.get("original"), models.get("retrained"), result["control"]
        )
    if forget_filter and "drops" in models["model"] and "retrained" in models:
        for role, figures in models.items():
            seconds = [subjects[each].record.get("seconds") for each in (role, "retrained")]
            figures["co_bum"] = co_bum_of(figures, models, len(audited.test.labels.unique()), *seconds)
    return result


def drops_of(figures: Figures, original: Figures) -> dict[str, float | None]:
    return {gap: drop(original[gap], figures[gap]) for gap in GAPS}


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
        drops=figures["drops"].values(),
        mia_auc=figures["train"]["mia_auc"],
        forget_accuracy=figures["train"]["forget_accuracy"],
        retrained_forget_accuracy=models["retrained"]["train"]["forget_accuracy"],
        seconds=seconds,
        retrained_seconds=retrained_seconds,
    )
