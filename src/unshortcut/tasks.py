"""How a model's logits become predictions, losses and figures.

`truth` is one output index per image, or for the multi-label task a row of 0 and 1 per image.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor


class Task(ABC):
    name: str
    is_multi_label: bool

    @abstractmethod
    def loss(self, logits: Tensor, truth: Tensor) -> Tensor:
        """The cross-entropy of each image."""

    @abstractmethod
    def divergence(self, teacher_logits: Tensor, logits: Tensor) -> Tensor:
        """KL(teacher || student) of each image."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """The log-odds of each class, for each image."""

    @abstractmethod
    def predicts(self, logits: Tensor) -> Tensor:
        """Whether each class is predicted, for each image."""

    @abstractmethod
    def correct(self, logits: Tensor, truth: Tensor) -> Tensor:
        """Whether each image's prediction is wholly right."""


class SingleLabel(Task):
    """The highest logit wins. A model with one logit z is seen as having two, [0, z]."""

    name, is_multi_label = "single-label", False

    def loss(self, logits: Tensor, truth: Tensor) -> Tensor:
        return F.cross_entropy(logits, truth, reduction="none")

    def divergence(self, teacher_logits: Tensor, logits: Tensor) -> Tensor:
        return F.kl_div(logits.log_softmax(1), teacher_logits.softmax(1), reduction="none").sum(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def scores(self, logits: Tensor) -> Tensor:
        # Sums from each end, since taking a class's share out of the total loses it to rounding.
        before, after = (
            F.pad(side.logcumsumexp(1)[:, :-1], (1, 0), value=-torch.inf) for side in (logits, logits.flip(1))
        )
        return logits - torch.logaddexp(before, after.flip(1))

    def predicts(self, logits: Tensor) -> Tensor:
        return F.one_hot(logits.argmax(1), logits.shape[1]).bool()

    def correct(self, logits: Tensor, truth: Tensor) -> Tensor:
        return logits.argmax(1) == truth


class MultiLabel(Task):
    """Each label fires by itself, when its probability is over one half. Losses are means over the labels."""

    name, is_multi_label = "multi-label", True

    def loss(self, logits: Tensor, truth: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, truth.to(logits), reduction="none").mean(1)

    def divergence(self, teacher_logits: Tensor, logits: Tensor) -> Tensor:
        taught = teacher_logits.sigmoid()
        return self.loss(logits, taught) - self.loss(teacher_logits, taught)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def predicts(self, logits: Tensor) -> Tensor:
        return logits > 0

    def correct(self, logits: Tensor, truth: Tensor) -> Tensor:
        return (self.predicts(logits) == truth.bool()).all(1)


SINGLE_LABEL, MULTI_LABEL = SingleLabel(), MultiLabel()
