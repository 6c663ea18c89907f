"""The picture inside a letterbox or a frame. A frame is a pose, as in `alignment`: where the inside lies in the whole.

Padding is found in the thumbnail, so stored fingerprints serve as they are. Reflected padding has no edge that would
disturb a search, and is left to the search for crops.
"""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unshortcut.datasets.copies.alignment import SIDE, sampled

# The range of grey levels in a line of padding, in a thumbnail and at full size, where a JPEG rings beside an edge.
_FLAT, _FLAT_AT_FULL_SIZE = 16, 40
# The least lines inside, and the share of their edge that stands out from the padding.
_LEAST_INSIDE, _EDGE = 6, 0.6


def insides(thumbnails: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The position of each thumbnail that is padded, its frame, and a thumbnail of its inside."""
    margins = _margins(thumbnails.numpy(), _FLAT)
    for position in np.flatnonzero(margins.any(1)).tolist():
        whole, is_padded = thumbnails[position].numpy(), margins[position] > 0
        # The first line that is not flat blends the padding with the picture. It counts half, in the next line's tones.
        left, top, right, bottom = margins[position] + is_padded
        inside = whole[top : SIDE - bottom, left : SIDE - right]
        if min(inside.shape) < _LEAST_INSIDE:
            continue
        turns = np.array([3, 0, 1, 2])[is_padded]
        steps = np.concatenate([np.rot90(inside, turn)[0] - np.rot90(whole, turn)[0].mean() for turn in turns])
        # A picture meets its padding along a straight edge. A sky, or an object on a plain ground, does not.
        if (abs(steps) > _FLAT).mean() > _EDGE:
            frame = _frame((margins[position] + is_padded / 2) / SIDE)
            filled = torch.from_numpy(np.pad(inside, ((top, bottom), (left, right)), "edge"))
            yield position, frame, sampled(filled[None, None], frame)[0, 0].byte()


def unpadded(picture: Image.Image, frame: Tensor) -> tuple[Image.Image, Tensor]:
    """The picture without the flat lines around the frame, and where the frame lies in that. No detail is cut off."""
    scale, shift, size = frame.diagonal()[:2].numpy(), frame[:2, 2].numpy(), np.tile(picture.size, 2)
    margins = (np.concatenate([1 - scale + shift, 1 - scale - shift]) / 2).round(4)
    if not margins.any():
        return picture, frame
    flat = _margins(np.asarray(picture.convert("L"))[None], _FLAT_AT_FULL_SIZE)[0]
    cut = np.minimum(flat, ((margins + (margins > 0) / SIDE) * size).round())
    return picture.crop((*cut[:2], *(size - cut)[2:])), _frame(cut / size).inverse() @ frame


def _margins(pictures: np.ndarray, tolerance: int) -> np.ndarray:
    """How many lines are flat at the left, top, right and bottom of each picture."""
    columns, rows = (np.ptp(pictures, axis) > tolerance for axis in (1, 2))
    return np.stack([each.argmax(1) for each in (columns, rows, columns[:, ::-1], rows[:, ::-1])], 1)


def _frame(margins: np.ndarray) -> Tensor:
    left, top, right, bottom = margins.tolist()
    return torch.tensor([[1 - left - right, 0, left - right], [0, 1 - top - bottom, top - bottom], [0, 0, 1]])
