"""The goal of `debias`: a gain on validation images that luck does not explain, at a bearable cost."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unshortcut.caveats import Notes
from unshortcut.datasets.cues import Cue
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Check
from unshortcut.engine.goals.validation import ValidationSet
from unshortcut.engine.network import Predict

MAX_ACCURACY_DROP = 10.0
MIN_GAIN = 5.0
# Above the usual 2, since the best of many candidates is kept.
STANDARD_ERRORS = 2.5
MIN_CONFLICTING = 10
RANKED_IMAGES = 30


@dataclass(frozen=True)
class GroupCheck(Check):
    """`details` names the groups behind the figures."""

    details: dict[str, Any] = field(default_factory=dict)


class _Gain(NamedTuple):
    points: float
    error: float

    @property
    def is_clear(self) -> bool:
        return self.points >= max(MIN_GAIN, STANDARD_ERRORS * self.error)

    @property
    def is_loss(self) -> bool:
        return self.points < -STANDARD_ERRORS * self.error


class GroupGoal:
    """Each attribute's groups are scored apart, and the worst of all counts. Without any, classes are."""

    check_every = 10

    def __init__(
        self,
        original: Predict,
        train: Images,
        val: Images,
        columns: Sequence[str],
        cues: Sequence[Cue],
        generator: torch.Generator,
        notes: Notes,
    ) -> None:
        self._set = ValidationSet(train, val, columns, cues, generator, notes)
        self._has_attributes = bool(columns)
        self.parts = self._set.parts
        self._original = original

    @cached_property
    def _before(self) -> Tensor:
        return self._hits(self.logits(self._original))

    def is_promising(self, predict: Predict) -> bool:
        return True

    def logits(self, predict: Predict) -> Tensor:
        return torch.cat([predict(part) for part in self.parts])

    def check(self, predict: Predict) -> Check:
        return self.judge(self.logits(predict))

    def judge(self, logits: Tensor) -> Check:
        """Check logits for the images of `parts`, in order."""
        if not logits.isfinite().all():
            return Check(-1e9, {}, ["The model's outputs are not finite. Lower lr."], collapsed=True)
        before, after, groups = self._before, self._hits(logits), self._set.groups
        old, new = (torch.stack([hits[group.members].mean() for group in groups]) for hits in (before, after))
        figures = self._figures(after, new) | {f"original_{k}": v for k, v in self._figures(before, old).items()}
        # Validation that shares the bias rewards the shortcut, so a fall there is fair if the groups gain as much.
        fall = figures["original_accuracy"] - figures["accuracy"]
        collapsed = fall > MAX_ACCURACY_DROP + max((new - old).mean().item(), 0)
        missed = self._doubts(after - before, old, new, figures)
        if collapsed:
            missed.append(
                f"Validation accuracy fell from {figures['original_accuracy']:.1f}% to {figures['accuracy']:.1f}%."
            )
        rows = [
            group.described | {"accuracy": accuracy, "original_accuracy": original}
            for group, accuracy, original in zip(groups, new.tolist(), old.tolist(), strict=True)
        ]
        details = {"worst_group": rows[new.argmin()], "original_worst_group": rows[old.argmin()], "groups": rows}
        score = self._weak_end(new) + new.mean().item() - 100 * collapsed
        return GroupCheck(score, figures, missed, collapsed=collapsed, details=details)

    def _hits(self, logits: Tensor) -> Tensor:
        return 100 * (logits.argmax(1) == self._set.labels).double()

    def _figures(self, hits: Tensor, by_group: Tensor) -> dict[str, float]:
        figures = {"worst_group_accuracy": by_group.min(), "mean_group_accuracy": by_group.mean()}
        figures["accuracy"] = hits @ self._set.weights
        if self._set.conflicting.any():
            figures["conflicting_accuracy"] = hits[self._set.conflicting].mean()
        return {name: value.item() for name, value in figures.items()}

    def _doubts(self, change: Tensor, old: Tensor, new: Tensor, figures: dict[str, float]) -> list[str]:
        """Why this is no real gain, if it is none."""
        conflicting, worst = self._set.conflicting, self._set.groups[old.argmin()]
        if self._has_attributes and conflicting.sum() < MIN_CONFLICTING:
            return [
                f"Validation has {int(conflicting.sum())} images that conflict with the bias, and no cue was found to "
                f"make more, so no gain can be measured. Add at least {MIN_CONFLICTING} to the val split."
            ]
        rise = (new.min() - old.min()).item()
        worst_went = (
            f"The worst validation group went from {old.min():.1f}% ({worst}) "
            f"to {new.min():.1f}% ({self._set.groups[new.argmin()]})"
        )
        if rise < 0:
            return [f"{worst_went}."]
        lifts_worst = _Gain(rise, self._gain(change, worst.members).error).is_clear
        if not self._has_attributes:
            # Trading one class for another lifts the worst class too, and removes no bias.
            overall = self._gain(change, slice(None))
            is_real = lifts_worst and overall.points >= STANDARD_ERRORS * overall.error
            return (
                [] if is_real else [f"{worst_went} and all images gained {overall.points:.1f} points: no clear gain."]
            )
        if self._gain(change, conflicting & self._set.is_real).is_loss and not (lifts_worst and not worst.copies):
            return ["The real images that conflict with the bias got worse."]
        # While some groups go unchecked, a usual group may be the worst of the rest and far from the worst of all.
        if self._gain(change, conflicting).is_clear or (lifts_worst and (worst.conflicts or self._set.is_complete)):
            return []
        return [
            f"{worst_went}, and the {int(conflicting.sum())} images that conflict with the bias from "
            f"{figures['original_conflicting_accuracy']:.1f}% to {figures['conflicting_accuracy']:.1f}%: no clear gain."
        ]

    def _gain(self, change: Tensor, members: Tensor | slice) -> _Gain:
        """The mean change, with McNemar's standard error. An image and its counterfactuals count as one draw."""
        change, units = change[members], self._set.units[members]
        if not len(change):
            return _Gain(0.0, 0.0)
        return _Gain(change.mean().item(), units.bincount(change).norm().item() / len(change))

    def _weak_end(self, by_group: Tensor) -> float:
        """Ranks candidates by their weakest quarter of groups, since one small group alone is noisy."""
        accuracies, order = by_group.sort(stable=True)
        sizes = torch.tensor([len(group.members) for group in self._set.groups])[order]
        is_taken = (sizes.cumsum(0) - sizes < RANKED_IMAGES) | (torch.arange(len(sizes)) < len(sizes) / 4)
        return (accuracies[is_taken] @ sizes[is_taken].double() / sizes[is_taken].sum()).item()
