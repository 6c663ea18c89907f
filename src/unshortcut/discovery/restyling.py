"""Giving a picture other statistics while its shapes stay: its contrast at each scale, its grain and its tones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cues import sent
from unshortcut.discovery.pixels import OPPONENTS, blur, mix, size_of, thumbnails

FINEST_SIGMA = 0.6
QUANTILES = torch.tensor([0.002, 0.02, 0.06, 0.12, 0.25, 0.5, 0.75, 0.88, 0.94, 0.98, 0.998])
# About one step of an 8-bit picture. Contrast below it is rounding.
FLOOR = 0.003
MAX_GAIN = 4.0


def bands(pictures: Tensor) -> Tensor:
    """A Laplacian stack in brightness and opponent colours: (count, scales, channels, height, width), finest first."""
    values = _to_opponents(pictures)
    scales = max(math.floor(math.log2(min(size_of(pictures)) / 6 / FINEST_SIGMA)), 1) + 1
    levels = torch.stack([values, *(blur(values, FINEST_SIGMA * 2**scale) for scale in range(scales))], 1)
    return torch.cat([levels[:, :-1] - levels[:, 1:], levels[:, -1:]], 1)


def statistics(pictures: Tensor) -> Tensor:
    """(count, channels, values): the log of the grain, the log of the contrast at each scale, and the quantiles."""
    split = bands(pictures)
    values = split.sum(1)
    return torch.cat([_grain(values)[..., None].log(), _contrast(split).log().mT, _quantiles(values)], 2)


def restyled(pictures: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
    """The pictures with the `statistics` in `targets`. `noise` is white, and becomes the grain that they lack."""
    split = bands(pictures)
    grain, contrast, tones = targets.split([1, split.shape[1], len(QUANTILES)], 2)
    gains = (contrast.mT.exp() / _contrast(split)).clamp(max=MAX_GAIN)
    values = (split * gains[..., None, None]).sum(1)
    values = _interpolated(values.flatten(2), _quantiles(values), tones.sort(2).values).view_as(values)
    lacking = (grain[..., 0].exp().square() - _grain(values).square()).clamp(min=0).sqrt()
    values = values + noise * (lacking / _grain(noise[:1, :1]))[..., None, None]
    return (mix(OPPONENTS.T, values) if values.shape[1] == 3 else values).clamp(0, 1)


def _to_opponents(pictures: Tensor) -> Tensor:
    return mix(OPPONENTS, pictures) if pictures.shape[1] == 3 else pictures


def _contrast(split: Tensor) -> Tensor:
    return (split - split.mean((3, 4), keepdim=True)).square().mean((3, 4)).sqrt() + FLOOR


def _grain(values: Tensor) -> Tensor:
    """The finest detail in a picture's calmest parts."""
    energy = F.avg_pool2d((values - blur(values, FINEST_SIGMA)).square(), 4).flatten(2)
    return energy.kthvalue(energy.shape[2] // 8 + 1, 2).values.sqrt() + FLOOR / 3


def _quantiles(values: Tensor) -> Tensor:
    ordered = thumbnails(values).flatten(2).sort(2).values
    return ordered[..., sent((QUANTILES * (ordered.shape[2] - 1)).round().long(), ordered)]


def _interpolated(values: Tensor, knots: Tensor, heights: Tensor) -> Tensor:
    """Piecewise linear along the last axis, and level beyond the ends."""
    upper = torch.searchsorted(knots.contiguous(), values.contiguous()).clamp(1, knots.shape[2] - 1)
    (left, low), (right, high) = ((knots.gather(2, at), heights.gather(2, at)) for at in (upper - 1, upper))
    return low.lerp(high, ((values - left) / (right - left + 1e-6)).clamp(0, 1))
