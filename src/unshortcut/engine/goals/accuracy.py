"""How much accuracy the classes that stay may have lost, and how much they are shown to have lost."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.network import Predict
from unshortcut.metrics.estimates import Estimate, Z, with_intervals

# Points that our own methods may lose. One class may lose this many times as much.
MAX_LOSS, CLASS_FACTOR = 2.0, 2.5
# These tell a change of about a point and a half.
SCORED_IMAGES, SCORED_PER_CLASS = 2000, 20
# The chance that any class is blamed for its sampling error.
FALSE_ALARM = 0.05
# A model that was trained anew, more briefly or with augmentation, may fit this share fewer of its training rows
# without being worse on unseen ones.
LOOSER_FIT = 0.1


@dataclass(frozen=True)
class Hits:
    """Whether each model is right on each image. `excused` is the share of the original's hits that do not count."""

    labels: Tensor
    before: Tensor
    after: Tensor
    weights: Tensor
    excused: float = 0.0

    def __len__(self) -> int:
        return len(self.labels)

    def of(self, label: int) -> "Hits":
        chosen = self.labels == label
        return Hits(self.labels[chosen], self.before[chosen], self.after[chosen], self.weights[chosen], self.excused)

    @property
    def accuracies(self) -> tuple[float, float]:
        before, after = (100 * float(self.weights @ each / self.weights.sum()) for each in (self.before, self.after))
        return before, after

    @property
    def error_bound(self) -> float:
        """The result's error rate in percent, at the upper end of Wilson's interval at the effective sample size."""
        if not len(self):
            return 100
        error, spread = 1 - self.accuracies[1] / 100, Z**2 * float((self.weights / self.weights.sum()).square().sum())
        half = math.sqrt(spread * (max(error * (1 - error), 0) + spread / 4))
        return 100 * (error + spread / 2 + half) / (1 + spread)

    def change(self, z: float = Z) -> Estimate:
        """In points, with Agresti and Min's interval at the effective sample size."""
        if not len(self):
            return Estimate(0, -100, 100)
        changes, weights = self.after - (1 - self.excused) * self.before, self.weights / self.weights.sum()
        value, count = float(weights @ changes), 1 / float(weights.square().sum())
        centre = value * count / (count + 2)
        squares = (count * float(weights @ changes.square()) + 1) / (count + 2)
        half = z * math.sqrt((squares - centre**2) / (count + 2))
        return Estimate(100 * value, 100 * max(min(centre - half, value), -1), 100 * min(max(centre + half, value), 1))


class Loss(NamedTuple):
    # The least --max-loss that allows it.
    points: float
    text: str


