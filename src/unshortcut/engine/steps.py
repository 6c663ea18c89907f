"""The one step loop."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from unshortcut.engine.network import Gradient

Schedule = Literal["constant", "cosine", "trapezoid"]


class Diverged(ArithmeticError):
    """A step left values that are not finite. The caller rolls back."""


@dataclass(frozen=True)
class Stepper:
    lr: float
    steps: int
    optimizer: Literal["adamw", "sgd", "plain"] = "adamw"
    weight_decay: float = 0.0
    schedule: Schedule = "constant"
    betas: tuple[float, float] = (0.9, 0.999)
    # A factor on the rate for each parameter.
    scales: Sequence[float] | None = None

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
            for group in optimizer.param_groups:
                group["lr"] = self.lr * group["scale"] * self._share_of_rate(done)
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

    def _share_of_rate(self, done: int) -> float:
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * done / self.steps)) / 2
        if self.schedule == "trapezoid":
            return min(1, (done + 1) / 3, 2 * (1 - done / self.steps))
        return 1

    def _optimizer(self, parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [{"params": list(parameters), "scale": 1}]
        if self.scales:
            groups = [{"params": [each], "scale": scale} for each, scale in zip(parameters, self.scales, strict=True)]
        if self.optimizer == "adamw":
            return torch.optim.AdamW(groups, self.lr, self.betas, weight_decay=self.weight_decay, fused=True)
        momentum = 0.9 if self.optimizer == "sgd" else 0.0
        return torch.optim.SGD(groups, self.lr, momentum, weight_decay=self.weight_decay, fused=True)


def _laid_out_like(parameter: Tensor, part: Tensor) -> Tensor:
    # Fused optimizers walk raw memory, so a gradient must have its parameter's strides.
    return part if part.stride() == parameter.stride() else torch.empty_like(parameter).copy_(part)
