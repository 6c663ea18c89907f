"""The audit by image: does the model treat the removed images as a model that never saw them does?

An image's margin is the log-odds of its true class. Its score is the model's margin less the references',
as in offline LiRA (Carlini et al., 2022), so a hard or an easy image is not mistaken for a trained one.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from unshortcut.auditing.attacks.registry import Access
from unshortcut.auditing.images.verdict import ImageEvidence, MembershipResult, verdict_on
from unshortcut.auditing.subject import Subject
from unshortcut.auditing.unchanged import likeness, unchanged
from unshortcut.auditing.verdict import Verdict
from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.network import FrozenModel, Network, Predict, batch_mean
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.metrics.detection import auc, chance_error, chance_of_tail, matching_weights, upper_limit
from unshortcut.models.classifier import Classifier
from unshortcut.progress import track

FEW_UNSEEN = caveat("few-unseen-images")

UNSEEN_IMAGES, ACCURACY_IMAGES = 2000, 1000
FALSE_POSITIVES = 0.01
HEALING_STEPS, HEALING_BATCH = 30, 32
# Models whose margins differ by less are the same to rounding, and the ranks of rounding errors mean nothing.
ROUNDING = 1e-2
# Shrinks each class's offset towards 0, as a prior of this many images.
_PRIOR_COUNT = 10

Margins = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Sides:
    """The removed images, and unseen ones of the same classes, as the audited model labels them."""

    removed: Images
    unseen: Images

    @property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        return matching_weights(self.removed.labels.numpy(), self.unseen.labels.numpy())

    def margins(self, subject: Subject, predict: Predict) -> Margins:
        removed, unseen = (_for(subject, side) for side in (self.removed, self.unseen))
        return _margins(predict, removed), _margins(predict, unseen)

    def scores(self, ours: Margins, references: list[Margins]) -> Margins:
        """In standard deviations of the unseen images' scores. Above 0 is more confident than the references."""
        count = len(self.removed)
        if any(_are_same(ours, theirs) for theirs in references):
            return np.zeros(count), np.zeros(len(self.unseen))
        # Equal scales, not a regression: that would score every hard image low, in any model.
        gaps = _standard(ours) - np.mean([_standard(theirs) for theirs in references], axis=0)
        removed, unseen = gaps[:count], gaps[count:]
        labels, size = self.unseen.labels.numpy(), int(self.removed.labels.max()) + 1
        totals, counts = np.bincount(labels, unseen, size), np.bincount(labels, minlength=size) + _PRIOR_COUNT
        removed = removed - (totals / counts)[self.removed.labels.numpy()]
        unseen = unseen - (totals[labels] - unseen) / (counts[labels] - 1)
        return removed / (unseen.std() or 1), unseen / (unseen.std() or 1)

    def attack(self, scores: Margins) -> MembershipResult:
        (removed, unseen), weights = scores, self.weights
        area, spread = auc(removed, unseen, weights), auc(abs(removed), abs(unseen), weights)
        assert area and spread
        rates = [
            100 * float((sign * removed > upper_limit(sign * unseen, weights[1], FALSE_POSITIVES)).mean())
            for sign in (1, -1)
        ]
        exposed = self.exposed(scores)
        above = int((abs(unseen) >= abs(removed[exposed]).min()).sum()) if exposed.any() else 0
        tail = chance_of_tail(int(exposed.sum()), len(removed), above, len(unseen))
        return MembershipResult(area, spread.value, rates[0], rates[1], int(exposed.sum()), tail)

    def exposed(self, scores: Margins) -> np.ndarray:
        """Further from the references, either way, than 99 in 100 unseen images."""
        return abs(scores[0]) > upper_limit(abs(scores[1]), self.weights[1], FALSE_POSITIVES)


def audit_by_image(
    subject: Subject,
    original: Subject | None,
    references: list[Subject],
    named: Images,
    access: Access,
    notes: Notes,
    proof: Verdict | None = None,
    obstacle: str | None = None,
) -> dict[str, Any]:
    """audit.json's `images`, with their verdict. Of the `named` rows, those in train are attacked."""
    removed, kept, test = named.in_split("train"), subject.train - named, subject.unseen - named
    unseen = test.of_classes(removed.present).sample(UNSEEN_IMAGES, subject.generator())
    sides = _Sides(removed.of_classes(unseen.present), unseen)
    if unjudged := len(removed) - len(sides.removed):
        obstacle = (
            obstacle or f"DATA has no test image of the class of {unjudged:,} of the images to compare them with."
        )
    evidence, scores = (
        ImageEvidence(len(sides.removed), chance_error(sides.weights), access),
        (np.zeros(0), np.zeros(0)),
    )
    if len(sides.removed) and len(unseen) > 1:
        evidence, scores = _gather(evidence, sides, subject, original, references, kept, test)
    if evidence.now and len(unseen) < 1 / FALSE_POSITIVES:
        notes.add(
            FEW_UNSEEN, f"With {len(unseen)} unseen images, the TPR at 1% false positives is rough. It takes 100."
        )
    listed = {
        row: {"file": file, "label": label, "position": row, "score": None, "exposed": False}
        for row, file, label in zip(
            removed.rows.tolist(), removed.table["file_name"], removed.table["label"], strict=True
        )
    }
    if evidence.now:
        for row, score, stands_out in zip(sides.removed.rows.tolist(), scores[0], sides.exposed(scores), strict=True):
            listed[row] |= {"score": round(float(score), 3), "exposed": bool(stands_out)}
    exposed = sorted((each for each in listed.values() if each["exposed"]), key=lambda each: -abs(each["score"]))
    images = evidence.figures() | {"named_count": len(removed), "unseen_count": len(unseen), "exposed": exposed}
    return verdict_on(evidence, proof, obstacle) | images | {"scores": list(listed.values())}


