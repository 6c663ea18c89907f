"""Feature maps of pictures. Subject masks and concepts share them."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from unshortcut.datasets.cache import CACHE_BYTES, RowCache
from unshortcut.datasets.cues import PixelScale
from unshortcut.datasets.images import Images
from unshortcut.discovery.pixels import resized, size_of
from unshortcut.discovery.textures import pixel_maps
from unshortcut.models.classifier import Classifier
from unshortcut.models.feature_maps import PATCH_DEPTHS, FeatureMaps
from unshortcut.models.teacher import Backbone

# A base reads pictures at up to this size.
SIDE = 128


class Maps:
    """`of_pictures` takes values from 0 to 1, and gives a map for each depth on the same device."""

    def __init__(self, of_pictures: Callable[[Tensor], list[Tensor]], scale: PixelScale) -> None:
        self.of_pictures, self._scale, self._cache = of_pictures, scale, RowCache(CACHE_BYTES // 2)
        self._shapes: list[torch.Size] = []

    @classmethod
    def of(cls, model: Classifier, scale: PixelScale, *, is_base: bool) -> Self:
        reader, example = FeatureMaps(model, PATCH_DEPTHS), model.example
        # A base sees a small picture better enlarged, and a mask needs no large one.
        factor = min(SIDE / min(size_of(example)), 2) if is_base else 1
        size = round(factor * example.shape[2]), round(factor * example.shape[3])
        size = size if reader.accepts(resized(example, size)) else size_of(example)
        return cls(lambda pictures: reader(scale.inputs(resized(pictures, size))) or [pixel_maps(pictures)], scale)

    @classmethod
    def of_teacher(cls, teacher: Backbone, scale: PixelScale) -> Self:
        """It sees the model's own crop, so that its maps line up with the model's pictures."""
        channels, height, width = teacher.preprocessing.input_size

        def read(pictures: Tensor) -> list[Tensor]:
            fitted = pictures if pictures.shape[1] == channels else pictures.mean(1, True).expand(-1, channels, -1, -1)
            inputs = teacher.preprocessing.from_unit(resized(fitted, (height, width)))
            return teacher.maps(inputs) or [pixel_maps(pictures)]

        return cls(read, scale)

    def __call__(self, images: Images) -> list[Tensor]:
        def compute(missing: list[int]) -> Tensor:
            maps = self.of_pictures(self._scale.pictures(images[missing].inputs()))
            self._shapes = [each.shape[1:] for each in maps]
            return torch.cat([each.flatten(1) for each in maps], 1).bfloat16()

        joined = self._cache.fetch(images.keys_across_data, compute).float()
        parts = joined.split([shape.numel() for shape in self._shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]
