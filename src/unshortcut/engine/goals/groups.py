"""The goal of `debias`: a gain on validation images that luck does not explain, at a bearable cost."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.stats import binom, fisher_exact
from torch import Tensor

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cues import Cue
from unshortcut.datasets.groups import conflicts
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import NOT_FINITE, Check
from unshortcut.engine.goals.validation import ENOUGH_IMAGES, MIN_GROUP_SIZE, SCORED_IMAGES, ValidationSet
from unshortcut.engine.network import Predict

Evidence = Literal["real", "edited", "none"]

SMALL_GROUPS = caveat("groups-too-small")

MAX_ACCURACY_DROP = 10.0
MIN_GAIN = 5.0
# Of a one-sided sign test: for a result that validation did not choose, and for the best of many settings.
SIGNIFICANCE, SEARCHED_SIGNIFICANCE = 0.05, 0.006
# With this many mistakes on real conflicting images, or this share, a true repair must show on them.
TELLING_MISTAKES, TELLING_SHARE = 10, 0.25
# A result must mend this share of what an exact or a named cue cost the original. Real images must mend this share of
# what copies do.
MIN_RECOVERY = 1 / 3
# A result's merit is the sum of two accuracies.
MAX_MERIT = 200.0


@dataclass(frozen=True)
class GroupCheck(Check):
    """`details` names the groups behind the figures, and `claim` holds the record's `evidence` and `gain`."""

    details: dict[str, Any] = field(default_factory=dict)
    claim: dict[str, Any] = field(default_factory=dict)


class Gain(NamedTuple):
    """How some images fared: each one's 1 or 0 before and after. Those with the same `unit` are one draw."""

    before: Tensor
    after: Tensor
    units: Tensor

    @property
    def points(self) -> float:
        return 100 * (self.after - self.before).sum().item() / max(len(self.before), 1)

    @property
    def mended_share(self) -> float:
        return (self.after - self.before).sum().item() / max((1 - self.before).sum().item(), 1)

    def is_clear(self, significance: float, least: float = MIN_GAIN) -> bool:
        return self.points >= least and p_value(self) < significance

    @property
    def is_loss(self) -> bool:
        return Gain(self.after, self.before, self.units).is_clear(SIGNIFICANCE)

    @property
    def interval(self) -> list[float]:
        """At 95%. It adds one win and one loss (Bonett and Price, 2012), so a few images give a wide one."""
        changes, count = self.units.bincount(self.after - self.before), len(self.before) + 2
        centre = changes.sum().item() / count
        half = 1.96 * math.sqrt(max(changes.square().sum().item() + 2 - count * centre**2, 0)) / count
        return [100 * max(centre - half, -1), 100 * min(centre + half, 1)]

    @property
    def described(self) -> dict[str, Any]:
        accuracies = {"before": 100 * self.before.mean().item(), "after": 100 * self.after.mean().item()}
        return {"count": len(self.before), **accuracies, "points": self.points, "interval": self.interval}

    def __str__(self) -> str:
        return f"went from {100 * self.before.mean():.1f}% to {100 * self.after.mean():.1f}%"


def p_value(*gains: Gain) -> float:
    """The chance of so large a sum of these gains if every change were a coin toss. For one, this is the sign test."""
    sums, chances, seen = np.zeros(1), np.ones(1), 0.0
    for gain in gains:
        signs, count = gain.units.bincount(gain.after - gain.before).sign(), max(len(gain.before), 1)
        wins = np.arange((tosses := int(signs.abs().sum())) + 1)
        sums = np.add.outer(sums, (2 * wins - tosses) / count).ravel()
        chances = np.outer(chances, binom.pmf(wins, tosses, 0.5)).ravel()
        seen += signs.sum().item() / count
    return float(chances[sums >= seen - 1e-9].sum())


def is_telling(right: Tensor) -> bool:
    return bool((~right).sum() >= min(TELLING_MISTAKES, max(TELLING_SHARE * len(right), 2)))


