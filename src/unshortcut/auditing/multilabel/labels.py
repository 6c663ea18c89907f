"""The audit of a multi-label model: figures for each label, and as much of a verdict as needs no attack."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

from unshortcut.auditing.classes.verdict import DAMAGE_ALLOWANCE, REMEMBERED_ABOVE, SAME, Verdict, worst
from unshortcut.datasets.groups import attribute_values
from unshortcut.datasets.images import Images
from unshortcut.metrics.estimates import percentage, with_intervals
from unshortcut.models.classifier import Outputs

Figures = dict[str, Any]


@dataclass(frozen=True)
class LabelOutputs:
    """One model's outputs on the scored images, with its own indices of the labels to forget and of those gone."""

    images: Images
    outputs: Outputs
    name_of: Callable[[int], str]
    targets: list[int]
    gone: list[int]


def label_figures(tagged: LabelOutputs, columns: Sequence[str]) -> Figures:
    images, logits = tagged.images, tagged.outputs.logits
    fires, truth = images.task.predicts(logits), images.truth
    rows = [
        {"label": tagged.name_of(label)}
        | _rates(fires[:, label], truth[:, label])
        | _ranking(logits[:, label], truth[:, label])
        for label in range(truth.shape[1])
    ]
    figures = with_intervals(accuracy=percentage(images.task.correct(logits, truth)))
    figures |= {"count": len(images), "balanced_accuracy": _balanced(rows), "per_label": rows}
    if tagged.targets:
        figures["forget_accuracy"] = max(rows[label]["recall"] for label in tagged.targets)
        figures["retain_accuracy"] = _balanced([row for label, row in enumerate(rows) if label not in tagged.gone])
    if columns:
        values = attribute_values(images, columns)
        members = {value: torch.tensor(values == value) for value in np.unique(values)}
        figures["groups"] = [
            {"label": tagged.name_of(label), "attribute": value} | _rates(fires[each, label], truth[each, label])
            for label in images.present
            for value, each in members.items()
        ]
    return figures


def label_verdict(models: Mapping[str, LabelOutputs], figures: Mapping[str, Figures], access: str) -> Verdict:
    """Never `forgotten`: the attacks that could earn it assume one class per image."""
    found = [_judge(models, figures, turn, access) for turn in range(len(models["model"].targets))]
    return worst(found)


def _judge(models: Mapping[str, LabelOutputs], figures: Mapping[str, Figures], turn: int, access: str) -> Verdict:
    audited, original = models["model"], models.get("original")
    row = figures["model"]["per_label"][audited.targets[turn]]
    if max(row["recall"], row["false_alarms"] or 0) > REMEMBERED_ABOVE:
        others = "" if row["false_alarms"] is None else f" and on {row['false_alarms']:.1f}% of the others"
        return Verdict("remembered", f"{row['label']} still fires, on {row['recall']:.1f}% of its images{others}.")
    silent = f"{row['label']} no longer fires, but"
    if original:
        ours, theirs = (each.outputs.logits[:, each.targets[turn]] for each in (audited, original))
        if _agree(ours - ours.mean(), theirs - theirs.mean()):
            return Verdict("hidden", f"{silent} its output is the original's, and was only lowered.")
        # A backbone that was frozen is the reference's too, and learned nothing of the label.
        inherited = [
            _agree(each.outputs.features, original.outputs.features)
            for each in (audited, models.get("retrained"))
            if each
        ]
        if access == "weights" and inherited[0] and not any(inherited[1:]):
            return Verdict("hidden", f"{silent} all the layers below the head still compute what the original's do.")
    role = next((role for role in ("retrained", "original") if role in figures), "model")
    after, before = (figures[each]["retain_accuracy"] for each in ("model", role))
    if after is not None and before is not None and before - after > DAMAGE_ALLOWANCE:
        return Verdict(
            "damaged", f"{silent} the other labels are at {after:.1f}%, against {before:.1f}% for the {role} model."
        )
    return Verdict("inconclusive", f"{silent} the attacks that tell forgotten from hidden need one class per image.")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() < SAME * theirs.norm())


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