class AccuracyJudge:
    """Compares a result with the original. The result never learned from `unseen`, and both did from `trained`.

    Only unseen rows can bound a loss. Training rows can still show one, in a class with too few unseen rows to tell.
    """

    def __init__(self, original: Predict, unseen: Images, trained: Images, seed: int, *, is_retrained: bool) -> None:
        self._original, self._looser_fit = original, LOOSER_FIT * is_retrained
        self.judged_on = "val rows" if len(unseen.in_split("val")) else "held-out training rows"
        generator = torch.Generator().manual_seed(seed)
        count = max(SCORED_IMAGES, SCORED_PER_CLASS * len(unseen.present))
        self.images = unseen.sample_evenly(unseen.labels, count, generator)
        self._staying = sorted({*trained.labels.tolist(), *unseen.labels.tolist()})
        sizes, scored = (
            each.labels.bincount(minlength=max(self._staying, default=0) + 1).double() for each in (unseen, self.images)
        )
        # Undoes the even sampling, so that accuracy is that of all the unseen rows.
        self._weights = (sizes / scored)[self.images.labels]
        # The share of the training rows whose class has no unseen row.
        self._unscored = int((scored[trained.labels] == 0).sum()) / max(len(trained), 1)
        rare = trained[scored[trained.labels] < SCORED_PER_CLASS]
        self._trained = rare.sample_each(rare.labels, SCORED_PER_CLASS, generator)

    def hits(self, logits: Tensor) -> Hits:
        """Given the result's logits on `images`."""
        return _hits(self.images, self._before, logits, self._weights)

    def is_back(self, logits: Tensor, max_loss: float) -> bool:
        """Whether the rows show that no retraining could be ahead by more than this, over all or in any class.

        The original does not bound retraining: that gains from a forgotten class, and two models that tie on rows with
        the training bias can be far apart on others. Only the result's own error rate bounds what is left to gain.
        """
        hits = self.hits(logits)
        in_a_class = max(hits.of(label).error_bound for label in self._staying)
        return max(hits.error_bound, in_a_class / CLASS_FACTOR) <= max_loss

    def possible_loss(self, hits: Hits) -> Loss:
        """The end of the interval. A class with no unseen row may be lost altogether."""
        if not len(hits):
            return Loss(100, "DATA has no val rows of the classes that stay, so their loss of accuracy is unknown.")
        points, (before, after) = 100 * self._unscored - (1 - self._unscored) * hits.change().low, hits.accuracies
        lacking = f" They lack classes with {self._unscored:.0%} of the training rows." if self._unscored else ""
        return Loss(
            points,
            f"The classes that stay may have lost up to {points:.1f} points: accuracy went from {before:.1f}% to "
            f"{after:.1f}% on {len(hits):,} {self.judged_on}.{lacking}",
        )

    def shown_loss(self, hits: Hits, predict: Predict) -> Loss:
        """The worst that is beyond sampling error, over all or in one class."""
        images = self._trained
        weights = torch.ones(len(images), dtype=torch.float64)
        trained = replace(_hits(images, self._original(images), predict(images), weights), excused=self._looser_fit)
        sides = {self.judged_on: hits, "training rows": trained}
        z = NormalDist().inv_cdf(1 - FALSE_ALARM / max(sum(len(each.labels.unique()) for each in sides.values()), 1))
        # Where there are unseen rows, the training rows are those of the rare classes alone.
        rows = self.judged_on if len(hits) else "training rows"
        found: list[tuple[float, int | None, str]] = [(-sides[rows].change().high, None, rows)]
        for label in self._staying:
            found += [(-each.of(label).change(z).high / CLASS_FACTOR, label, name) for name, each in sides.items()]
            # However few its images are, a class that is never predicted any more is lost.
            own = trained.of(label)
            if len(own) and own.before.mean() >= 0.5 and not own.after.any() and not hits.of(label).after.any():
                found.append((own.accuracies[0] / CLASS_FACTOR, label, "training rows"))
        points, worst, rows = max(found, key=lambda each: each[0])
        part = sides[rows] if worst is None else sides[rows].of(worst)
        subject = "The classes that stay" if worst is None else f"The class {self._name(worst)!r}"
        before, after = part.accuracies
        return Loss(
            points, f"{subject} suffered: accuracy fell from {before:.1f}% to {after:.1f}% on {len(part):,} {rows}."
        )

    def described(self, logits: Tensor, max_loss: float | None, temperature: float) -> dict[str, Any]:
        """The record's keys. Rows that trained the result give no figure."""
        if not len(hits := self.hits(logits)):
            return with_intervals(accuracy_change=None)
        classes = [self._class_row(hits.of(label), label) for label in hits.labels.unique().tolist()]
        was, now = self._confidence(self._before), self._confidence(logits / temperature)
        details: dict[str, Any] = {"judged_on": self.judged_on, "count": len(hits), "max_loss": max_loss}
        details |= dict(zip(("before", "after"), hits.accuracies, strict=True)) | {"classes": classes}
        details |= {"worst_class": min(classes, key=lambda row: row["after"] - row["before"])}
        details |= {"original_confidence": was, "confidence": now, "confidence_change": now - was}
        return with_intervals(accuracy_change=hits.change()) | {"accuracy": details | {"temperature": temperature}}

    @cached_property
    def _before(self) -> Tensor:
        return self._original(self.images)

    def _confidence(self, logits: Tensor) -> float:
        """The mean probability of the likeliest class."""
        probabilities = self.images.task.probabilities(logits.double()).amax(1).nan_to_num()
        return float(self._weights @ probabilities / self._weights.sum())

    def _class_row(self, hits: Hits, label: int) -> dict[str, Any]:
        before, after = hits.accuracies
        return {"label": self._name(label), "count": len(hits), "before": before, "after": after}

    def _name(self, label: int) -> str:
        images = self.images if label in self.images.labels else self._trained
        # Of several labels, the shortest cell is the likeliest to hold this one alone.
        return str(min(filter(None, images[images.labels == label].table["label"]), key=len, default=label))


def _hits(images: Images, before: Tensor, after: Tensor, weights: Tensor) -> Hits:
    right = (images.task.correct(each, images.truth).double() if len(images) else weights for each in (before, after))
    return Hits(images.labels, next(right), next(right), weights)
