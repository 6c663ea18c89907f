"""Proxy images for the other classes, made by augmenting the class to forget, and the drift on them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from unshortcut.datasets.images import Images

# Percent of drift that is taken as harmless.
CLEAN_DRIFT = 5.0


def disguised(images: Images, turn: int = 1) -> Images:
    """With the colours rotated, and upside down on odd turns: mostly not pictures of the class any more."""
    return replace(images, edit=_disguise(turn))


def scrambled(inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Upside down, rolled at random along every axis, and every other one a negative. Textures stay natural."""

    def scramble(image: Tensor) -> Tensor:
        shifts = [int(torch.randint(size, (), generator=generator)) for size in image.shape]
        return image.roll(shifts, list(range(image.ndim))).flip(max(image.ndim - 2, 0))

    return torch.stack([scramble(image) * (-1) ** index for index, image in enumerate(inputs)])


def drift(before: Tensor, after: Tensor, forgotten: list[int]) -> float:
    """The mean total variation, in percent, between two sets of logits over the remaining classes."""
    old, new = (logits.index_fill(1, torch.tensor(forgotten), -torch.inf).softmax(1) for logits in (before, after))
    return 50 * (old - new).abs().sum(1).mean().item()


# One function per turn, since caches tell edits apart by identity.
@cache
def _disguise(turn: int) -> Callable[[Tensor, Tensor], Tensor]:
    def edit(inputs: Tensor, rows: Tensor) -> Tensor:
        return (inputs.flip(-2) if inputs.ndim == 4 and turn % 2 else inputs).roll(turn, dims=1)

    return edit
