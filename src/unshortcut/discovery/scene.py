"""What every search is given: the model, the rows that it may read, and ways to look at them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.cues import Batch, PixelScale
from unshortcut.datasets.images import Images
from unshortcut.discovery.pixels import resized, size_of
from unshortcut.discovery.subjects import Subjects
from unshortcut.discovery.textures import Textures, pixel_maps
from unshortcut.engine.network import CHUNK_SIZE, FrozenModel
from unshortcut.models.classifier import Classifier, Outputs
from unshortcut.models.feature_maps import FeatureMaps
from unshortcut.progress import track

# Masks come from the feature maps at these depths, of pictures at up to this size.
SUBJECT_DEPTHS, SUBJECT_SIDE = (0.5, 0.75), 128

# Whether each image shows something.
Detect = Callable[[Images], Tensor]


@dataclass(frozen=True, eq=False)
class Scene:
    model: Classifier
    train: Images
    val: Images
    base: Callable[[], Classifier | None]
    generator: torch.Generator

    @cached_property
    def scale(self) -> PixelScale | None:
        """None where the inputs are no pictures."""
        return PixelScale.of(self.train)

    @cached_property
    def onlooker(self) -> Classifier:
        """The base where it is known, since its features were not shaped by the shortcut."""
        return self.base() or self.model

    def pictures(self, images: Images) -> Tensor:
        assert self.scale is not None
        return self.scale.pictures(images.inputs()).cpu()

    def batch(self, images: Images) -> Batch:
        """Without randomness, so that any two models can be shown the same edits."""
        return Batch(self.pictures(images), images, images.rows * 2654435761 % (2**31 - 1))

    @cached_property
    def subjects(self) -> Subjects:
        assert self.scale is not None
        scale, reader, example = self.scale, FeatureMaps(self.onlooker, SUBJECT_DEPTHS), self.model.example
        # A base sees a small picture better enlarged, and a mask needs no large one.
        side = min(size_of(example))
        factor = min(SUBJECT_SIDE / side, 2) if self.onlooker is not self.model else 1
        size = round(factor * example.shape[2]), round(factor * example.shape[3])
        size = size if reader.accepts(resized(example, size)) else size_of(example)
        return Subjects(
            self.train,
            lambda images: scale.pictures(images.inputs()),
            lambda pictures: reader(scale.inputs(resized(pictures, size))) or [pixel_maps(pictures)],
            self.generator.initial_seed(),
        )

    @cached_property
    def textures(self) -> Textures:
        assert self.scale is not None
        return Textures(self.onlooker, self.scale)

    @torch.no_grad()
    def run(self, model: Classifier, pictures: Tensor) -> Outputs:
        assert self.scale is not None
        parts = [model(self.scale.inputs(chunk), fast=True) for chunk in pictures.split(CHUNK_SIZE)]
        return Outputs(*(torch.cat(each).cpu() for each in zip(*parts, strict=True)))

    def detector(self, shown_by: Callable[[Batch], Tensor]) -> Detect:
        """Each image is looked at once."""
        cache = RowCache()

        def detect(images: Images) -> Tensor:
            def compute(missing: list[int]) -> Tensor:
                return torch.cat([shown_by(self.batch(each)) for each in track(images[missing].chunks(128), "Looking")])

            keys = [(images.decoder, *key) for key in images.keys]
            return cache.fetch(keys, compute) if keys else torch.zeros(0, dtype=torch.bool)

        return detect

    def logits(self, images: Images) -> Tensor:
        return self._frozen.predict(images)

    def features(self, images: Images) -> Tensor:
        """The onlooker's."""
        return (self.frozen_base or self._frozen).outputs(images).features

    @cached_property
    def frozen_base(self) -> FrozenModel | None:
        base = self.base()
        return FrozenModel(base, fast=True) if base else None

    @cached_property
    def _frozen(self) -> FrozenModel:
        return FrozenModel(self.model, fast=True)

    def on(self, train: Images, val: Images) -> "Scene":
        """For other rows, with the outputs that are cached so far."""
        scene = replace(self, train=train, val=val)
        vars(scene).update({name: vars(self)[name] for name in {"textures", "frozen_base", "_frozen"} & {*vars(self)}})
        return scene

    def unseen_first(self, among: Callable[[Images], Images], count: int) -> Images:
        """A sample that takes train images only where validation has too few: the model may know them by heart."""
        val = among(self.val).sample(count, self.generator)
        return val + among(self.train).sample(count - len(val), self.generator)

    def name(self, label: int) -> str:
        """As DATA spells it."""
        return str((self.train + self.val).of_classes([label])[:1].table["label"].iloc[0])
