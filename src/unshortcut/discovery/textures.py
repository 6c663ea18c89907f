"""The statistics of a picture's early features, which tell how it was made more than what it shows."""

import torch
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.cues import PixelScale
from unshortcut.datasets.images import Images
from unshortcut.discovery.pixels import centre_and_rim, size_of
from unshortcut.discovery.restyling import FLOOR, bands
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.models.classifier import Classifier
from unshortcut.models.feature_maps import FeatureMaps
from unshortcut.progress import track

DEPTH = 0.25


class Textures:
    """Gives (count, 3, features) on the CPU: for the whole picture, its centre and its rim."""

    def __init__(self, model: Classifier, scale: PixelScale) -> None:
        self._maps, self._scale, self._cache = FeatureMaps(model, [DEPTH]), scale, RowCache()

    def __call__(self, images: Images) -> Tensor:
        def compute(missing: list[int]) -> Tensor:
            return torch.cat([self._of(each.inputs()) for each in track(images[missing].chunks(CHUNK_SIZE), "Looking")])

        return self._cache.fetch(images.keys_across_data, compute)

    def _of(self, inputs: Tensor) -> Tensor:
        split = bands(self._scale.pictures(inputs))
        contrast = _by_region(split[:, :-1].abs().flatten(1, 2)).clamp(min=FLOOR).log()
        # Blur and grain show in how one scale compares with the next.
        slopes = contrast.unflatten(2, (-1, split.shape[2])).diff(dim=2).flatten(2)
        parts = [contrast, slopes]
        for maps in (split[:, -1], *self._maps(inputs)):
            mean = _by_region(maps)
            parts += [mean, (_by_region(maps.square()) - mean.square()).clamp(min=0).sqrt()]
        return torch.cat(parts, 2).cpu()


def pixel_maps(pictures: Tensor) -> Tensor:
    """In place of feature maps, for a model that has none to read: colours, and detail at each scale."""
    split = bands(pictures)
    return torch.cat([split[:, -1], split.abs().flatten(1, 2)], 1)


def _by_region(maps: Tensor) -> Tensor:
    centre, rim = centre_and_rim(size_of(maps))
    regions = torch.stack([torch.ones_like(centre), centre, rim]).flatten(1).float()
    return (regions / regions.sum(1, keepdim=True)).to(maps.device) @ maps.flatten(2).mT
