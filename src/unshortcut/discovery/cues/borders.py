"""Plain borders of any width and colour, such as the bars that padding leaves."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unshortcut.datasets.cues import Batch, sent
from unshortcut.discovery.cues.registry import MIN_EFFECT, MIN_SHARE, Sides, cue_kind
from unshortcut.discovery.pixels import inpaint
from unshortcut.discovery.separation import split_at

TOLERANCE = 0.04
# Where the other images have margins too, they are the objects' plain background.
MAX_SHARE_ELSEWHERE = 0.25


@dataclass(frozen=True, eq=False)
class Border:
    """Real borders: which pixels they cover, and their colours."""

    masks: Tensor
    colours: Tensor

    words: ClassVar[str] = "have a plain border"
    least_effect: ClassVar[float] = MIN_EFFECT

    def shown_by(self, batch: Batch) -> Tensor:
        return _masks(batch.pictures).flatten(1).any(1)

    def add(self, batch: Batch) -> Tensor:
        return self._framed(batch, self.colours[self._picks(batch)])

    def remove(self, batch: Batch) -> Tensor:
        return inpaint(batch.pictures, ~_masks(batch.pictures))

    def control(self, batch: Batch) -> Tensor:
        return self._framed(batch, batch.pictures.roll(1, 0))

    def _framed(self, batch: Batch, filling: Tensor) -> Tensor:
        return filling.where(self.masks[self._picks(batch)], batch.pictures)

    def _picks(self, batch: Batch) -> Tensor:
        return sent(batch.draws % len(self.masks), self.masks)


@cue_kind("border", "property", control="the same edges covered with another image", is_exact=True, order=2)
def find_border(sides: Sides) -> Border | None:
    marked, plain = sides.pictures
    masks = _masks(marked)
    ours, theirs = (each.flatten(1).any(1) for each in (masks, _masks(plain)))
    split = split_at(0.5, ours, theirs)
    if not split.is_wider_than(MIN_SHARE) or split.outside > MAX_SHARE_ELSEWHERE:
        return None
    # The paper around a drawing goes on inside it.
    if _in_corner_colour(marked[ours])[~masks[ours, 0]].mean() > 0.5:
        return None
    return Border(masks[ours], marked[ours, :, :1, :1])


def _in_corner_colour(pictures: Tensor) -> Tensor:
    return ((pictures - pictures[:, :, :1, :1]).abs() < TOLERANCE).all(1).float()


def _masks(pictures: Tensor) -> Tensor:
    """The lines in the corner's colour, where they run along two opposite edges."""
    is_plain = _in_corner_colour(pictures)
    masks = torch.zeros_like(is_plain, dtype=torch.bool)
    for along in (1, 2):
        lines = (is_plain.mean(along) > 0.95).long()
        first, last = lines.cumprod(1), lines.flip(1).cumprod(1).flip(1)
        masks |= ((first | last) * first[:, :1] * last[:, -1:]).bool().unsqueeze(along)
    return masks[:, None]
