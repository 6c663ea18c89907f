"""The goal of `debias`: a better worst group on validation data, above a floor on accuracy."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from unshortcut.datasets.cues import Cue
from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goal import Check
from unshortcut.engine.network import Predict
from unshortcut.progress import Notes

MAX_ACCURACY_DROP = 10.0
MIN_GROUP_SIZE = 5
WORST_IMAGES = 30
SCORED_IMAGES = 1200


class GroupGoal:
    """Each attribute's groups are scored apart, and the worst of all counts. Without any, classes are."""

    check_every = 10

    def __init__(
        self,
        val: Images,
        columns: Sequence[str],
        cues: Sequence[Cue],
        generator: torch.Generator,
        notes: Notes,
    ) -> None:
        strata = group_ids(val, columns)
        real = val.sample_each(strata, max(20, SCORED_IMAGES // len(strata.unique())), generator)
        real_strata = group_ids(real, columns)
        # Undoes the sampling, so that accuracy is that of the whole validation split.
        self._weights = (strata.bincount() / real_strata.bincount())[real_strata] / len(val)
        self.parts = [real]
        frames = [self._frame(real, columns)]
        for cue in cues:
            pasted = self._lacking(real, cue)
            if len(pasted):
                notes.add(f"Validation lacks images of some classes with {cue}, so the cue was pasted in.")
                self.parts.append(replace(pasted, edit=cue.paste))
                frames.append(self._frame(pasted, columns).assign(**cue.conditions))
        frame = pd.concat(frames, ignore_index=True)
        self._labels = torch.cat([part.labels for part in self.parts])
        self._groups = self._scored_groups(frame, columns, notes)
        self._before: tuple[float, float, float] | None = None

    def prepare(self, predict: Predict) -> None:
        if self._before is None:
            accuracy, by_group = self._measure(self.logits(predict))
            worst, size = self._worst(by_group)
            # The best of many candidates gains about one standard error by luck alone.
            self._before = accuracy, worst, max(1.0, math.sqrt(worst * (100 - worst) / size))

    def is_promising(self, predict: Predict) -> bool:
        return True

    def logits(self, predict: Predict) -> Tensor:
        return torch.cat([predict(part) for part in self.parts])

    def check(self, predict: Predict) -> Check:
        return self.judge(self.logits(predict))

    def judge(self, logits: Tensor) -> Check:
        """Check logits for the images of `parts`, in order."""
        assert self._before is not None
        if not logits.isfinite().all():
            return Check(-1e9, {}, ["The model's outputs are not finite. Lower lr."], collapsed=True)
        old_accuracy, old_worst, least_gain = self._before
        accuracy, by_group = self._measure(logits)
        worst, mean = self._worst(by_group)[0], by_group.mean().item()
        collapsed = old_accuracy - accuracy > MAX_ACCURACY_DROP
        missed = []
        if worst < old_worst + least_gain:
            missed.append(
                f"The worst validation group went from {old_worst:.1f}% to {worst:.1f}%, which is no clear gain."
            )
        if collapsed:
            missed.append(f"Validation accuracy fell from {old_accuracy:.1f}% to {accuracy:.1f}%.")
        figures = {
            "worst_group_accuracy": worst,
            "mean_group_accuracy": mean,
            "accuracy": accuracy,
            "original_worst_group_accuracy": old_worst,
            "original_accuracy": old_accuracy,
        }
        # One small group's accuracy is noisy, so the mean over groups settles close calls.
        return Check(worst + mean - 100 * collapsed, figures, missed, collapsed=collapsed)

    def _measure(self, logits: Tensor) -> tuple[float, Tensor]:
        correct = 100 * (logits.argmax(1) == self._labels).double()
        accuracy = (correct[: len(self._weights)] * self._weights).sum().item()
        return accuracy, torch.stack([correct[members].mean() for members in self._groups])

    def _worst(self, by_group: Tensor) -> tuple[float, int]:
        """Accuracy and size of the worst group, joined by the next worst while it is too small to judge."""
        accuracies, order = by_group.sort(stable=True)
        sizes = torch.tensor([len(members) for members in self._groups])[order]
        taken = sizes * (sizes.cumsum(0) - sizes < min(WORST_IMAGES, len(self._labels) / 8))
        return (accuracies @ taken.double() / taken.sum()).item(), int(taken.sum())

    @staticmethod
    def _frame(images: Images, columns: Sequence[str]) -> pd.DataFrame:
        return images.table[list(columns)].assign(label=images.labels.numpy())

    @staticmethod
    def _lacking(real: Images, cue: Cue) -> Images:
        """The images without the cue, of classes that have too few with it."""
        carries = cue.carried_by(real)
        counts = real[carries].labels.bincount(minlength=int(real.labels.max()) + 1)
        return real[~carries & (counts[real.labels] < MIN_GROUP_SIZE)]

    @staticmethod
    def _scored_groups(frame: pd.DataFrame, columns: Sequence[str], notes: Notes) -> list[Tensor]:
        keys = [["label", column] for column in columns] or [["label"]]
        groups = [torch.tensor(members) for key in keys for members in frame.groupby(key).indices.values()]
        large = [members for members in groups if len(members) >= MIN_GROUP_SIZE]
        possible = sum(math.prod(frame[column].nunique() for column in key) for key in keys)
        if large and len(large) < possible:
            notes.add(
                f"{possible - len(large)} of {possible} groups have fewer than {MIN_GROUP_SIZE} validation "
                "images and could not be checked one by one."
            )
        small = [members for members in groups if len(members) < MIN_GROUP_SIZE]
        # The rare groups are usually the harmed ones, so together they count as one.
        pooled = [torch.cat(small)] if sum(map(len, small)) >= MIN_GROUP_SIZE else []
        return large + pooled if large else groups
