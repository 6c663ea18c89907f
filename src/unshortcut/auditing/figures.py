"""FIGURES: what an audit reports about one model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unshortcut.auditing.diagnosis.mistakes import accuracy_by_class, mistakes
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.filters import matching
from unshortcut.datasets.groups import attribute_values, group_ids, is_aligned, usual_values
from unshortcut.datasets.images import Images
from unshortcut.metrics import detection
from unshortcut.metrics.estimates import Estimate, absolute_difference, percentage, with_intervals
from unshortcut.metrics.fairness import MIN_ROWS, fairness

Estimates = dict[str, Estimate | None]
Figures = dict[str, Any]

# Of the classes to forget, and of the others. Groups and filters need every training row, and get them.
SAMPLED_TRAINING_ROWS = 200


def model_figures(subject: Subject, forget_filter: dict[str, str] | None) -> Figures:
    """All but the attacks' figures."""
    test, logits = subject.test, subject.test_outputs.logits
    correct = _correct(test, logits)
    estimates = _accuracies(subject, test, correct)
    sections: dict[str, Any] = {"count": len(test), "by_class": accuracy_by_class(subject, test), **mistakes(subject)}
    train = subject.train if subject.attributes or forget_filter else _sampled_training_rows(subject)
    if len(subject.copies):
        estimates["accuracy_without_duplicates"] = percentage(correct[~torch.isin(test.rows, subject.copies)])
    if (val := subject.val) is not None:
        on_val = with_intervals(**_accuracies(subject, val, _correct(val, subject.logits(val))))
        sections["val"] = on_val | {"count": len(val), "by_class": accuracy_by_class(subject, val)}
    if subject.classes:
        estimates |= _membership(subject, train, subject.is_forgotten(train), subject.is_forgotten(test))
    if subject.attributes:
        by_group, tables = _group_figures(test, logits, subject.attributes)
        estimates |= by_group
        sections |= tables
    if subject.attributes and forget_filter and len(train):
        sections["biased_class"] = _biased_class(train, forget_filter, sections["gaps_by_class"])
    if len(subject.attributes) > 1:
        each = {column: _group_figures(test, logits, [column]) for column in subject.attributes}
        sections["by_attribute"] = {column: with_intervals(**gaps) | more for column, (gaps, more) in each.items()}
    if subject.classes or forget_filter:
        sections["train"] = _train_figures(subject, train, forget_filter, estimates)
    return with_intervals(**estimates) | sections


def _sampled_training_rows(subject: Subject) -> Images:
    train = subject.train
    return train.sample_each(subject.is_forgotten(train).long(), SAMPLED_TRAINING_ROWS, subject.generator())


def _correct(images: Images, logits: Tensor) -> Tensor:
    return logits.argmax(1) == images.labels if len(images) else torch.zeros(0, dtype=torch.bool)


def _accuracies(subject: Subject, images: Images, correct: Tensor) -> Estimates:
    by_class = [percentage(correct[images.labels == label]) for label in images.labels.unique()]
    estimates = {
        "accuracy": percentage(correct),
        "balanced_accuracy": _mean([each for each in by_class if each]),
    }
    forgotten = subject.is_forgotten(images)
    if subject.classes:
        estimates["forget_accuracy"] = percentage(correct[forgotten])
        estimates["retain_accuracy"] = percentage(correct[subject.is_retained(images)])
    if not subject.attributes:
        return estimates
    # Only the training rows say which value is usual for a class.
    usual = usual_values(subject.train, subject.attributes) if len(subject.train) else {}
    aligned = is_aligned(images, usual, subject.attributes)
    conflicting = ~aligned & torch.isin(images.labels, torch.tensor(list(usual), dtype=torch.long))
    estimates["aligned_accuracy"] = percentage(correct[aligned])
    estimates["conflicting_accuracy"] = percentage(correct[conflicting])
    if subject.classes:
        sides = [percentage(correct[forgotten & side]) for side in (aligned, conflicting)]
        estimates["forget_aligned_accuracy"], estimates["forget_conflicting_accuracy"] = sides
        estimates["forget_gap"] = absolute_difference(*sides)
        estimates["forget_max_group_accuracy"] = max(filter(None, sides), default=None)
    return estimates


def _mean(parts: list[Estimate]) -> Estimate | None:
    """The mean of independent estimates."""
    if not parts:
        return None
    mean = sum(part.value for part in parts) / len(parts)
    below = math.hypot(*(part.value - part.low for part in parts)) / len(parts)
    above = math.hypot(*(part.high - part.value for part in parts)) / len(parts)
    return Estimate(mean, mean - below, mean + above)