def lags(right: Tensor, is_conflicting: Tensor) -> bool:
    """Whether a model errs at least twice as often on the conflicting images, and luck does not explain it."""
    (wrong, count), (others_wrong, others) = (
        (int((side & ~right).sum()), int(side.sum())) for side in (is_conflicting, ~is_conflicting)
    )
    table = [[wrong, count - wrong], [others_wrong, others - others_wrong]]
    return wrong * others >= 2 * others_wrong * count and fisher_exact(table, alternative="greater")[1] < SIGNIFICANCE


class GroupGoal:
    """Each attribute's groups are scored apart, on real images. Without any attribute, classes are."""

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
        self._set = ValidationSet.sampled(train, val, columns, cues, generator)
        if small := self._set.small_groups:
            notes.add(
                SMALL_GROUPS,
                f"{small} of {len(self._set.possible)} groups have fewer than {MIN_GROUP_SIZE} validation images. The "
                "worst group's figure is rough, and leaves out any group that has none.",
            )
        known = train.of_classes(val.present)
        # The train images that cross-validation can add to the evidence.
        self.conflicting_train = known[conflicts(train, known, columns)].sample(
            SCORED_IMAGES, torch.Generator().manual_seed(generator.initial_seed())
        )
        self._has_attributes = bool(columns)
        self.parts, self.wanted = self._set.parts, self._set.wanted
        self._original = original

    @cached_property
    def _before(self) -> Tensor:
        return self._hits(self.logits(self._original))

    @property
    def fails_on_real(self) -> bool:
        """Whether the original is wrong on enough real conflicting images for a repair to show on them."""
        return is_telling(self._before[self._set.conflicting] > 0)

    @property
    def may_lag(self) -> bool:
        """False where val shows that the original does about as well on the conflicting images as on the others."""
        right, is_conflicting = (each[self._set.is_real] for each in (self._before > 0, self._set.conflicting))
        if int(is_conflicting.sum()) < MIN_GROUP_SIZE:
            return not (is_conflicting.any() and right[is_conflicting].all())
        return lags(right, is_conflicting)

    def is_promising(self, predict: Predict) -> bool:
        return True

    def logits(self, predict: Predict) -> Tensor:
        return torch.cat([predict(part) for part in self.parts])

    def check(self, predict: Predict, significance: float = SEARCHED_SIGNIFICANCE) -> Check:
        return self.judge(self.logits(predict), significance)

    def judge(self, logits: Tensor, significance: float = SEARCHED_SIGNIFICANCE) -> Check:
        """Check logits for the images of `parts`, in order."""
        if not logits.isfinite().all():
            return NOT_FINITE
        before, after, groups = self._before, self._hits(logits), self._set.groups
        old, new = (100 * torch.stack([hits[group.members].mean() for group in groups]) for hits in (before, after))
        figures = self._figures(after, new) | {f"original_{k}": v for k, v in self._figures(before, old).items()}
        evidence, gain, missed = self._evidence(after, old, new, significance)
        missed += self._victims(after, old, new) + self._still_followed(after)
        # Validation that shares the bias rewards the shortcut, so a fall there is fair if the groups gain as much.
        fall, copies = _fall(figures), self._gain(after, ~self._set.is_real)
        mean_gain, conflicting = (new - old).mean().item(), self._gain(after, self._set.conflicting)
        is_fair_trade = mean_gain > 0 and conflicting.points > fall
        collapsed = fall > MAX_ACCURACY_DROP + max(mean_gain, copies.points / 2, 0) and not is_fair_trade
        if collapsed:
            missed.append(
                f"Validation accuracy fell from {figures['original_accuracy']:.1f}% to {figures['accuracy']:.1f}%."
            )
        rows = [
            group.described | {"accuracy": accuracy, "original_accuracy": original}
            for group, accuracy, original in zip(groups, new.tolist(), old.tolist(), strict=True)
        ]
        details = {"worst_group": rows[new.argmin()], "original_worst_group": rows[old.argmin()], "groups": rows}
        claim = (
            {"evidence": "none", "gain": None} if missed or not gain else {"evidence": evidence, "gain": gain.described}
        )
        # Real images outrank copies, which flatter the methods that trained on such, and a collapse ranks last.
        merit = figures["accuracy"] + figures["edited_accuracy"] if evidence == "edited" else self._merit(new)
        score = merit - MAX_MERIT * ((evidence == "edited") + 2 * collapsed)
        # Copies need not be easier than real images, so it is their lag behind those that must halve.
        lag = figures["original_accuracy"] - figures.get("original_edited_accuracy", 0)
        finished = not missed and (evidence == "real" or copies.points >= lag / 2)
        return GroupCheck(score, figures, missed, finished, collapsed=collapsed, details=details, claim=claim)

    def judge_pooled(self, logits: Tensor, before: Tensor, after: Tensor) -> Check:
        """Like `judge`, on `conflicting_train` too. `before` and `after` are logits for those, from fits without them.

        The original has learned them, so `before` is from the same remedy without groups. That may be better or worse
        than the original, so val must not contradict it, and a clear gain on val stands by itself.
        """
        alone, count = self.judge(logits, SIGNIFICANCE), len(self.parts[0])
        if not (isinstance(alone, GroupCheck) and before.isfinite().all() and after.isfinite().all()):
            return alone
        pool = self._on(self._set.with_real(self.conflicting_train))
        learned = (before.argmax(1) == self.conflicting_train.labels).double()
        pool._before = torch.cat([self._before[:count], learned, self._before[count:]])
        pooled = pool.judge(torch.cat([logits[:count], after, logits[count:]]), SIGNIFICANCE)
        assert isinstance(pooled, GroupCheck)
        if alone.claim["evidence"] == "real" and pooled.claim["evidence"] != "real":
            return alone
        missed, claim = list(pooled.missed), pooled.claim
        if claim["evidence"] == "real":
            claim = claim | {"gain": claim["gain"] | {"cross_validated": True}}
            in_val = self._gain(self._hits(logits), self._set.conflicting)
            # Among so few, one image is luck.
            if (in_val.before - in_val.after).sum() > 1:
                missed.append(f"The {len(in_val.before)} val images that conflict with the bias {in_val}.")
                claim = {"evidence": "none", "gain": None}
        finished = pooled.finished and not missed
        return replace(
            pooled, figures=alone.figures, missed=missed, finished=finished, claim=claim, details=alone.details
        )

    def measured(self, original: Predict, predict: Predict) -> Check:
        """A check on every val image and no copy, for the figures that are reported."""
        goal = self._on(self._set.whole())
        goal._before = goal._hits(goal.logits(original))
        return goal.check(predict)

    def _on(self, images: ValidationSet) -> "GroupGoal":
        goal = copy.copy(self)
        goal._set, goal.parts = images, images.parts
        return goal

    def _hits(self, logits: Tensor) -> Tensor:
        return (logits.argmax(1) == self._set.labels).double()

    def _gain(self, after: Tensor, members: Tensor) -> Gain:
        return Gain(self._before[members], after[members], self._set.units[members])

    def _figures(self, hits: Tensor, by_group: Tensor) -> dict[str, float]:
        figures = {"worst_group_accuracy": by_group.min(), "mean_group_accuracy": by_group.mean()}
        figures["accuracy"] = 100 * hits @ self._set.weights
        for name, members in (("conflicting", self._set.conflicting), ("edited", ~self._set.is_real)):
            if members.any():
                figures[f"{name}_accuracy"] = 100 * hits[members].mean()
        return {name: value.item() for name, value in figures.items()}

    def _evidence(
        self, after: Tensor, old: Tensor, new: Tensor, significance: float
    ) -> tuple[Evidence, Gain | None, list[str]]:
        """What shows a gain, or else why nothing does."""
        worst = self._set.groups[old.argmin()]
        real, copies, weakest = (
            self._gain(after, each) for each in (self._set.conflicting, ~self._set.is_real, worst.members)
        )
        lifts_worst = weakest.is_clear(SEARCHED_SIGNIFICANCE) and new.min() - old.min() >= MIN_GAIN
        others = self._gain(after, self._set.is_real & ~self._set.conflicting)
        if self._has_attributes:
            # Estimated groups miss some conflicting images, so a gain on the others counts too, and so does a loss.
            if real.points - max(others.points, 0) >= MIN_GAIN and p_value(real, others) < significance:
                return "real", real, []
            # While some groups go unchecked, a usual group may be the worst of the rest and far from the worst of all.
            if lifts_worst and (worst.conflicts or not self._set.small_groups):
                return "real", weakest, []
            seen = "Validation has no real image that conflicts with the bias"
            if len(real.before):
                seen = f"The {len(real.before)} real images that conflict with the bias {real}, and the others {others}"
        else:
            # Trading one class for another lifts the worst class too, and removes no bias.
            if lifts_worst and others.is_clear(SEARCHED_SIGNIFICANCE, least=0):
                return "real", others, []
            seen = f"The worst class ({worst}) {weakest}, and all images {others}"
        if not len(copies.before):
            return "none", None, [f"{seen}: no clear gain."]
        # A cue that misleads one class of many costs few points in all.
        if not copies.is_clear(SEARCHED_SIGNIFICANCE, least=0 if self._set.required else MIN_GAIN):
            return "none", None, [f"{seen}. Edited copies {copies}: no clear gain."]
        # Could the real mistakes have been mended at the copies' rate, with one image allowed for luck?
        mended, mistakes = (real.after - real.before).sum().item(), (1 - real.before).sum().item()
        is_behind = binom.cdf(mended + 1, mistakes, copies.mended_share) < SIGNIFICANCE
        if is_behind and real.mended_share < MIN_RECOVERY * copies.mended_share:
            return "none", None, [f"{seen}. That does not bear out the edited copies, which {copies}."]
        return "edited", copies, []

    def _still_followed(self, after: Tensor) -> list[str]:
        """Exact or named cues whose copies the original failed on, and the result too."""
        cues, labels, is_real = self._set.required, self._set.labels, self._set.is_real
        if not cues:
            return []
        # All copies together, then each cue and each class. Those have few, and get the benefit of the doubt.
        together = torch.stack([members for _, members in cues]).any(0)
        parts = [(" and ".join(name for name, _ in cues), together, is_real)]
        parts += [(name, members, is_real) for name, members in cues]
        parts += [
            (f"{name}, in one class,", members & (labels == label), is_real & (labels == label))
            for name, members in cues
            for label in labels[members & (self._before == 0)].unique()
        ]
        for name, members, unedited in parts:
            gain, usual = self._gain(after, members), min(self._before[each].mean() for each in (is_real, unedited))
            points, cost = gain.points if members is together else gain.interval[1], 100 * (usual - gain.before.mean())
            if cost >= MAX_ACCURACY_DROP and points < MIN_RECOVERY * cost:
                return [f"The copies for {name} {gain}, so the model still follows it."]
        return []

    def _victims(self, after: Tensor, old: Tensor, new: Tensor) -> list[str]:
        """A group that clearly fell, to below where the original's worst stood."""
        copies = self._before[~self._set.is_real]
        floor = min(old.min().item(), 100 * copies.mean().item() if len(copies) else 100)
        return [
            f"One group ({group}) {gain}, below the original's worst."
            for group, accuracy in zip(self._set.groups, new, strict=True)
            if accuracy < floor
            and len(group.members) >= MIN_GROUP_SIZE
            and (gain := self._gain(after, group.members)).is_loss
        ][:1]

    def _merit(self, by_group: Tensor) -> float:
        """The weakest quarter of the groups plus their mean. A small group is noisy, and counts for less."""
        accuracies, order = by_group.sort(stable=True)
        sizes = (
            torch.tensor([len(group.members) for group in self._set.groups])[order].clamp(max=ENOUGH_IMAGES).double()
        )
        is_weak = (sizes.cumsum(0) - sizes < ENOUGH_IMAGES) | (torch.arange(len(sizes)) < len(sizes) / 4)
        return sum((accuracies @ weights / weights.sum()).item() for weights in (sizes * is_weak, sizes))


def _fall(figures: dict[str, float]) -> float:
    return figures["original_accuracy"] - figures["accuracy"]