def _gather(
    evidence: ImageEvidence,
    sides: _Sides,
    subject: Subject,
    original: Subject | None,
    references: list[Subject],
    kept: Images,
    test: Images,
) -> tuple[ImageEvidence, Margins]:
    ours = sides.margins(subject, subject.logits)
    before = sides.margins(original, original.logits) if original else None
    evidence = replace(evidence, is_original=before is not None and _are_same(ours, before))
    if not references:
        return evidence, (np.zeros(0), np.zeros(0))
    theirs = [sides.margins(each, each.logits) for each in references]
    scores, is_reference = sides.scores(ours, theirs), any(_are_same(ours, each) for each in theirs)
    now = sides.attack(scores)
    evidence = replace(evidence, now=now, is_reference=is_reference, **_accuracies(subject, references, test))
    if before:
        evidence = replace(evidence, original=sides.attack(sides.scores(before, theirs)))
    if evidence.access == "outputs":
        return evidence, scores
    if is_reference:
        # Equal weights give equal results after fine-tuning.
        return replace(evidence, healed=now), scores
    if original:
        model, earlier, *strangers = (
            likeness(each, _for(each, sides.unseen), "weights") for each in (subject, original, *references)
        )
        # An honest retraining without a few images may end very near to the original.
        evidence = replace(evidence, unchanged_layers=unchanged(model, earlier, strangers, "weights", exactly=True))
    if healed := _healed_margins(sides, [subject, *references], kept):
        evidence = replace(evidence, healed=sides.attack(sides.scores(healed[0], healed[1:])))
    return evidence, scores


def _margins(predict: Predict, images: Images) -> np.ndarray:
    return images.task.scores(predict(images).double()).gather(1, images.labels[:, None])[:, 0].numpy()


def _are_same(ours: Margins, theirs: Margins) -> bool:
    return bool(np.abs(np.concatenate(ours) - np.concatenate(theirs)).max() < ROUNDING)


def _healed_margins(sides: _Sides, subjects: list[Subject], kept: Images) -> list[Margins] | None:
    if not len(kept) or not all(each.model.has_weights for each in subjects):
        return None
    try:
        healed = [
            sides.margins(each, FrozenModel(_heal(each, _for(each, kept)), fast=False).predict) for each in subjects
        ]
    except Diverged:
        return None
    return healed if all(np.isfinite(side).all() for each in healed for side in each) else None


def _heal(subject: Subject, kept: Images) -> Classifier:
    """A short fine-tune on retained images at a low learning rate, which undoes superficial unlearning."""
    network = Network(subject.model.copy())
    batches = kept.batches(HEALING_BATCH, subject.generator())
    gradients = (network.gradient(batch_mean(batch, network.cross_entropy)) for batch in batches)
    stepper = Stepper(1e-5 if subject.model.is_transformer else 1e-4, HEALING_STEPS, schedule="trapezoid")
    list(track(stepper.descend(network.parameters, gradients), "Healing", HEALING_STEPS))
    return network.model


def _accuracies(subject: Subject, references: list[Subject], test: Images) -> dict[str, Any]:
    test = test.sample(ACCURACY_IMAGES, subject.generator())
    hits = [
        test.task.correct(each.logits(_for(each, test)), _for(each, test).truth).double()
        for each in (subject, *references)
    ]
    ours, theirs = 100 * hits[0], 100 * torch.stack(hits[1:]).mean(0)
    error = (ours - theirs).std().item() / math.sqrt(len(test))
    return {"accuracy": ours.mean().item(), "reference_accuracy": theirs.mean().item(), "accuracy_error": error}


def _for(subject: Subject, images: Images) -> Images:
    """The same rows, prepared and labelled for this model."""
    return replace(subject.test, rows=images.rows)


def _standard(sides: Margins) -> np.ndarray:
    return (np.concatenate(sides) - sides[1].mean()) / (sides[1].std() or 1)
