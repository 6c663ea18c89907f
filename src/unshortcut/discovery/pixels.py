"""Plain operations on batches of pictures shaped (count, channels, height, width), with values from 0 to 1."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cues import sent

# Brightness, red against green, and yellow against blue. The rows are orthonormal.
OPPONENTS = F.normalize(torch.tensor([[1.0, 1, 1], [1, -1, 0], [1, 1, -2]]))
# Colour varies about this much less than brightness from one pixel of a photograph to the next.
COLOUR_GAIN = 3.0
QUIET_DETAIL = 0.012
MAX_PLAIN_SHARE = 0.4


def mix(matrix: Tensor, pictures: Tensor) -> Tensor:
    """Apply a matrix to every pixel's channels."""
    return torch.einsum("ij,njhw->nihw", sent(matrix, pictures), pictures)


def blur(pictures: Tensor, sigma: float) -> Tensor:
    if sigma <= 0:
        return pictures
    down, across = (_smoother(side, sigma, pictures.device) for side in size_of(pictures))
    return down @ pictures @ across.T


@lru_cache(maxsize=64)
def _smoother(side: int, sigma: float, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device)
    weights = ((places[:, None] - places) / sigma).square().div(-2).softmax(1)
    # Denormal numbers would slow the product tenfold.
    return weights * (weights > 1e-6)


def detail(pictures: Tensor) -> Tensor:
    """Fine structure at an even contrast, so that a faint mark on sky counts as much as a bold one on leaves."""
    if pictures.shape[1] == 3:
        pictures = mix(OPPONENTS * torch.tensor([1, COLOUR_GAIN, COLOUR_GAIN])[:, None] / math.sqrt(3), pictures)
    fine = pictures - blur(pictures, 1.0)
    return fine / (blur(fine.square().sum(1, keepdim=True), 2.0) + QUIET_DETAIL**2).sqrt()


def dilate(masks: Tensor, radius: int) -> Tensor:
    down, across = (torch.arange(side, device=masks.device) for side in size_of(masks))
    down, across = (((places[:, None] - places).abs() <= radius).float() for places in (down, across))
    return down @ masks.float() @ across > 0


def inpaint(pictures: Tensor, known: Tensor) -> Tensor:
    """Continue the `known` pixels smoothly into the rest. Where none is near, the result is a heavy blur."""
    known, side = known.float(), max(pictures.shape[-2:])
    total, weight = 1e-6 * blur(pictures, side / 8), torch.full_like(known, 1e-6)
    for level in range(max(math.ceil(math.log2(side / 6)), 1) + 1):
        total = total + blur(pictures * known, 2.0**level) / 16**level
        weight = weight + blur(known, 2.0**level) / 16**level
    return torch.where(known > 0, pictures, total / weight)


def windows(pictures: Tensor, corners: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Cut a window from each picture at its (top, left) corner. Also returns which of its pixels lie inside."""
    device, corners = pictures.device, sent(corners, pictures)
    rows, columns = (corners[:, axis, None] + torch.arange(size[axis], device=device) for axis in range(2))
    height, width = pictures.shape[-2:]
    inside = ((rows >= 0) & (rows < height))[:, :, None] & ((columns >= 0) & (columns < width))[:, None]
    each = torch.arange(len(pictures), device=device)[:, None, None]
    cut = pictures[each, :, rows.clamp(0, height - 1)[:, :, None], columns.clamp(0, width - 1)[:, None]]
    return cut.permute(0, 3, 1, 2), inside[:, None]


def placed(pieces: Tensor, corners: Tensor, size: tuple[int, int]) -> Tensor:
    """Lay each piece at its corner on an empty picture: the reverse of `windows`."""
    cut, inside = windows(pieces.expand(len(corners), -1, -1, -1), -corners, size)
    return cut * inside


def size_of(pictures: Tensor) -> tuple[int, int]:
    return pictures.shape[-2], pictures.shape[-1]


def resized(maps: Tensor, size: tuple[int, int]) -> Tensor:
    if size_of(maps) == size:
        return maps
    return F.interpolate(maps, size, mode="area" if maps.shape[-1] > size[1] else "bilinear")


def thumbnails(pictures: Tensor) -> Tensor:
    return F.interpolate(pictures, (32, 32), mode="nearest-exact")


def roughness(pictures: Tensor) -> Tensor:
    """The energy of each pixel's fine structure."""
    return (pictures - blur(pictures, 1.0)).square().sum(1, keepdim=True)


def distance_from_centre(size: tuple[int, int]) -> Tensor:
    """0 in the middle, and 1 halfway along each edge."""
    down, across = ((2 * torch.arange(side) + 1) / side - 1 for side in size)
    return torch.hypot(down[:, None], across)


def centre_and_rim(size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Where a subject nearly always is, and where it seldom is."""
    distance = distance_from_centre(size)
    return distance <= distance.min().clamp(min=0.35), distance >= distance.max().clamp(max=1.0)


def has_background(pictures: Tensor) -> bool:
    """False where most pictures show their subject on one plain colour."""
    around = thumbnails(pictures)[:, :, distance_from_centre((32, 32)) > 0.85]
    is_plain = ((around - around.median(2, keepdim=True).values).abs() < 0.02).all(1)
    return bool(is_plain.float().mean(1).median() <= MAX_PLAIN_SHARE)
