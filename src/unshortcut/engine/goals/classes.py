"""The goal of `forget`: the classes are no longer predicted, and the others are unharmed."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import NOT_FINITE, Check
from unshortcut.engine.goals.stand_ins import CLEAN_DRIFT, disguised, drift
from unshortcut.engine.network import Predict

# The goal: percent of the class still recognised, and points of retain accuracy lost.
LIMIT = 10.0
# Images held out of train may have trained the original, which hides damage on them.
HELD_OUT_LIMIT = 5.0
CLEAN_DAMAGE = 1.5
FORGET_IMAGES = 64
RETAIN_IMAGES = 192
STAND_INS = 48
# How far the class's logit should trail the winner's.
MARGIN = 1.5
COLLAPSE_RATIO = 50


class ForgetGoal:
    check_every = 1
    accuracy_key = "retain_accuracy"

    def __init__(
        self,
        original: Predict,
        train: Images,
        val: Images,
        forgotten: list[int],
        limit: float,
        generator: torch.Generator,
    ) -> None:
        self._original, self._forgotten = original, forgotten
        self._limit = limit
        forget_val, forget_train = val.of_classes(forgotten), train.of_classes(forgotten)
        self.to_forget = _topped_up(forget_val, forget_train, FORGET_IMAGES, generator)
        self.retain = _topped_up(val - forget_val, train - forget_train, RETAIN_IMAGES, generator, least=32)
        self.checks_retain = len(self.retain) > 0
        if not self.checks_retain:
            self.retain = disguised(self.to_forget[:STAND_INS])

    @cached_property
    def _before(self) -> Tensor:
        return self._original(self.retain)

    def is_promising(self, predict: Predict) -> bool:
        # Most checks can fail early, on the first few images.
        first = self.to_forget[: max(16, len(self.to_forget) // 4)]
        return _accuracy(self._predict_forgotten(predict, first), first.labels) <= LIMIT

    def check_removal(self, predict: Predict) -> Check:
        """The half of the goal that concerns the forgotten classes."""
        return self._removal(self._predict_forgotten(predict, self.to_forget))

    def _removal(self, logits: Tensor) -> Check:
        if not logits.isfinite().all():
            return NOT_FINITE
        labels = self.to_forget.labels
        remembered = max(_accuracy(logits[labels == label], label) for label in labels.unique())
        still_there = (
            f"The class is still there: {remembered:.1f}% of its validation images are recognised. "
            "Raise lr or steps, or try another method."
        )
        return Check(-remembered, {"forget_accuracy": remembered}, [still_there] if remembered > LIMIT else [])

    def check(self, predict: Predict) -> Check:
        forget_logits, logits = self._predict_forgotten(predict, self.to_forget), predict(self.retain)
        removal = self._removal(forget_logits)
        if removal.collapsed or not logits.isfinite().all():
            return NOT_FINITE
        figures, missed, remembered = removal.figures, removal.missed, removal.figures["forget_accuracy"]
        if self.checks_retain:
            labels = self.retain.labels
            before, after = _accuracy(self._before, labels), _accuracy(logits, labels)
            figures |= {"retain_accuracy": after, "original_retain_accuracy": before}
            # Confidence falls before accuracy does, so it separates candidates that accuracy ties.
            damage = (before - after + self._confidence(self._before) - self._confidence(logits)) / 2
            collapsed = before - after > self._limit
            if collapsed:
                missed.append(
                    f"The other classes suffered: their validation accuracy fell from {before:.1f}% to "
                    f"{after:.1f}%, and {self._limit:g} points are allowed. "
                    "Lower lr, raise --max-loss, or try another method."
                )
        else:
            damage = figures["drift"] = drift(self._before, logits, self._forgotten)
            # Drift cannot tell damage from forgetting, but it does show exploding or constant outputs.
            ratio = _spread(logits) / max(_spread(self._before), 1e-12)
            collapsed = len(logits) > 1 and not 1 / COLLAPSE_RATIO < ratio < COLLAPSE_RATIO
            if collapsed:
                missed.append("The model's outputs exploded or stopped depending on the image. Lower lr.")
        clean = damage <= (CLEAN_DAMAGE if self.checks_retain else CLEAN_DRIFT)
        # Trade forget accuracy against damage: a few errors on validation mean more on test.
        score = -damage - remembered - 3 * max(remembered - 2, 0)
        finished = remembered <= 1
        if not self.checks_retain:
            # Without a margin, the search stops at the decision boundary, where outliers are still recognised.
            boosted = forget_logits + MARGIN * F.one_hot(self.to_forget.labels, forget_logits.shape[1])
            near = _accuracy(boosted, self.to_forget.labels)
            score, finished = score - near, finished and near <= LIMIT
        return Check(score, figures, missed, finished, clean, collapsed)

    def _predict_forgotten(self, predict: Predict, images: Images) -> Tensor:
        return predict(images)

    def _confidence(self, logits: Tensor) -> float:
        return 100 * logits.softmax(1).gather(1, self.retain.labels[:, None]).mean().item()


def _topped_up(val: Images, train: Images, count: int, generator: torch.Generator, least: int | None = None) -> Images:
    """Up to `count` validation images, joined by training images where they are too few to tell."""
    chosen = val.sample_evenly(val.labels, count, generator)
    if least is not None:
        return chosen + train.sample_evenly(train.labels, max(least - len(chosen), 0), generator)
    # Every class must be checked, even one with no validation image.
    unseen = train - train.of_classes(chosen.present)
    chosen += unseen.sample_each(unseen.labels, count // 4, generator)
    rest = train - chosen
    return chosen + rest.sample_evenly(rest.labels, max(count - len(chosen), 0), generator)


def _spread(logits: Tensor) -> float:
    return logits.double().std(0, correction=0).mean().item()


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * (logits.argmax(1) == labels).double().mean().item()
