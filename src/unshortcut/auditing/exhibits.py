"""The images that a report shows. Nothing here talks to other ranks, so one rank can compute it alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unshortcut.auditing.diagnosis.gradcam import grad_cam
from unshortcut.auditing.diagnosis.sharpness import in_focus
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.filters import matching
from unshortcut.datasets.groups import attribute_values, is_aligned, usual_values
from unshortcut.datasets.images import Images

EXPLAINED = 6


@dataclass(frozen=True)
class Explanation:
    """One model's view of the explained images. Models may crop differently, so each has its own pixels."""

    pixels: Tensor
    maps: Tensor
    predictions: list[str]


@dataclass(frozen=True)
class Exhibits:
    captions: list[str]
    # By role, for the models that have a spatial map.
    explanations: dict[str, Explanation]
    # The images that the audit lists, by position in DATA.
    pictures: dict[int, Tensor]
    # For each shortcut, the rows of its experiment: a title, pictures, and each model's answers by its role.
    shortcuts: Sequence[Sequence[tuple[str, Tensor, dict[str, list[str]]]]] = ()
    # One such row for each edit.
    edits: Sequence[tuple[str, Tensor, dict[str, list[str]]]] = ()


def exhibits(
    subjects: dict[str, Subject],
    audit: dict[str, Any],
    forget_filter: dict[str, str] | None,
    access: str,
    withheld: Images,
) -> Exhibits:
    """No picture of a `withheld` row is made."""
    audited = subjects["model"]
    if audited.model.example.ndim != 4:
        return Exhibits([], {}, {})
    shown, explanations = _to_explain(audited, forget_filter, withheld), {}
    for role, subject in subjects.items() if len(shown) and access == "weights" else ():
        images = replace(subject.test, rows=shown.rows)
        is_kept = audited.is_retained(shown)
        with torch.no_grad():
            predicted = subject.model(images.inputs()).logits.argmax(1).cpu()
        # For a forgotten class, the question is whether any evidence for it is left.
        if (maps := grad_cam(subject.model, images.inputs(), predicted.where(is_kept, images.labels))) is None:
            continue
        # A cell's share of the logit shrinks as the grid grows. Undoing that lets architectures share a scale.
        explanations[role] = Explanation(
            _pixels(images), maps * maps[0].numel(), [subject.name_of(index) for index in predicted.tolist()]
        )
    pairs = zip(shown.table["label"], attribute_values(shown, audited.attributes), strict=True)
    positions = sorted({*_listed_positions(audit)} - {*withheld.rows.tolist()})
    pixels = _pixels(replace(audited.train, rows=torch.tensor(positions))) if positions else torch.empty(0)
    return Exhibits(
        [", ".join(filter(None, pair)) for pair in pairs], explanations, dict(zip(positions, pixels, strict=True))
    )


def _listed_positions(audit: dict[str, Any]) -> list[int]:
    sharpness, copies = audit["diagnosis"]["sharpness"] or {}, audit["duplicates"]["examples"]
    listed = [*sharpness.get("flattest", []), *sharpness.get("sharpest", []), *copies]
    listed += audit["models"]["model"]["confident_errors"]
    return [each["position"] for each in listed] + [each["train_position"] for each in copies]


def _to_explain(subject: Subject, forget_filter: dict[str, str] | None, withheld: Images) -> Images:
    """A random draw, never the best-looking cases, from both sides of the shortcut where that is known."""
    pool = in_focus(subject, subject.test, forget_filter) - withheld
    if not len(pool):
        return pool
    if forget_filter:
        strata = torch.tensor(~matching(pool.table, forget_filter))
    elif subject.attributes and len(subject.train):
        strata = ~is_aligned(pool, usual_values(subject.train, subject.attributes), subject.attributes)
    else:
        strata = pool.labels
    return pool.sample_evenly(strata.long(), EXPLAINED, subject.generator())


def _pixels(images: Images) -> Tensor:
    """(images, 3, height, width) from 0 to 1. Inputs of unknown normalisation are stretched to that range."""
    inputs, preprocessing = images.inputs().cpu(), images.decoder.preprocessing
    if preprocessing:
        unit = preprocessing.to_unit(inputs).clamp(0, 1)
    else:
        unit = (inputs - inputs.min()) / (inputs.max() - inputs.min()).clamp(min=1e-12)
    return unit if unit.shape[1] == 3 else unit.mean(1, keepdim=True).expand(-1, 3, -1, -1)
