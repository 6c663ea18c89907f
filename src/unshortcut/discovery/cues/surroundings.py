"""The surroundings: what lies around the middle of a picture, where its subject usually is."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.groups import balancing_weights
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.traits import Kind
from unshortcut.discovery.pixels import distance_from_centre, size_of
from unshortcut.discovery.probes import Probe
from unshortcut.discovery.scene import Scene
from unshortcut.engine.network import map_images

# The middle is an ellipse that covers half of the picture.
RADIUS, SOFT_EDGE = 0.8, 0.1
MIN_SHARE = 0.65


def middle_of(pictures: Tensor) -> Tensor:
    """1 in the middle and 0 around it."""
    return ((RADIUS - distance_from_centre(size_of(pictures))) / SOFT_EDGE + 0.5).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class Surround:
    """Pictures that have these surroundings, and pictures that have others."""

    donors: Tensor
    others: Tensor

    kind: ClassVar[Kind] = "surround"
    name: ClassVar[str] = "surround"
    words: ClassVar[str] = "share a kind of surroundings"
    # Some of a donor's subject reaches into its surroundings.
    least_effect: ClassVar[float] = 20.0

    def add(self, pictures: Tensor, draws: Tensor) -> Tensor:
        return self.donors[draws % len(self.donors)].lerp(pictures, middle_of(pictures))

    def remove(self, pictures: Tensor) -> Tensor:
        return self.control(pictures, torch.arange(len(pictures)))

    def control(self, pictures: Tensor, draws: Tensor) -> Tensor:
        return self.others[draws % len(self.others)].lerp(pictures, middle_of(pictures))


class Guesser:
    """Guesses a number, such as the label, from the surroundings alone."""

    def __init__(self, scene: Scene, known: Images, targets: Tensor) -> None:
        self._scene, self._cache = scene, RowCache()
        self._probe = Probe(self._features(known), known.rows, F.one_hot(targets), balancing_weights(targets))

    def __call__(self, images: Images) -> Tensor:
        return self._probe(self._features(images), images.rows).argmax(1)

    def gives(self, value: int, images: Images) -> Tensor:
        return self(images) == value

    def _features(self, images: Images) -> Tensor:
        def compute(chunk: Images) -> Tensor:
            pictures = self._scene.pictures(chunk)
            hidden = pictures.lerp(torch.full_like(pictures, 0.5), middle_of(pictures))
            return self._scene.run(self._scene.onlooker, hidden).features

        return map_images(
            images, lambda chunk: self._cache.fetch(chunk.keys, lambda missing: compute(chunk[missing])), "Looking"
        )
