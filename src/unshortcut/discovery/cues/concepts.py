"""A concept: a kind of image patch that recurs in DATA, such as rock, sky or a watermark."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.cues import Batch, sent
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.registry import COMPARED_IMAGES, MIN_EFFECT, CueKind, Sides
from unshortcut.discovery.maps import Maps
from unshortcut.discovery.pixels import blur, dilate, inpaint, resized, size_of
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.subjects import GRID
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.numerics.clusters import k_means
from unshortcut.progress import track

CONTROL = "the same places covered with other images"
CLUSTERED_PATCHES = 16_000
# Clusters join from these cosines: of their centres, and of their counts by class.
LIKE_LOOK, LIKE_CLASSES = 0.4, 0.95


class Patches:
    """Gives each image a grid of concept numbers, on the CPU. A patch has the concept with the nearest centre."""

    def __init__(self, maps: Maps, taught: Images) -> None:
        """The grids of `taught` define the concepts. `clustered` and `stored` fill them in."""
        self._maps, self._taught, self._cache = maps, taught, RowCache()

    @classmethod
    def clustered(cls, maps: Maps, images: Images, count: int, generator: torch.Generator) -> Self:
        """k-means cuts a large concept into pieces. Those that look alike and occur in the same classes are joined."""
        patches, drawn = cls(maps, images), []
        for chunk in images.chunks(CHUNK_SIZE):
            points = patches._features(chunk).flatten(1, 2)
            places = torch.randint(points.shape[1], (len(chunk), CLUSTERED_PATCHES // len(images)), generator=generator)
            drawn.append(points[torch.arange(len(chunk))[:, None], places])
        points = torch.cat(drawn)
        clusters = k_means(points.flatten(0, 1), count, generator, starts=1)
        centres = _means(points.flatten(0, 1), clusters)
        labels = images.labels.repeat_interleave(points.shape[1])
        by_class = F.one_hot(clusters).T.float() @ F.one_hot(labels).float()
        looks, classes = (1 - each @ each.T for each in (centres.cpu(), F.normalize(by_class)))
        distances = torch.maximum(looks / (1 - LIKE_LOOK), classes / (1 - LIKE_CLASSES)).clamp(min=0)
        tree = linkage(squareform(distances, checks=False), "complete") if len(centres) > 1 else None
        numbers = torch.zeros(1) if tree is None else torch.from_numpy(fcluster(tree, 1, "distance") - 1)
        patches._centres = centres, numbers.byte()
        return patches

    @classmethod
    def stored(cls, maps: Maps, images: Images, grids: Tensor) -> Self:
        """These images keep the grids that a discovery gave them, and teach the rest, whatever `maps` reads."""
        patches = cls(maps, images.sample(2 * COMPARED_IMAGES, torch.Generator().manual_seed(0)))
        patches._cache.fetch(images.keys_across_data, lambda places: grids[places])
        return patches

    def __call__(self, images: Images) -> Tensor:
        def nearest(missing: list[int]) -> Tensor:
            chunks = track(images[missing].chunks(CHUNK_SIZE), "Looking")
            centres, numbers = self._centres
            scores = (resized((self._features(each) @ centres.T).movedim(3, 1), GRID) for each in chunks)
            return numbers[torch.cat([each.movedim(1, 3).argmax(3).cpu() for each in scores])]

        return self._cache.fetch(images.keys_across_data, nearest)

    def areas(self, images: Images, number: int) -> Tensor:
        """The share of each picture that has this concept."""
        return (self(images) == number).float().mean((1, 2)) if len(images) else torch.zeros(0)

    @cached_property
    def _centres(self) -> tuple[Tensor, Tensor]:
        """Unit vectors, and the concept of each."""
        features = torch.cat([self._features(each) for each in self._taught.chunks(CHUNK_SIZE)])
        grids = F.interpolate(self(self._taught)[:, None], features.shape[1:3], mode="nearest-exact")
        numbers, members = grids.flatten().unique(return_inverse=True)
        return _means(features.flatten(0, 2), members), numbers

    @cached_property
    def _standardisers(self) -> list[tuple[Tensor, Tensor]]:
        moments = (torch.std_mean(each, (0, 2, 3), keepdim=True) for each in self._maps(self._taught[:CHUNK_SIZE]))
        # A feature that is nearly always 0 would otherwise be blown up.
        return [(mean, spread + spread.mean() + 1e-12) for spread, mean in moments]

    def _features(self, images: Images) -> Tensor:
        """(images, rows, columns, features). Every depth counts the same."""
        maps = self._maps(images)
        pairs, size = zip(maps, self._standardisers, strict=True), min(size_of(maps[0]), GRID)
        parts = [F.normalize(resized((each - mean) / spread, size)) for each, (mean, spread) in pairs]
        return torch.cat(parts, 1).movedim(1, 3)


@dataclass(frozen=True, eq=False)
class Concept:
    patches: Patches
    number: int
    # An image has the concept if it covers this share.
    least_area: float
    # Images that have it.
    donors: Images
    scene: Scene
    # What lay beside the donor's subject is pasted beside this one's, so that a copy still shows its class.
    spares_subjects: bool = False

    words: ClassVar[str] = "show this kind of patch"
    least_effect: ClassVar[float] = MIN_EFFECT

    @classmethod
    def among(cls, scene: Scene, patches: Patches, number: int, images: Images) -> Self | None:
        areas = patches.areas(images, number)
        if not areas.any():
            return None
        # A few stray patches turn up in any image, so the usual area is weighted towards the images that have much.
        least = (areas.square().sum() / areas.sum()).item() / 3
        return cls(patches, number, least, images[areas >= least], scene)

    def is_in(self, images: Images) -> Tensor:
        return self.patches.areas(images, self.number) >= self.least_area

    def shown_by(self, batch: Batch) -> Tensor:
        return self.is_in(batch.images)

    def add(self, batch: Batch) -> Tensor:
        return batch.pictures.lerp(self.scene.pictures(self._donors(batch)), self._places(batch))

    def remove(self, batch: Batch) -> Tensor:
        """An image that lacks the concept loses the places where `add` puts it."""
        lacks = sent(~self.shown_by(batch), batch.pictures).view(-1, 1, 1, 1)
        masks = self.masks(batch.images, batch.pictures) + lacks * self._places(batch)
        return inpaint(batch.pictures, ~dilate(masks > 0.5, min(size_of(masks)) // 32))

    def control(self, batch: Batch) -> Tensor:
        return batch.pictures.lerp(batch.pictures.roll(1, 0), self._places(batch))

    def _places(self, batch: Batch) -> Tensor:
        donors = self._donors(batch)
        masks = self.masks(donors, batch.pictures)
        if not self.spares_subjects:
            return masks
        theirs, ours = map(self.scene.subjects.masks, (donors, batch.images))
        return masks * (1 - (1 - theirs) * ours)

    def masks(self, images: Images, like: Tensor) -> Tensor:
        """From 0 to 1, with soft edges, at the size of `like`."""
        cells = sent((self.patches(images) == self.number)[:, None], like).float()
        return (2 * blur(resized(cells, size_of(like)), min(size_of(like)) / 64)).clamp(max=1)

    def _donors(self, batch: Batch) -> Images:
        return self.donors[batch.draws % len(self.donors)]


def concept_kind(patches: Patches, number: int) -> CueKind:
    def find(sides: Sides) -> Concept | None:
        concept = Concept.among(sides.scene, patches, number, sides.ours)
        return concept and replace(concept, spares_subjects=True)

    return CueKind("concept", "concept", CONTROL, False, 0, find, is_required=True)


def _means(points: Tensor, clusters: Tensor) -> Tensor:
    return F.normalize(F.one_hot(clusters).T.to(points) @ points)
