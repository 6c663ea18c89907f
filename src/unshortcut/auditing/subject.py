"""A model under audit, with the images that every model in that audit is measured on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.network import FrozenModel
from unshortcut.models.classifier import Classifier, Outputs

MASK_AMOUNT = 100.0


@dataclass
class Subject:
    """Selections hold the same rows for every model, each labelled with that model's own outputs."""

    model: Classifier
    test: Images
    train: Images
    # The outputs that --class names, and others that the audited model was told to forget earlier.
    classes: list[int]
    earlier: list[int]
    attributes: list[str]
    record: dict[str, Any]
    seed: int
    # Set on the control, which is its `unmasked` twin with lower biases.
    unmasked: "Subject | None" = None

    @cached_property
    def frozen(self) -> FrozenModel:
        return self.unmasked.frozen if self.unmasked else FrozenModel(self.model, fast=False)

    @cached_property
    def test_outputs(self) -> Outputs:
        return self.outputs(self.test)

    @cached_property
    def train_logits(self) -> Tensor:
        return self._masked(self.frozen.predict(self.train))

    def outputs(self, images: Images) -> Outputs:
        features, logits = self.frozen.outputs(images)
        return Outputs(features, self._masked(logits))

    def generator(self) -> torch.Generator:
        """A fresh random sequence, the same for every model."""
        return torch.Generator().manual_seed(self.seed)

    def is_forgotten(self, images: Images) -> Tensor:
        return torch.isin(images.labels, torch.tensor(self.classes, dtype=torch.long))

    def is_retained(self, images: Images) -> Tensor:
        return ~torch.isin(images.labels, torch.tensor(self.classes + self.earlier, dtype=torch.long))

    def control(self) -> "Subject | None":
        """This model under `mask-logit`: what hiding a class looks like."""
        if not (self.model.head and self.model.head.has_bias):
            return None
        masked = self.model.copy()
        masked.linear_head.lower(self.classes, MASK_AMOUNT)
        return replace(self, model=masked, record={}, unmasked=self)

    def _masked(self, logits: Tensor) -> Tensor:
        if self.unmasked is None or not len(logits):
            return logits
        logits = logits.clone()
        logits[:, self.classes] -= MASK_AMOUNT
        return logits
