"""An image-text model as a classifier: the image tower, scored against one prompt for each class."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Prompts(nn.Module):
    """The prompts' embeddings, as (wording, class, width). They are no weights: the text tower never changes."""

    embeddings: Tensor

    def __init__(self, embeddings: Tensor, scale: float, bias: float) -> None:
        super().__init__()
        self.register_buffer("embeddings", F.normalize(embeddings, dim=-1), persistent=False)
        self.scale, self.bias = scale, bias
        self._favoured: list[int] = []

    def forward(self, features: Tensor) -> Tensor:
        # Logits are small differences between large products, which bfloat16 would round away.
        with torch.autocast(features.device.type, enabled=False):
            logits = self.scale * torch.einsum("id,wcd->iwc", features, self.embeddings) + self.bias
        if not self._favoured:
            return logits[:, 0]
        best = logits.log_softmax(2)[:, :, self._favoured].amax(2).argmax(1)
        return logits[torch.arange(len(logits)), best]

    @contextmanager
    def favouring(self, classes: Sequence[int]) -> Iterator[None]:
        """Score each image under the wording that suits these classes best, and not under the first."""
        self._favoured = list(classes)
        try:
            yield
        finally:
            self._favoured = []


class Prompted(nn.Module):
    """`tower` is the transformers model without its text side, and has that model's keys."""

    def __init__(self, whole: Any, prompts: Prompts) -> None:
        super().__init__()
        self.tower = copy.copy(whole)
        self.tower._modules = {name: part for name, part in whole._modules.items() if not name.startswith("text")}
        self.tower._parameters = {}
        self.prompts = prompts

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.prompts(F.normalize(embedding_of(self.tower.get_image_features(pixel_values)).float(), dim=-1))


def embedding_of(output: Any) -> Tensor:
    return getattr(output, "pooler_output", output)
