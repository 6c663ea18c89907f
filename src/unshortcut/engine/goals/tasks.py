"""The goal of `forget` for each kind of model."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.goals.classes import CLEAN_DAMAGE, HELD_OUT_LIMIT, LIMIT, ForgetGoal
from unshortcut.engine.goals.goal import NOT_FINITE, Check
from unshortcut.engine.network import FrozenModel, Predict
from unshortcut.models.classifier import Classifier
from unshortcut.models.prompted import Prompts

# Percent of a label's own images, and of the others, on which it may still fire.
FIRING_LIMIT = 2.0


def forget_goal(
    model: Classifier,
    original: FrozenModel,
    train: Images,
    val: Images,
    forgotten: list[int],
    held_out: bool,
    generator: torch.Generator,
    max_loss: float | None = None,
) -> ForgetGoal:
    # This small sample can guide a search but not enforce a tighter limit. `judged` does, on more images.
    limit = max(HELD_OUT_LIMIT if held_out else LIMIT, max_loss or 0)
    if train.task.is_multi_label:
        return LabelGoal(original.predict, train, val, forgotten, limit, generator)
    if model.prompts is not None:
        return PromptGoal(model.prompts, original.predict, train, val, forgotten, limit, generator)
    return ForgetGoal(original.predict, train, val, forgotten, limit, generator)


class PromptGoal(ForgetGoal):
    """For an image-text model, an image counts as recognised if it is under any wording of the prompts."""

    def __init__(self, prompts: Prompts, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._prompts = prompts

    def _predict_forgotten(self, predict: Predict, images: Images) -> Tensor:
        with self._prompts.favouring(self._forgotten):
            return predict(images)


class LabelGoal(ForgetGoal):
    """For a multi-label model: the labels fire on no image, and the others fire as well as before.

    The other labels are also checked on the forgotten label's images, since an image can carry both.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watched = self.to_forget + self.retain if self.checks_retain else self.to_forget
        self._truth = self._watched.truth
        self._stay = [label for label in range(self._truth.shape[1]) if label not in self._forgotten]
        self._checked = [label for label in self._watched.present if label not in self._forgotten]
        self.checks_retain = bool(self._checked)

    @cached_property
    def _before(self) -> Tensor:
        return self._original(self._watched)

    def is_promising(self, predict: Predict) -> bool:
        first = self.to_forget[: max(16, len(self.to_forget) // 4)]
        return _percent(first.task.predicts(predict(first))[:, self._forgotten].any(1)) <= FIRING_LIMIT

    def check_removal(self, predict: Predict) -> Check:
        return self._removal(predict(self._watched))

    def _removal(self, logits: Tensor) -> Check:
        if not logits.isfinite().all():
            return NOT_FINITE
        fires = self._watched.task.predicts(logits)
        own, others = (
            max(_percent(fires[self._truth[:, label] == carried, label]) for label in self._forgotten)
            for carried in (True, False)
        )
        figures, missed = {"forget_accuracy": own, "false_alarms": others}, []
        if max(own, others) > FIRING_LIMIT:
            missed.append(
                f"The label still fires, on {own:.1f}% of its validation images and on {others:.1f}% of the others. "
                "Raise lr or steps, or use the default method."
            )
        return Check(-4 * (own + others), figures, missed, own + others == 0)

    def check(self, predict: Predict) -> Check:
        logits = predict(self._watched)
        if (removal := self._removal(logits)).collapsed:
            return removal
        fires, fired = (self._watched.task.predicts(each) for each in (logits, self._before))
        figures, missed = removal.figures, removal.missed
        if self.checks_retain:
            before, after = self._balanced_accuracies(fired), self._balanced_accuracies(fires)
            figures |= {"retain_accuracy": after.mean().item(), "original_retain_accuracy": before.mean().item()}
            losses = before - after
        else:
            losses = 100 * (fires != fired)[:, self._stay].double().mean(0)
            figures["drift"] = losses.mean().item()
        # A label that stops working loses 50 points of balanced accuracy, which a mean over many would hide.
        damage, worst = losses.mean().item(), losses.max().item()
        collapsed = damage > self._limit / 2 or worst > 2 * self._limit
        if collapsed:
            missed.append(
                f"The other labels suffered: on validation images they lost {damage:.1f} points on average, "
                f"and {worst:.1f} at worst. Lower lr, or use the default method."
            )
        return Check(removal.score - damage, figures, missed, removal.finished, damage <= CLEAN_DAMAGE, collapsed)

    def _balanced_accuracies(self, fires: Tensor) -> Tensor:
        """For each checked label, the mean of the accuracies on its images and on the others."""
        right, truth = (fires == self._truth)[:, self._checked].double(), self._truth[:, self._checked]
        return 100 * torch.stack([(right * side).sum(0) / side.sum(0) for side in (truth, ~truth)]).nanmean(0)


def _percent(flags: Tensor) -> float:
    return 100 * flags.double().mean().item() if len(flags) else 0.0
