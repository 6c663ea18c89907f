"""Plain borders of any width and colour, such as the bars that padding leaves."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unshortcut.discovery.cues.traits import MIN_EFFECT, Kind
from unshortcut.discovery.pixels import inpaint, size_of
from unshortcut.discovery.separation import split_at

TOLERANCE = 0.04
MIN_SHARE = 0.4
# Where the other images have margins too, they are the objects' plain background.
MAX_SHARE_ELSEWHERE = 0.25


@dataclass(frozen=True, eq=False)
class Border:
    """Real borders: which pixels they cover, and their colours."""

    masks: Tensor
    colours: Tensor

    kind: ClassVar[Kind] = "property"
    name: ClassVar[str] = "border"
    words: ClassVar[str] = "have a plain border"
    least_effect: ClassVar[float] = MIN_EFFECT

    def shown_by(self, pictures: Tensor) -> Tensor:
        return _masks(pictures).flatten(1).any(1)

    def add(self, pictures: Tensor, draws: Tensor) -> Tensor:
        picks = draws % len(self.masks)
        return self.colours[picks].where(self.masks[picks], pictures)

    def remove(self, pictures: Tensor) -> Tensor:
        return inpaint(pictures, ~_masks(pictures))

    def control(self, pictures: Tensor, draws: Tensor) -> Tensor:
        return pictures.roll(1, 0).where(self.masks[draws % len(self.masks)], pictures)


def find_border(marked: Tensor, plain: Tensor) -> Border | None:
    masks = _masks(marked)
    ours, theirs = (each.flatten(1).any(1) for each in (masks, _masks(plain)))
    split = split_at(0.5, ours, theirs)
    if not split.is_wider_than(MIN_SHARE) or split.outside > MAX_SHARE_ELSEWHERE:
        return None
    return Border(masks[ours], marked[ours, :, :1, :1])


def _masks(pictures: Tensor) -> Tensor:
    """The lines in the corner's colour, where they run along two opposite edges."""
    is_plain = ((pictures - pictures[:, :, :1, :1]).abs() < TOLERANCE).all(1).float()
    masks = torch.zeros(len(pictures), *size_of(pictures), dtype=torch.bool)
    for along in (1, 2):
        lines = (is_plain.mean(along) > 0.95).long()
        first, last = lines.cumprod(1), lines.flip(1).cumprod(1).flip(1)
        masks |= ((first | last) * first[:, :1] * last[:, -1:]).bool().unsqueeze(along)
    return masks[:, None]
