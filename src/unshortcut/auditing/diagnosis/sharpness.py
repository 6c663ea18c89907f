"""Sharpness of training images. Those that a shortcut explains lie flat; the unusual ones are sharp."""

from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from unshortcut.auditing.subject import Subject
from unshortcut.datasets.filters import matching
from unshortcut.datasets.groups import is_aligned, usual_values
from unshortcut.datasets.images import Images
from unshortcut.engine.sharpness import sharpness
from unshortcut.metrics import detection
from unshortcut.metrics.estimates import with_intervals

# Each image costs a backward pass.
MAX_IMAGES = 128
BINS = 20
EXTREMES = 8
# Rounding can make a sharpness zero or negative, which a logarithmic axis cannot hold.
FLOOR = 1e-20


def sharpness_figures(subject: Subject, forget_filter: dict[str, str] | None) -> dict[str, Any] | None:
    """For a sample of the training images of `--class`, else of the classes under `--forget`, else of all."""
    pool = in_focus(subject, subject.train, forget_filter)
    of_train = len(pool) > 0
    # Plain class folders have no training rows. Those alone say which value is usual, so the sides are then unknown.
    pool, columns = (pool, subject.attributes) if of_train else (in_focus(subject, subject.test, forget_filter), [])
    usual = usual_values(subject.train if of_train else pool, columns)
    # Conflicting images are rare, so a plain sample would hold too few to compare.
    images = pool.sample_evenly(is_aligned(pool, usual, columns).long(), MAX_IMAGES, subject.generator())
    values = sharpness(subject.model, images)
    images, values = images[values.isfinite()], values[values.isfinite()].clamp(min=FLOOR)
    if not len(images):
        return None
    logs, aligned = values.log10().numpy(), is_aligned(images, usual, columns).numpy()
    edges = np.histogram_bin_edges(logs, BINS)
    sides = {"aligned": aligned, "conflicting": ~aligned} if columns else {"all": aligned}
    separation = detection.auc(logs[~aligned], logs[aligned], (np.ones((~aligned).sum()), np.ones(aligned.sum())))
    order, shown = values.argsort(stable=True), min(EXTREMES, len(images) // 2)
    return with_intervals(conflicting_auc=separation) | {
        "of_train": of_train,
        "count": len(images),
        "histogram": {
            "log10_edges": edges.round(4).tolist(),
            "counts": {name: np.histogram(logs[side], edges)[0].tolist() for name, side in sides.items()},
        },
        "flattest": _listed(images, values, order[:shown]),
        "sharpest": _listed(images, values, order.flip(0)[:shown]),
    }


def in_focus(subject: Subject, images: Images, forget_filter: dict[str, str] | None) -> Images:
    """The images of the classes that the audit is about."""
    if subject.classes:
        return images.of_classes(subject.classes)
    if forget_filter:
        return images.of_classes(subject.train[matching(subject.train.table, forget_filter)].labels.unique().tolist())
    return images


def _listed(images: Images, values: Tensor, picked: Tensor) -> list[dict[str, Any]]:
    table = images[picked].table
    columns = (images[picked].rows.tolist(), table["file_name"], table["label"], values[picked].tolist())
    return [
        {"position": row, "file": PurePath(file).name, "label": label, "sharpness": float(f"{value:.4g}")}
        for row, file, label, value in zip(*columns, strict=True)
    ]
