"""Whether the classes that stay kept their accuracy: over all, one by one, and beyond sampling error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, Literal

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.network import Predict
from unshortcut.metrics.estimates import Estimate, Z, with_intervals

# Points that our own methods may lose. One class may lose this many times as much.
MAX_LOSS, CLASS_FACTOR = 2.0, 2.5
# These tell a change of about a point and a half.
SCORED_IMAGES, SCORED_PER_CLASS = 2000, 20
TRAINED_IMAGES = 500
# The chance that any class is blamed for its sampling error.
FALSE_ALARM = 0.05
# On rows that only the original trained on, this share of its hits may come from knowing them by heart.
MOST_EDGE = 0.5
# A model that was trained anew, more briefly or with augmentation, may fit this share fewer of its training rows
# without being worse on unseen ones.
LOOSER_FIT = 0.1

Rows = Literal["val rows", "held-out training rows", "training rows"]


@dataclass(frozen=True)
class Hits:
    """Whether each model is right on each image. `excused` is the share of the original's hits that do not count."""

    labels: Tensor
    before: Tensor
    after: Tensor
    weights: Tensor
    excused: float = 0.0

    def of(self, label: int) -> "Hits":
        chosen = self.labels == label
        return Hits(self.labels[chosen], self.before[chosen], self.after[chosen], self.weights[chosen], self.excused)

    @property
    def accuracies(self) -> tuple[float, float]:
        before, after = (100 * float(self.weights @ each / self.weights.sum()) for each in (self.before, self.after))
        return before, after

    @property
    def change(self) -> Estimate:
        return _paired(self.after - self.before, self.weights, Z)

    def least_loss(self, z: float = Z) -> float:
        """In points, what was lost beyond sampling error."""
        changes = self.after - (1 - self.excused) * self.before
        return -_paired(changes, self.weights, z).high if len(changes) else -math.inf


@dataclass(frozen=True)
class Comparison:
    judged_on: Rows
    hits: Hits
    change: Estimate
    # Points below the original once it is kept from predicting the forgotten classes, as a retrained model is.
    shortfall: float
    classes: list[dict[str, Any]]
    missed: list[str]
    original_confidence: float
    # The result's, on the scored images.
    logits: Tensor


