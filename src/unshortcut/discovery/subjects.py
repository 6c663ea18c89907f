"""Where each image's subject is: as the user's masks say, or as a linear discriminant on feature maps estimates."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.datasets.masks import MASK, has_mask, read_masks, subject_columns
from unshortcut.discovery.maps import Maps
from unshortcut.discovery.pixels import blur, centre_and_rim, dilate, distance_from_centre, inpaint, resized, size_of
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.numerics.linear_models import ridge

FITTED_IMAGES, PLACES_PER_IMAGE = 160, 96
# From this many masks on, they alone teach the estimate. Fewer only stand in for the guess on their own images.
ENOUGH_MASKS = 8
GRID = (16, 16)
# Past this distance from the centre, where 1 is halfway along an edge, the guess teaches no subject.
REACH = 0.7
# Scores are smoothed among neighbours within this distance in colour, on a map twice as fine as the grid.
LIKE_COLOUR, NEIGHBOURS = 0.08, 4


class Subjects:
    """`pictures` reads images. The estimate is fitted on `train`."""

    def __init__(self, train: Images, pictures: Callable[[Images], Tensor], maps: Maps, seed: int) -> None:
        self._train, self._pictures, self._maps = train, pictures, maps
        self._generator = torch.Generator().manual_seed(seed)
        self._masks, self._backdrops, self._surroundings = RowCache(), RowCache(), RowCache()
        self._columns: dict[Decoder, list[str]] = {}

    def given(self, images: Images) -> Tensor:
        """Whether the user gave each image a mask or a box."""
        return has_mask(images, self._columns_of(images))

    def masks(self, images: Images) -> Tensor:
        """(count, 1, height, width) on the model's device, from 0 around the subject to 1 on it."""
        return _fetched(self._masks, images, self._mask)

    def backdrops(self, images: Images) -> Tensor:
        """The pictures with their subjects painted over."""
        return _fetched(self._backdrops, images, self._backdrop)

    def surroundings(self, images: Images) -> Tensor:
        """The mean features of what lies around each subject, on the CPU."""

        def compute(missing: list[int]) -> Tensor:
            return torch.cat([self._around(each) for each in images[missing].chunks(CHUNK_SIZE)])

        return self._surroundings.fetch(images.keys_across_data, compute)

    def _around(self, images: Images) -> Tensor:
        maps, masks = self._maps(images), self.masks(images)
        weights = [(1 - resized(masks, size_of(each))) ** 4 + 1e-4 for each in maps]
        return torch.cat([(m * w).sum((2, 3)) / w.sum((2, 3)) for m, w in zip(maps, weights, strict=True)], 1).cpu()

    def _columns_of(self, images: Images) -> list[str]:
        if images.decoder not in self._columns:
            self._columns[images.decoder] = subject_columns(images.decoder.listing)
        return self._columns[images.decoder]

    def _mask(self, images: Images) -> Tensor:
        pictures, given = self._pictures(images), self.given(images)
        masks = torch.empty_like(pictures[:, :1])
        if given.any():
            masks[given] = read_masks(images[given], self._columns_of(images)).to(masks)
        if not given.all():
            masks[~given] = self._estimate(pictures[~given], self._maps(images[~given]))
        return masks

    def _backdrop(self, images: Images) -> Tensor:
        pictures = self._pictures(images)
        # A rim of the subject would tell its class.
        known = ~dilate(self.masks(images) > 0.1, max(min(size_of(pictures)) // 24, 1))
        small = 2 * GRID[0], 2 * GRID[1]
        smooth = resized(inpaint(resized(pictures, small), resized(known.float(), small) == 1), size_of(pictures))
        # A smooth patch would pass for sky or water, so the picture's own corners fill in where they can.
        weights = (2 * blur(known.float(), min(size_of(pictures)) / 48) - 1).clamp(min=0)
        half = pictures.shape[2] // 2, pictures.shape[3] // 2
        return smooth.lerp(pictures.roll(half, (2, 3)), weights.roll(half, (2, 3))).lerp(pictures, weights)

    def _estimate(self, pictures: Tensor, maps: list[Tensor]) -> Tensor:
        weight, bias = (each.to(pictures) for each in self._discriminant)
        parts = weight.split([each.shape[1] for each in maps])
        scores = bias + sum(
            resized(torch.einsum("c,nchw->nhw", *pair)[:, None], GRID) for pair in zip(parts, maps, strict=True)
        )
        # Every picture has a subject, so its best part is kept even where it scores low.
        scores = scores + (0.3 - scores.amax((2, 3), keepdim=True)).clamp(min=0)
        is_subject = resized(_snapped_to_edges(scores, pictures), size_of(pictures)) > 0
        return blur(is_subject.float(), min(size_of(pictures)) / 100)

    @cached_property
    def _discriminant(self) -> tuple[Tensor, Tensor]:
        """The weights and bias of a score that is positive on the subject."""
        taught = self._train[self.given(self._train)]
        is_taught = len(taught) >= ENOUGH_MASKS
        source = taught if is_taught else self._train
        images = source.sample_evenly(source.labels, FITTED_IMAGES, self._generator)
        images = images if is_taught else taught + (images - taught)
        features, signs, distances = map(torch.cat, zip(*map(self._places, images.chunks(CHUNK_SIZE)), strict=True))
        weight, bias = _fit(features, signs)
        if is_taught and MASK in self._columns_of(images):
            return weight, bias
        # The guess, or a box, takes in some of the surroundings. Its surest parts teach a second round.
        scores = features @ weight + bias
        may_be_subject = signs > 0 if is_taught else distances < REACH
        is_sure = may_be_subject & (scores > 0.5 * scores[may_be_subject].median().nan_to_num())
        return _fit(features, is_sure.float() - (scores < 0).float())

    def _places(self, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        """For some places: the features, 1 on the subject and -1 off it or 0, and the distance from the centre."""
        pictures, given = self._pictures(images), self.given(images)
        distances = distance_from_centre(size_of(pictures)).expand(len(images), 1, -1, -1)
        centre, rim = centre_and_rim(size_of(pictures))
        signs = (centre.float() - rim.float()).repeat(len(images), 1, 1, 1)
        if given.any():
            signs[given] = 2 * read_masks(images[given], self._columns_of(images)) - 1
        # A feature map also tells how near the frame a place is. Random shifts keep that from marking the subject.
        moved = _shifted(torch.cat([pictures, signs.to(pictures), distances.to(pictures)], 1), self._generator)
        maps = self._maps.of_pictures(moved[:, :-2])
        stacked = torch.cat([resized(each, GRID) for each in (*maps, moved[:, -2:])], 1)
        places = stacked.movedim(1, -1).flatten(0, 2).cpu()
        places = places[torch.randperm(len(places), generator=self._generator)[: PLACES_PER_IMAGE * len(images)]]
        return places[:, :-2], places[:, -2].round(), places[:, -1]


def _fetched(cache: RowCache, images: Images, compute: Callable[[Images], Tensor]) -> Tensor:
    def as_bytes(missing: list[int]) -> Tensor:
        chunks = replace(images, edit=None)[missing].chunks(CHUNK_SIZE)
        return torch.cat([compute(each).clamp(0, 1).mul(255).round().byte().cpu() for each in chunks])

    keys = [(images.decoder, row) for row in images.rows.tolist()]
    return cache.fetch(keys, as_bytes).to(images.decoder.device, non_blocking=True) / 255


def _fit(features: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    known, spread = signs != 0, features.std(0) + 0.05 * features.std() + 1e-6
    weights = 1 / (signs[known] > 0).long().bincount(minlength=2)[(signs[known] > 0).long()]
    matrix, bias = ridge(features[known] / spread, signs[known, None], 0.2, weights)
    return (matrix[:, 0] / spread).float(), bias.float()


def _shifted(pictures: Tensor, generator: torch.Generator) -> Tensor:
    height, width = size_of(pictures)
    down, across = (height - 1) // 2, (width - 1) // 2
    padded = F.pad(pictures, [across, across, down, down], mode="reflect")
    corners = (torch.rand(len(pictures), 2, generator=generator) * torch.tensor([2 * down, 2 * across])).long()
    return torch.stack(
        [
            each[:, top : top + height, left : left + width]
            for each, (top, left) in zip(padded, corners.tolist(), strict=True)
        ]
    )


def _snapped_to_edges(scores: Tensor, pictures: Tensor) -> Tensor:
    """A joint bilateral filter: each score becomes the mean of its neighbours of like colour."""
    size = 2 * GRID[0], 2 * GRID[1]
    both = torch.cat([resized(scores, size), resized(pictures, size)], 1).contiguous()
    padded = F.pad(both, [NEIGHBOURS] * 4, mode="replicate")
    total = weights = torch.zeros_like(both[:, :1])
    for down, across in product(range(0, 2 * NEIGHBOURS + 1, 2), repeat=2):
        other = padded[..., down : down + size[0], across : across + size[1]]
        unlike = (other[:, 1:] - both[:, 1:]).square().sum(1, keepdim=True) / (2 * LIKE_COLOUR**2)
        weight = (-unlike.clamp(max=20)).exp()
        total, weights = total + weight * other[:, :1], weights + weight
    return total / weights
