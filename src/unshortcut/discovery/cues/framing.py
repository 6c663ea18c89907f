"""Framing: one class is photographed or cropped closer than the others."""

from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cues import Batch, sent
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.registry import COMPARED_IMAGES, MIN_EFFECT, MIN_SHARE, Sides, cue_kind
from unshortcut.discovery.pixels import has_background, resized, roughness, thumbnails
from unshortcut.discovery.probes import Probe
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.separation import best_split

# The shares of each side that a zoom keeps.
ZOOMS = torch.linspace(0.7, 0.85, 7)
# Weak, so that a finished run frees its model and its caches.
_PROBES = WeakKeyDictionary[Scene, Probe]()


@dataclass(frozen=True, eq=False)
class Framing:
    scene: Scene
    threshold: float

    words: ClassVar[str] = "are framed closely"
    least_effect: ClassVar[float] = MIN_EFFECT

    def shown_by(self, batch: Batch) -> Tensor:
        return _closeness(self.scene, batch.images) > self.threshold

    def add(self, batch: Batch) -> Tensor:
        return _zoom_in(batch)

    def remove(self, batch: Batch) -> Tensor:
        return _zoom_out(batch)

    def control(self, batch: Batch) -> Tensor:
        return _resample(batch)


@cue_kind("framing", "framing", control="the same loss of sharpness without the crop", is_exact=False, order=6)
def find_framing(sides: Sides) -> Framing | None:
    # On one plain colour, the size of the subject is its own outline.
    if not (sides.is_known or any(map(has_background, sides.pictures))):
        return None
    scene = sides.scene
    ours, theirs = (_closeness(scene, each[:COMPARED_IMAGES]) for each in (sides.ours[: sides.featured], sides.theirs))
    split = best_split(ours, theirs)
    return Framing(scene, split.threshold) if sides.is_known or split.is_wider_than(MIN_SHARE) else None


def _closeness(scene: Scene, images: Images) -> Tensor:
    if scene not in _PROBES:
        _PROBES[scene] = _probe(scene)
    return _PROBES[scene](_layout(scene, images), images.rows)[:, 0]


def _probe(scene: Scene) -> Probe:
    """It learns to tell each image from its zoomed copy, so it knows nothing of the classes."""
    assert scene.scale
    generator = torch.Generator().manual_seed(scene.generator.initial_seed())
    images = scene.train.sample_evenly(scene.train.labels, COMPARED_IMAGES, generator)
    features = torch.cat([_layout(scene, scene.scale.copies(each, images)) for each in (_resample, _zoom_in)])
    return Probe(features, images.rows.repeat(2), (torch.arange(len(features)) >= len(images))[:, None])


def _layout(scene: Scene, images: Images) -> Tensor:
    """Where a picture has its colours and its edges, and how its centre and its rim look."""
    pictures = thumbnails(scene.pictures(images))
    coarse = resized(torch.cat([pictures, roughness(pictures).sqrt()], 1), (8, 8))
    return torch.cat([coarse.flatten(1).cpu(), scene.textures(images)[:, 1:].diff(dim=1)[:, 0]], 1)


def _zoom_in(batch: Batch) -> Tensor:
    return _scaled(batch.pictures, ZOOMS[batch.draws % len(ZOOMS)])


def _zoom_out(batch: Batch) -> Tensor:
    return _scaled(batch.pictures, 1 / ZOOMS[batch.draws % len(ZOOMS)])


def _resample(batch: Batch) -> Tensor:
    return _zoom_in(batch._replace(pictures=_zoom_out(batch)))


def _scaled(pictures: Tensor, shares: Tensor) -> Tensor:
    """The middle `shares` of each side, with the edges continued outwards."""
    down, across = ((2 * torch.arange(side) + 1) / side - 1 for side in pictures.shape[2:])
    grid = sent(torch.stack(torch.meshgrid(across, down, indexing="xy"), 2), pictures)
    grid = grid * sent(shares, pictures).view(-1, 1, 1, 1)
    return F.grid_sample(pictures, grid, "bicubic", "border", align_corners=False)
