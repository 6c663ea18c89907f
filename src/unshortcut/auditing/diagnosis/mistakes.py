"""Where a model goes wrong, which needs no flag to ask for: by class, by confusion, and image by image."""

from collections import Counter
from pathlib import PurePath
from typing import Any

from unshortcut.auditing.subject import Subject
from unshortcut.datasets.images import Images
from unshortcut.metrics.estimates import percentage, with_intervals

LISTED = 8
# A model that gives one wrong answer this often has stopped telling classes apart.
COLLAPSED_SHARE = 0.9


def mistakes(subject: Subject) -> dict[str, Any]:
    """A forgotten class is meant to be missed, so its images are not listed as errors."""
    test, logits, name_of = subject.test, subject.test_outputs.logits, subject.name_of
    confidence, predicted = logits.double().softmax(1).max(1)
    wrong = ((predicted != test.labels) & subject.is_retained(test)).nonzero()[:, 0]
    labels, files = test.table["label"].tolist(), test.table["file_name"].tolist()
    pairs = Counter((labels[at], name_of(int(predicted[at]))) for at in wrong.tolist())
    sizes = Counter(labels)
    return {
        "only_answer": _only_answer(subject),
        "confusions": [
            {"label": label, "predicted": other, "count": count, "share": round(100 * count / sizes[label], 3)}
            for (label, other), count in pairs.most_common(LISTED)
        ],
        "confident_errors": [
            {"position": int(test.rows[at]), "file": PurePath(files[at]).name, "label": labels[at]}
            | {"predicted": name_of(int(predicted[at])), "confidence": round(100 * float(confidence[at]), 3)}
            for at in wrong[confidence[wrong].argsort(descending=True, stable=True)[:LISTED]].tolist()
        ],
    }


def accuracy_by_class(subject: Subject, images: Images) -> list[dict[str, Any]]:
    correct = (subject.logits(images).argmax(1) == images.labels).numpy()
    return [
        {"label": label, "count": len(rows)} | with_intervals(accuracy=percentage(correct[rows]))
        for label, rows in images.table.groupby("label").indices.items()
    ]


def _only_answer(subject: Subject) -> str | None:
    """The class that a collapsed model predicts. Only other classes' images tell, since classes may be very uneven."""
    labels, predicted = subject.test.labels, subject.test_outputs.logits.argmax(1)
    usual = int(predicted.mode().values)
    others = (labels != usual) & subject.is_retained(subject.test)
    collapsed = others.any() and (predicted[others] == usual).double().mean() >= COLLAPSED_SHARE
    return subject.name_of(usual) if collapsed else None
