"""Reading a model at several depths: one vector per image from each, for any module."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut.models.classifier import Classifier
from unshortcut.models.stages import cut_at

# The share of the layers that lie before each tap. In a ResNet they end the first three stages.
DEPTHS = {"early": 0.25, "middle": 0.5, "late": 0.75}


class Taps:
    """Gives the pooled activations at each depth, the last `features`, and the `logits`."""

    def __init__(self, model: Classifier) -> None:
        self.model = model
        self._blocks = {name: block for name, depth in DEPTHS.items() if (block := _block_at(model, depth)) is not None}

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        read: dict[str, Tensor] = {}

        def keep(name: str, block: nn.Module, args: tuple[Any, ...]) -> None:
            if args and isinstance(args[0], Tensor) and len(args[0]) == len(inputs):
                read.setdefault(name, _pooled(block, args[0].float()))

        with ExitStack() as stack:
            for name, block in self._blocks.items():
                stack.enter_context(block.register_forward_pre_hook(partial(keep, name)))
            features, logits = self.model(inputs)
        # A model too shallow for a depth is read at its last features.
        return {name: read.get(name, features) for name in DEPTHS} | {"features": features, "logits": logits}


def _block_at(model: Classifier, depth: float) -> nn.Module | None:
    """Between two blocks if the model has such a place, since all that it knows of the image passes there."""
    layers = model.weight_layers[1:]
    if not layers:
        return None
    block = cut_at(model, 1 - depth).block
    return layers[int(depth * len(layers))] if block is None else block


def channels_first(block: nn.Module, maps: Tensor) -> Tensor:
    """The 4-D input of `block` as (images, channels, height, width), whichever way the model lays it out.

    Swin and MambaOut keep their channels last. Tokens and vectors come back as they are.
    """
    return maps.movedim(-1, 1) if maps.ndim == 4 and has_channels_last(block, maps) else maps


def has_channels_last(block: nn.Module, maps: Tensor) -> bool:
    """Of the input of `block`. Tokens, as (images, places, channels), have them last too."""
    layers = [layer for layer in block.modules() if _width(layer)]
    if maps.ndim != 4:
        return maps.ndim < 3 or not (layers and isinstance(layers[0], nn.Conv1d | nn.Conv3d))
    _, first, middle, last = maps.shape
    # Swin's patch merging takes the channels of four places at once.
    is_first, is_last = (any(_width(layer) in (size, 4 * size) for layer in layers) for size in (first, last))
    if is_first != is_last:
        return is_last
    if (first == middle) != (middle == last):
        # The two sides of a square map are equal.
        return first == middle
    return bool(layers) and not type(layers[0]).__name__.endswith("2d")


def _width(layer: nn.Module) -> int | None:
    """How many channels a layer takes."""
    shape = getattr(layer, "normalized_shape", None) or (None,)
    return next((getattr(layer, name) for name in ("in_channels", "in_features") if hasattr(layer, name)), shape[-1])


def _pooled(block: nn.Module, maps: Tensor) -> Tensor:
    """The mean over places, and for tokens also the first, where a transformer gathers the class."""
    if maps.ndim <= 2:
        return maps.reshape(len(maps), -1).clone()
    if not has_channels_last(block, maps):
        return maps.flatten(2).mean(2)
    tokens = maps.flatten(1, -2)
    return torch.cat([tokens.mean(1), tokens[:, 0]], dim=1) if maps.ndim == 3 else tokens.mean(1)
