"""How a picture becomes a model's input: resize, centre crop, normalise."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unshortcut.errors import InputError, unknown

_FILTERS = {method.name.lower(): method for method in Image.Resampling}
_CROP_MODES = ("center", "squash")
MAX_SIDE = 4096
_MAX_ASPECT = 32


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation transform, with timm's key names and defaults."""

    input_size: tuple[int, int, int] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    interpolation: str = "bicubic"
    crop_mode: str = "center"

    @classmethod
    def from_config(cls, config: Mapping[str, Any], origin: object) -> "Preprocessing":
        values = asdict(cls())
        values |= {key: config[key] for key in values if config.get(key) is not None}
        try:
            channels, height, width = map(int, values["input_size"])
            mean, std = (_by_channel(values[key], channels) for key in ("mean", "std"))
            crop_pct = float(values["crop_pct"])
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{origin}: input_size must be [channels, height, width], mean and std one number "
                "per channel, and crop_pct a number."
            ) from error
        if channels not in (1, 3) or min(height, width) < 1:
            raise InputError(f"{origin}: the input must have 1 or 3 channels and a size of at least 1 px.")
        if max(height, width) > MAX_SIDE:
            raise InputError(f"{origin}: an input of {max(height, width)} px is over the limit of {MAX_SIDE} px.")
        if not (np.all(np.abs(mean) <= 1) and np.all((std > 0) & (std <= 1)) and 0.1 <= crop_pct <= 2):
            raise InputError(
                f"{origin}: mean, std and crop_pct are fractions, with std above 0 and crop_pct from 0.1. "
                "Divide 0-255 values by 255."
            )
        interpolation, crop_mode = str(values["interpolation"]).lower(), str(values["crop_mode"])
        if interpolation not in _FILTERS:
            raise unknown(f"interpolation in {origin}", interpolation, _FILTERS)
        if crop_mode not in _CROP_MODES:
            raise unknown(f"crop_mode in {origin}", crop_mode, _CROP_MODES)
        size = (channels, height, width)
        return cls(size, tuple(mean.tolist()), tuple(std.tolist()), crop_pct, interpolation, crop_mode)

    def in_grey(self) -> "Preprocessing":
        mean, std = (tuple(_by_channel(each, 1).tolist()) for each in (self.mean, self.std))
        return replace(self, input_size=(1, *self.input_size[1:]), mean=mean, std=std)

    @property
    def resized_side(self) -> int:
        """A picture with no side below this is not enlarged."""
        return math.floor(max(self.input_size[1:]) / self.crop_pct)

    def to_pixels(self, picture: Image.Image) -> Tensor:
        """Resize and crop an RGB or grey picture to a (channels, height, width) tensor of bytes."""
        channels, height, width = self.input_size
        tall, wide = (math.floor(side / self.crop_pct) for side in (height, width))
        if self.crop_mode == "center":
            picture = _without_far_ends(picture)
            # timm truncates the long side for a square input, and rounds it for any other.
            whole = int if tall == wide else round
            if picture.height * wide <= picture.width * tall:
                wide = whole(tall * picture.width / picture.height)
            else:
                tall = whole(wide * picture.height / picture.width)
        picture = picture.resize((wide, tall), _FILTERS[self.interpolation])
        left, top = self._margin(wide - width), self._margin(tall - height)
        picture = picture.crop((left, top, left + width, top + height))
        mode = "L" if channels == 1 else "RGB"
        picture = picture if picture.mode == mode else picture.convert(mode)
        planes = bytearray().join(band.tobytes() for band in picture.split())
        return torch.frombuffer(planes, dtype=torch.uint8).view(channels, height, width)

    def normalise(self, pixels: Tensor) -> Tensor:
        mean, std = self._statistics(pixels.device)
        return pixels.float().div_(255).sub_(mean).div_(std)

    def to_unit(self, inputs: Tensor) -> Tensor:
        """Undo the normalisation, giving values from 0 to 1."""
        mean, std = self._statistics(inputs.device)
        return inputs * std + mean

    def from_unit(self, unit: Tensor) -> Tensor:
        mean, std = self._statistics(unit.device)
        return (unit - mean) / std

    def _margin(self, spare: int) -> int:
        return round(spare / 2)

    def _statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        # An ordinary copy to a GPU would wait for all the work that is queued there.
        mean, std = torch.tensor([self.mean, self.std]).view(2, -1, 1, 1).to(device, non_blocking=True)
        return mean, std


class FlooredPreprocessing(Preprocessing):
    """As transformers crops: an odd pixel to spare always goes from the far side."""

    def _margin(self, spare: int) -> int:
        return spare // 2


def _by_channel(values: Any, channels: int) -> np.ndarray:
    """A grey model's config often keeps the three values of colour, which are then averaged."""
    array = np.array(values, float)
    return np.broadcast_to(array.mean().round(6) if (channels, array.shape) == (1, (3,)) else array, channels)


def _without_far_ends(picture: Image.Image) -> Image.Image:
    """A thin strip would be enlarged to gigabytes, only for the crop to drop nearly all of it."""
    left, top = (max(side - _MAX_ASPECT * min(picture.size), 0) // 2 for side in picture.size)
    return picture.crop((left, top, picture.width - left, picture.height - top)) if left or top else picture
