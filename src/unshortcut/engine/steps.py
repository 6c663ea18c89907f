"""The one step loop."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from unshortcut.engine.network import Gradient


class Diverged(ArithmeticError):
    """A step left values that are not finite. The caller rolls back."""


@dataclass(frozen=True)
class Stepper:
    lr: float
    steps: int
    optimizer: Literal["adamw", "sgd", "plain"] = "adamw"
    weight_decay: float = 0.0
    cosine: bool = False

    def descend(
        self,
        parameters: Sequence[Tensor],
        gradients: Iterable[Gradient],
        mask: Sequence[Tensor] | None = None,
    ) -> Iterator[int]:
        """Step against each gradient and yield the number of steps so far. Only entries in `mask` move."""
        optimizer = self._optimizer(parameters)
        # With no gradient and a fresh optimizer, only weight decay could move a masked entry.
        kept = [parameter.detach().clone() for parameter in parameters] if mask and self.weight_decay else []
        for done, gradient in enumerate(islice(gradients, self.steps)):
            if self.cosine:
                optimizer.param_groups[0]["lr"] = self.lr * (1 + math.cos(math.pi * done / self.steps)) / 2
            with torch.no_grad():
                for index, (parameter, part) in enumerate(zip(parameters, gradient, strict=True)):
                    parameter.grad = _laid_out_like(parameter, part * mask[index] if mask else part)
                optimizer.step()
                optimizer.zero_grad()
                for parameter, old, free in zip(parameters, kept, mask or (), strict=False):
                    parameter.copy_(parameter.where(free, old))
                if not torch.stack([parameter.sum() for parameter in parameters]).isfinite().all():
                    raise Diverged
            yield done + 1

    def _optimizer(self, parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
        if self.optimizer == "adamw":
            return torch.optim.AdamW(parameters, self.lr, weight_decay=self.weight_decay, fused=True)
        momentum = 0.9 if self.optimizer == "sgd" else 0.0
        return torch.optim.SGD(parameters, self.lr, momentum, weight_decay=self.weight_decay, fused=True)


def _laid_out_like(parameter: Tensor, part: Tensor) -> Tensor:
    # Fused optimizers walk raw memory, so a gradient must have its parameter's strides.
    return part if part.stride() == parameter.stride() else torch.empty_like(parameter).copy_(part)
