"""A model's feature maps at several depths, as (images, channels, height, width) for any architecture."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from unshortcut.models.classifier import Classifier
from unshortcut.models.stages import cut_at
from unshortcut.models.taps import channels_first

# A class token, and perhaps a distillation token or registers.
MAX_PREFIX_TOKENS = 8
# Deep enough to tell what a patch shows, and early enough to keep its place.
PATCH_DEPTHS = (0.5, 0.75)


class FeatureMaps:
    """Each depth is the share of the layers that run before it. One at which the model has no map is left out."""

    def __init__(self, model: Classifier, depths: Sequence[float]) -> None:
        cuts = {cut.block: cut for cut in (cut_at(model, 1 - depth) for depth in sorted(depths))}
        self._cuts = [
            cut
            for block, cut in cuts.items()
            if block is not None and as_grid(block, cut.before(model.example), model.example) is not None
        ]

    def __bool__(self) -> bool:
        return bool(self._cuts)

    def accepts(self, inputs: Tensor) -> bool:
        """Most transformers take one size only."""
        try:
            self(inputs)
        except (RuntimeError, AssertionError, ValueError):
            return False
        return True

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> list[Tensor]:
        """The layers after the last depth do not run."""
        maps: list[Tensor] = []

        def keep(block: nn.Module, args: tuple[Tensor, ...]) -> None:
            grid = as_grid(block, args[0], inputs)
            if grid is None:
                raise ValueError("The activations make no map at this size.")
            maps.append(grid.to(torch.float32, copy=True))

        with ExitStack() as stack:
            for cut in self._cuts:
                assert cut.block is not None
                stack.enter_context(cut.block.register_forward_pre_hook(keep))
            if self._cuts:
                self._cuts[-1].before(inputs, fast=True)
        return maps


def as_grid(block: nn.Module, activations: Tensor, inputs: Tensor) -> Tensor | None:
    """The input of `block` as a map. None if it is neither one nor the tokens of a grid shaped like `inputs`."""
    if activations.ndim == 4:
        return channels_first(block, activations)
    if activations.ndim != 3:
        return None
    aspect = inputs.shape[-1] / inputs.shape[-2]
    for prefix in range(min(MAX_PREFIX_TOKENS + 1, activations.shape[1] - 3)):
        count = activations.shape[1] - prefix
        height = round(math.sqrt(count / aspect))
        if height * round(height * aspect) == count:
            return activations[:, prefix:].mT.unflatten(2, (height, -1))
    return None
