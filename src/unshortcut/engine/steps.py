"""The one step loop."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from timm.scheduler import CosineLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import Tensor
from torch.optim import Optimizer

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
    # A learning-rate multiplier for each parameter.
    scales: Sequence[float] | None = None
    # The warm-up steps of a cosine schedule.
    warmup: int = 0
    # Checking for NaN after every step forces a device sync. If this is off, the caller must check.
    watches: bool = True

    def descend(
        self,
        parameters: Sequence[Tensor],
        gradients: Iterable[Gradient],
        mask: Sequence[Tensor] | None = None,
        optimizer: Optimizer | None = None,
        first: int = 0,
    ) -> Iterator[int]:
        """Step against each gradient and yield the number of steps so far. Only entries in `mask` move.

        To go on with a run, pass its `optimizer`, and as `first` the steps that it has taken.
        """
        optimizer = optimizer or self.optimizer_for(parameters)
        scheduler = self._scheduler(optimizer)
        # With no gradient and a new optimizer, only weight decay could move a masked entry.
        kept = [parameter.detach().clone() for parameter in parameters] if mask and self.weight_decay else []
        for done, gradient in enumerate(islice(gradients, self.steps - first), first):
            scheduler.step(done)
            with torch.no_grad():
                for index, (parameter, part) in enumerate(zip(parameters, gradient, strict=True)):
                    parameter.grad = _laid_out_like(parameter, part * mask[index] if mask else part)
                optimizer.step()
                optimizer.zero_grad()
                for parameter, old, free in zip(parameters, kept, mask or (), strict=False):
                    parameter.copy_(parameter.where(free, old))
                if self.watches and not torch.stack([parameter.sum() for parameter in parameters]).isfinite().all():
                    raise Diverged
            yield done + 1

    def optimizer_for(self, parameters: Sequence[Tensor]) -> Optimizer:
        by_scale: dict[float, list[Tensor]] = {}
        for parameter, scale in zip(parameters, self.scales or [1.0] * len(parameters), strict=True):
            by_scale.setdefault(scale, []).append(parameter)
        groups: list[dict[str, Any]] = [{"params": each, "lr_scale": scale} for scale, each in by_scale.items()]
        if self.optimizer == "adamw":
            return torch.optim.AdamW(groups, self.lr, self.betas, weight_decay=self.weight_decay, fused=True)
        momentum = 0.9 if self.optimizer == "sgd" else 0.0
        return torch.optim.SGD(groups, self.lr, momentum, weight_decay=self.weight_decay, fused=True)

    def _scheduler(self, optimizer: Optimizer) -> Scheduler:
        if self.schedule == "cosine":
            length, start = max(self.steps - self.warmup, 1), self.lr / (self.warmup + 1)
            return CosineLRScheduler(optimizer, length, warmup_t=self.warmup, warmup_lr_init=start, warmup_prefix=True)
        return _Plateau(optimizer, self.steps if self.schedule == "trapezoid" else None)


class _Plateau(Scheduler):
    """A constant learning rate. Given `steps`, it warms up for three and decays over the second half."""

    def __init__(self, optimizer: Optimizer, steps: int | None) -> None:
        super().__init__(optimizer, "lr")
        self._steps = steps

    def _get_lr(self, t: int) -> list[float]:
        share = min(1, (t + 1) / 3, 2 * (1 - t / self._steps)) if self._steps else 1
        return [share * rate for rate in self.base_values]


def _laid_out_like(parameter: Tensor, part: Tensor) -> Tensor:
    # Fused optimizers walk raw memory, so a gradient must have its parameter's strides.
    return part if part.stride() == parameter.stride() else torch.empty_like(parameter).copy_(part)
