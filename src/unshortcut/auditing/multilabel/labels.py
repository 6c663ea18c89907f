"""The audit of a multi-label model: figures for each label, and as much of a verdict as needs no attack."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

from unshortcut.auditing.attacks.registry import Access
from unshortcut.auditing.subject import Subject
from unshortcut.auditing.unchanged import likeness, unchanged
from unshortcut.auditing.verdict import REMEMBERED_ABOVE, Findings, Verdict, accesses_within, damage, judge, summary
from unshortcut.datasets.groups import attribute_values
from unshortcut.metrics.estimates import percentage, with_intervals

Figures = dict[str, Any]

NO_ATTACKS = "The attacks that tell forgotten from hidden need one class per image, so only a replay can pass it."


def label_figures(subject: Subject) -> Figures:
    images, logits = subject.test, subject.test_outputs.logits
    fires, truth = images.task.predicts(logits), images.truth
    rows = [
        {"label": subject.name_of(label)}
        | _rates(fires[:, label], truth[:, label])
        | _ranking(logits[:, label], truth[:, label])
        for label in range(truth.shape[1])
    ]
    figures = with_intervals(accuracy=percentage(images.task.correct(logits, truth)))
    figures |= {"count": len(images), "balanced_accuracy": _balanced(rows), "per_label": rows}
    if subject.classes:
        forgotten = subject.classes + subject.earlier
        figures["forget_accuracy"] = max(rows[label]["recall"] or 0 for label in subject.classes)
        figures["retain_accuracy"] = _balanced([row for label, row in enumerate(rows) if label not in forgotten])
    if subject.attributes:
        values = attribute_values(images, subject.attributes)
        members = {value: torch.tensor(values == value) for value in np.unique(values)}
        figures["groups"] = [
            {"label": subject.name_of(label), "attribute": value} | _rates(fires[each, label], truth[each, label])
            for label in images.present
            for value, each in members.items()
        ]
    return figures


def label_verdicts(
    subjects: Mapping[str, Subject], figures: Mapping[str, Figures], audited: Access, proof: Verdict | None
) -> dict[str, Any]:
    """audit.json's `by_class`."""
    role = next((role for role in ("retrained", "original") if role in figures), "model")
    after, before = (figures[each]["retain_accuracy"] for each in ("model", role))
    lost = None if after is None or before is None else damage("the other labels", after, before, 0, role)
    by_class = {}
    for turn, label in enumerate(subjects["model"].classes):
        row, fires = figures["model"]["per_label"][label], None
        if max(row["recall"], row["false_alarms"] or 0) > REMEMBERED_ABOVE:
            others = "" if row["false_alarms"] is None else f" and on {row['false_alarms']:.1f}% of the others"
            fires = f"The label still fires, on {row['recall']:.1f}% of its images{others}."
        views = {
            role: likeness(each, each.test, audited, each.test_outputs.logits[:, [each.classes[turn]]])
            for role, each in subjects.items()
        }
        strangers, found = [views["retrained"]] if "retrained" in views else [], {}
        for access in accesses_within(audited):
            same = unchanged(views["model"], views["original"], strangers, access) if "original" in views else None
            found[access] = judge(Findings(fires, proof, same, (), lost, NO_ATTACKS))
        by_class[row["label"]] = summary(found)
    return by_class


def _rates(fires: Tensor, truth: Tensor) -> Figures:
    rates = {"recall": fires[truth], "false_alarms": fires[~truth], "precision": truth[fires]}
    return {"count": int(truth.sum())} | with_intervals(**{name: percentage(hits) for name, hits in rates.items()})


def _ranking(scores: Tensor, truth: Tensor) -> Figures:
    measures = {"auc": roc_auc_score, "average_precision": average_precision_score}
    is_defined = truth.any() and not truth.all()
    return {name: round(float(measure(truth, scores)), 3) if is_defined else None for name, measure in measures.items()}


def _balanced(rows: Sequence[Figures]) -> float | None:
    """The mean over the labels of the accuracies on a label's own images and on the others."""
    both = [(row["recall"], row["false_alarms"]) for row in rows]
    means = [(recall + 100 - alarms) / 2 for recall, alarms in both if recall is not None and alarms is not None]
    return round(sum(means) / len(means), 3) if means else None
