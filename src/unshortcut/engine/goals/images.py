"""The goal of forgetting images: the model is as sure of them as of unseen ones, and as accurate as before."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import NOT_FINITE, Check
from unshortcut.engine.network import Predict
from unshortcut.metrics.detection import auc, chance_error, matching_weights

AUC_LIMIT = 0.05
LEAST_IMAGES = 20
# Points of validation accuracy that may be lost, and that count as no loss.
LIMIT, CLEAN_DAMAGE = 5.0, 2.0
FORGET_IMAGES, UNSEEN_IMAGES, ACCURACY_IMAGES = 256, 256, 400


def margins(logits: Tensor, images: Images) -> Tensor:
    """The log-odds of each image's own class."""
    return images.task.scores(logits.double()).gather(1, images.labels[:, None])[:, 0]


class ImageGoal:
    """`unseen` are validation images that no weight was fitted on. An exact method is only checked for accuracy."""

    check_every = 1
    accuracy_key = "accuracy"

    def __init__(
        self,
        original: Predict,
        to_forget: Images,
        retain: Images,
        val: Images,
        unseen: Images,
        generator: torch.Generator,
        *,
        is_exact: bool,
        max_loss: float | None = None,
    ) -> None:
        self._original, self.is_exact = original, is_exact
        self._limit = max(LIMIT, max_loss or 0)
        self.checks_retain = len(val) > 0
        self._scored = (val if len(val) else retain).sample(ACCURACY_IMAGES, generator)
        self._forget = to_forget.sample(FORGET_IMAGES, generator)
        same_classes = unseen.of_classes(to_forget.present)
        self._unseen = same_classes.sample(UNSEEN_IMAGES, generator)
        self._has_unseen = len(self._unseen) >= LEAST_IMAGES and same_classes.present == to_forget.present
        if not self._has_unseen:
            # Mirror images are half unseen. They can steer a search, but prove nothing.
            self._unseen = replace(self._forget, edit=lambda inputs, _: inputs.flip(-1))
        self._weights = matching_weights(self._forget.labels.numpy(), self._unseen.labels.numpy())

    @cached_property
    def _hits_before(self) -> Tensor:
        return self._hits(self._original)

    @cached_property
    def _auc_before(self) -> float:
        return self._auc(self._original)

    def is_promising(self, predict: Predict) -> bool:
        return self._auc(predict) < 0.5 + AUC_LIMIT

    def check(self, predict: Predict) -> Check:
        if (removal := self.check_removal(predict)).collapsed:
            return removal
        figures, damage, missed = self._damage(self._hits_before, self._hits(predict))
        score = removal.score - (damage if self.is_exact else max(damage, 0))
        clean = damage <= CLEAN_DAMAGE
        return Check(score, figures | removal.figures, missed + removal.missed, removal.finished, clean, bool(missed))

    def check_removal(self, predict: Predict) -> Check:
        """The half of the goal that concerns the removed images."""
        if not predict(self._forget[:8]).isfinite().all():
            return NOT_FINITE
        if self.is_exact:
            return Check(0, {}, finished=True)
        area, missed = self._auc(predict), []
        figures = {"membership_auc": area, "original_membership_auc": self._auc_before}
        if doubt := self.doubt():
            missed.append(f"It could not be measured whether the images are forgotten: {doubt}")
        elif abs(area - 0.5) > AUC_LIMIT:
            missed.append(
                f"The model is still {'more' if area > 0.5 else 'less'} sure of the images than of unseen ones: the "
                f"membership AUC is {area:.2f}, and 0.45 to 0.55 is the goal. Name its --base, or use --method retrain."
            )
        # Going on past one half only marks the images the other way.
        return Check(-200 * abs(area - 0.5), figures, missed, area <= 0.52)

    def doubt(self) -> str | None:
        """Why this check would pass a model that had forgotten nothing, if it would."""
        fix = "An exact method needs no measuring: name the model's --base, or use --method retrain."
        if len(self._forget) < LEAST_IMAGES:
            return f"that takes {LEAST_IMAGES} images or more. {fix}"
        if not self._has_unseen:
            return f"that takes {LEAST_IMAGES} val rows of their classes that the model never learned from. {fix}"
        if self._auc_before - 0.5 <= AUC_LIMIT + chance_error(self._weights):
            return f"even the original hardly tells them from unseen ones (AUC {self._auc_before:.2f}). {fix}"
        return None

    def _damage(self, before: Tensor, after: Tensor) -> tuple[dict[str, float], float, list[str]]:
        if not len(before):
            return {}, 0.0, []
        was, now = before.mean().item(), after.mean().item()
        damage = was - now - (before - after).std(correction=0).item() / math.sqrt(len(before))
        key, split = ("accuracy", "validation") if self.checks_retain else ("train_accuracy", "training")
        suffered = (
            f"The model suffered: its {split} accuracy fell from {was:.1f}% to {now:.1f}%. "
            "Use --method retrain, or raise --max-loss."
        )
        return {key: now, f"original_{key}": was}, damage, [suffered] if damage > self._limit else []

    def _hits(self, predict: Predict) -> Tensor:
        images = self._scored
        return 100 * images.task.correct(predict(images), images.truth).double() if len(images) else torch.zeros(0)

    def _auc(self, predict: Predict) -> float:
        sides = [margins(predict(side), side).nan_to_num().numpy() for side in (self._forget, self._unseen)]
        area = auc(sides[0], sides[1], self._weights)
        return area.value if area else 0.5
