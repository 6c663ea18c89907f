"""Reading a model at several depths: one vector per image from each, for any module."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut.models.classifier import WEIGHT_LAYERS, Classifier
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


def _pooled(block: nn.Module, maps: Tensor) -> Tensor:
    """The mean over places, and for tokens also the first, where a transformer gathers the class."""
    if maps.ndim <= 2:
        return maps.reshape(len(maps), -1).clone()
    first = next((layer for layer in block.modules() if isinstance(layer, WEIGHT_LAYERS)), None)
    if isinstance(first, nn.Conv2d) and first.in_channels == maps.shape[1]:
        return maps.flatten(2).mean(2)
    tokens = maps.flatten(1, -2)
    return torch.cat([tokens.mean(1), tokens[:, 0]], dim=1) if maps.ndim == 3 else tokens.mean(1)