class AccuracyJudge:
    """Compares a result with the original on `scored`. Both models learned from `trained`.

    Where only the original learned from the scored rows, it has an edge on them that no row of DATA can measure. The
    models are then compared on `trained`, and the scored rows show only a loss that no edge explains.
    """

    def __init__(
        self,
        original: Predict,
        scored: Images,
        trained: Images,
        gone: Sequence[int],
        judged_on: Rows,
        seed: int,
        *,
        is_fresh: bool = True,
    ) -> None:
        self._original, self._trained, self._gone, self._seed = original, trained, list(gone), seed
        self.judged_on, self._looser_fit = judged_on, LOOSER_FIT * is_fresh
        count = max(SCORED_IMAGES, SCORED_PER_CLASS * len(scored.present))
        self.images = scored.sample_evenly(scored.labels, count, self._generator)
        # Undoes the even sampling, so that accuracy is that of all the scored rows.
        sizes, labels = scored.labels.bincount().double(), self.images.labels
        self._weights = sizes[labels] / labels.bincount()[labels]

    def compare(self, predict: Predict, max_loss: float | None, fix: str = "") -> Comparison:
        """Without `max_loss`, nothing is a miss. `fix` is what else would mend one."""
        logits, has_edge = predict(self.images), self.judged_on == "held-out training rows"
        before, after = self._correct(self._before, self.images), self._correct(logits, self.images)
        excused = MOST_EDGE if has_edge else self._looser_fit * (self.judged_on == "training rows")
        hits = Hits(self.images.labels, before, after, self._weights, excused)
        fair = replace(hits, before=self._correct(self._without_gone(self._before), self.images))
        change, shortfall, evidence = hits.change, -fair.change.value, [hits]
        if has_edge and shortfall > 0:
            alike = self._on_trained(predict, self._trained.sample(TRAINED_IMAGES, self._generator))
            value = max(alike.change.value, change.value)
            change = Estimate(value, change.low, max(-alike.least_loss(), change.high))
            shortfall, evidence = min(shortfall, -alike.change.value), [alike, hits]
        elif not has_edge:
            change = change._replace(high=-hits.least_loss())
        rows = [self._class_row(hits.of(label), label) for label in self.images.labels.unique().tolist()]
        missed = [] if max_loss is None else self._missed(predict, evidence, max_loss, fix)
        return Comparison(self.judged_on, hits, change, shortfall, rows, missed, self._confidence(self._before), logits)

    def described(self, comparison: Comparison, max_loss: float | None, temperature: float = 1.0) -> dict[str, Any]:
        """The record's keys."""
        before, after = comparison.hits.accuracies
        confidence = self._confidence(comparison.logits / temperature)
        details: dict[str, Any] = {"judged_on": self.judged_on, "count": len(self.images), "max_loss": max_loss}
        details |= {"before": before, "after": after, "classes": comparison.classes}
        details |= {"worst_class": min(comparison.classes, key=lambda row: row["after"] - row["before"])}
        details |= {"original_confidence": comparison.original_confidence, "confidence": confidence}
        details |= {"confidence_change": confidence - comparison.original_confidence, "temperature": temperature}
        return with_intervals(accuracy_change=comparison.change) | {"accuracy": details}

    @property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)

    @cached_property
    def _before(self) -> Tensor:
        return self._original(self.images)

    def _missed(self, predict: Predict, evidence: list[Hits], max_loss: float, fix: str) -> list[str]:
        missed = []
        if (worst := max(evidence, key=Hits.least_loss)).least_loss() > max_loss:
            missed.append(_suffered("The classes that stay", worst, max_loss, worst.least_loss(), fix))
        scored, staying = evidence[-1], sorted({*self._trained.labels.tolist(), *self.images.labels.tolist()})
        # A rare class has too few scored images to tell, so its training images are heard too where it looks harmed.
        parts = {label: scored.of(label) for label in staying}
        doubted = [
            label
            for label, part in parts.items()
            if len(part.labels) < SCORED_PER_CLASS and part.after.sum() <= part.before.sum() / 2
        ]
        extra = self._trained[torch.isin(self._trained.labels, torch.tensor(doubted, dtype=torch.long))]
        trained = self._on_trained(predict, extra.sample_each(extra.labels, SCORED_PER_CLASS, self._generator))
        z, harmed = NormalDist().inv_cdf(1 - FALSE_ALARM / (len(staying) + len(doubted))), []
        for label, part in parts.items():
            own = trained.of(label)
            harmed += [(each.least_loss(z), label, each) for each in (part, own)]
            # However few its images are, a class that is never predicted any more is lost.
            if len(own.labels) and own.before.mean() >= 0.5 and not own.after.any() and not part.after.any():
                harmed.append((-own.change.value, label, own))
        loss, label, hits = max(harmed, key=lambda each: each[0])
        if loss > CLASS_FACTOR * max_loss:
            subject = f"The class {self._name(label)!r}"
            missed.append(_suffered(subject, hits, CLASS_FACTOR * max_loss, loss / CLASS_FACTOR, fix))
        return missed

    def _on_trained(self, predict: Predict, images: Images) -> Hits:
        before, after = (
            self._correct(each(images), images) if len(images) else torch.zeros(0) for each in (self._original, predict)
        )
        return Hits(images.labels, before, after, torch.ones_like(before), self._looser_fit)

    def _correct(self, logits: Tensor, images: Images) -> Tensor:
        return images.task.correct(logits, images.truth).double()

    def _without_gone(self, logits: Tensor) -> Tensor:
        return logits.index_fill(1, torch.tensor(self._gone, dtype=torch.long), -math.inf)

    def _confidence(self, logits: Tensor) -> float:
        """The mean probability of the likeliest class."""
        probabilities = self.images.task.probabilities(logits.double()).amax(1).nan_to_num()
        return float(self._weights @ probabilities / self._weights.sum())

    def _class_row(self, hits: Hits, label: int) -> dict[str, Any]:
        before, after = hits.accuracies
        return {"label": self._name(label), "count": len(hits.labels), "before": before, "after": after}

    def _name(self, label: int) -> str:
        images = self.images if label in self.images.labels else self._trained
        return str(images[images.labels == label][:1].table["label"].iloc[0])


def _paired(changes: Tensor, weights: Tensor, z: float) -> Estimate:
    """The mean of paired differences, in points, with Agresti and Min's interval at the effective sample size."""
    value = float(weights @ changes / weights.sum())
    count = float(weights.sum() ** 2 / weights.square().sum())
    centre = value * count / (count + 2)
    squares = (count * float(weights @ changes.square() / weights.sum()) + 1) / (count + 2)
    half = z * math.sqrt((squares - centre**2) / (count + 2))
    return Estimate(100 * value, 100 * max(min(centre - half, value), -1), 100 * min(max(centre + half, value), 1))


def _suffered(subject: str, hits: Hits, allowed: float, needed: float, fix: str) -> str:
    before, after = hits.accuracies
    rows = "training images" if hits.excused else "images"
    edge = " Training images tell little, so add val rows for a fair comparison." if hits.excused else ""
    return (
        f"{subject} suffered: accuracy fell from {before:.1f}% to {after:.1f}% on {len(hits.labels):,} {rows}, and "
        f"{allowed:g} points are allowed beyond sampling error.{edge} "
        f"{f'{fix}, or accept' if fix else 'Accept'} the loss with --max-loss {math.ceil(needed)}."
    )
