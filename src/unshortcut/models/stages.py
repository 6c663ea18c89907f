"""Cutting a model in two, so that its frozen early layers need to run only once per image."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut.models.classifier import WEIGHT_LAYERS, Classifier, Outputs, is_close


class _Reached(Exception):
    """Ends a forward pass at the cut, carrying the activations."""


@dataclass(frozen=True)
class Cut:
    """Everything after the start of `block` depends on the image only through that block's input.

    Without a block, the cut lies at the image and the whole model comes after it.
    """

    model: Classifier
    block: nn.Module | None = None

    @torch.no_grad()
    def before(self, inputs: Tensor, *, fast: bool = False) -> Tensor:
        if self.block is None:
            return inputs

        def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
            raise _Reached(args[0])

        with self.block.register_forward_pre_hook(stop):
            try:
                self.model(inputs, fast=fast)
            except _Reached as reached:
                return reached.args[0]
        raise RuntimeError("The block at the cut did not run.")

    def after(self, activations: Tensor, *, fast: bool = False) -> Outputs:
        if self.block is None:
            return self.model(activations, fast=fast)
        # An arbitrary forward() cannot be entered halfway, so one image runs the early layers
        # and the activations take its place at the cut. The copy is for blocks that work in place.
        activations = self.model.laid_out(activations).clone()
        with self.block.register_forward_pre_hook(lambda _, args: (activations, *args[1:])):
            return self.model(self.model.example[:1], fast=fast)

    def later_modules(self) -> list[nn.Module]:
        order = list(self.model.calls)
        return order[order.index(self.block) :] if self.block is not None else order

    def later_parameters(self) -> list[nn.Parameter]:
        if self.block is None:
            return self.model.parameters()
        later = self.later_modules()
        earlier = {id(p) for m in set(self.model.calls) - set(later) for p in m.parameters(recurse=False)}
        unique = {id(parameter): parameter for module in later for parameter in module.parameters()}
        return [parameter for key, parameter in unique.items() if key not in earlier]


def cut_at(model: Classifier, share: float) -> Cut:
    """The sound cut that leaves closest to `share` of the layers, the head aside, after it."""
    head = model.head.layers if model.head else ()
    body = [layer for layer in model.weight_layers if layer not in head]
    if share >= 1 or not body:
        return Cut(model)
    remaining, starts = len(body), []
    for module, calls in model.calls.items():
        has_weights = any(isinstance(part, WEIGHT_LAYERS) for part in module.modules())
        if calls == 1 and has_weights and 0 < remaining < len(body):
            starts.append((abs(remaining / len(body) - share), module))
        remaining -= any(module is layer for layer in body)
    with torch.no_grad():
        expected = model(model.example).logits
        cuts = (Cut(model, block) for _, block in sorted(starts, key=lambda start: start[0]))
        return next((cut for cut in cuts if _is_sound(cut, expected)), Cut(model))


def _is_sound(cut: Cut, expected: Tensor) -> bool:
    """A cut inside a residual block fails this: the skip connection carries the stand-in image."""
    example = cut.model.example
    try:
        activations = cut.before(example)
        if not isinstance(activations, Tensor) or len(activations) != len(example):
            return False
        return is_close(cut.after(activations).logits, expected)
    except (RuntimeError, IndexError, ValueError):
        return False