def _group_figures(test: Images, logits: Tensor, columns: Sequence[str]) -> tuple[Estimates, dict[str, Any]]:
    correct, names = _correct(test, logits).numpy(), test.table["label"].to_numpy()
    values = attribute_values(test, columns)
    members = pd.Series(correct).groupby([names, values]).indices
    cells = {(name, value): members.get((name, value), []) for name in np.unique(names) for value in np.unique(values)}
    accuracies = {cell: percentage(correct[rows]) for cell, rows in cells.items()}
    groups = [
        {"label": name, "attribute": value, "count": len(rows)} | with_intervals(accuracy=accuracies[name, value])
        for (name, value), rows in cells.items()
    ]
    gaps = fairness(test.labels.numpy(), logits.argmax(1).numpy(), values)
    name_of = dict(zip(test.labels.tolist(), names, strict=True))
    by_class = [
        {"label": name_of[label]}
        | {
            key: None if math.isnan(gap) else round(gap, 3)
            for key, gap in zip(("demographic_parity", "equalized_odds"), pair, strict=True)
        }
        for label, pair in gaps.by_class.items()
    ]
    estimates = {
        "worst_group_accuracy": min(filter(None, accuracies.values()), default=None),
        "demographic_parity": gaps.demographic_parity,
        "equalized_odds": gaps.equalized_odds,
        "accuracy_gap": _accuracy_gap(correct, values),
    }
    return estimates, {"groups": groups, "gaps_by_class": by_class}


def _accuracy_gap(correct: np.ndarray, values: np.ndarray) -> Estimate | None:
    """Parity of being right, which unlike parity of each class does not shrink as the classes grow in number."""
    sides = [correct[values == value] for value in np.unique(values)]
    accuracies = [each for side in sides if len(side) >= MIN_ROWS and (each := percentage(side))]
    return absolute_difference(max(accuracies), min(accuracies)) if len(accuracies) > 1 else None


def _biased_class(train: Images, forget_filter: dict[str, str], gaps_by_class: list[Figures]) -> Figures | None:
    """The two-class view: the class with the largest share of the filtered rows, against all the rest."""
    label = pd.Series(matching(train.table, forget_filter)).groupby(train.table["label"].to_numpy()).mean().idxmax()
    return next((each for each in gaps_by_class if each["label"] == label), None)


def _train_figures(
    subject: Subject, train: Images, forget_filter: dict[str, str] | None, on_test: Estimates
) -> Figures:
    logits = subject.logits(train)
    correct = _correct(train, logits)
    estimates = _accuracies(subject, train, correct)
    if subject.attributes and len(train):
        estimates |= _group_figures(train, logits, subject.attributes)[0]
    if forget_filter:
        members, unseen = (torch.tensor(matching(images.table, forget_filter)) for images in (train, subject.test))
        estimates["forget_accuracy"] = percentage(correct[members])
        estimates["retain_accuracy"] = percentage(correct[~members])
        estimates |= _membership(subject, train, members, unseen)
    else:
        estimates |= {key: value for key, value in on_test.items() if key.startswith("mia_")}
    return with_intervals(**estimates) | {"count": len(train)}


def _membership(subject: Subject, train: Images, is_member: Tensor, is_peer: Tensor) -> Estimates:
    """Attacks on the training rows to forget, against test rows of the same groups."""
    if not is_member.any():
        return dict.fromkeys(("mia_auc", "mia_attacker_auc", "mia_member_rate"))
    seen, unseen = (
        _signals(train, subject.logits(train)),
        _signals(subject.test, subject.test_outputs.logits),
    )
    members, peers = seen[is_member.numpy()], unseen[is_peer.numpy()]
    groups = group_ids(train[is_member] + subject.test[is_peer], subject.attributes).numpy()
    weights = detection.matching_weights(groups[: len(members)], groups[len(members) :])
    return {
        "mia_auc": detection.auc(members[:, 0], peers[:, 0], weights),
        "mia_attacker_auc": detection.attacker_auc(members, peers, weights),
        "mia_member_rate": detection.member_rate(
            seen[~is_member.numpy(), 1], unseen[~is_peer.numpy(), 1], members[:, 1]
        ),
    }


def _signals(images: Images, logits: Tensor) -> np.ndarray:
    """Per image: the label's log-odds, which rank as minus the loss does, the entropy and the top probability."""
    logits, labels = logits.double(), images.labels[:, None]
    odds = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)
    probabilities = logits.softmax(1)
    return torch.stack([odds, torch.special.entr(probabilities).sum(1), probabilities.amax(1)], dim=1).numpy()
