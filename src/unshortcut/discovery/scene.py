"""What every search is given: the model, the rows that it may read, and ways to look at them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.cues import Batch, PixelScale
from unshortcut.datasets.images import Images
from unshortcut.discovery.maps import Maps
from unshortcut.discovery.subjects import Subjects
from unshortcut.discovery.textures import Textures
from unshortcut.engine.network import CHUNK_SIZE, FrozenModel
from unshortcut.models.classifier import Classifier, Outputs
from unshortcut.progress import track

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
        """From 0 to 1, on the model's device."""
        assert self.scale is not None
        return self.scale.pictures(images.inputs())

    def enlarged(self, images: Images, side: int) -> Tensor:
        """The same view on the CPU, from the files and at least `side` pixels wide, where the model sees fewer."""
        decoder, small = images.decoder, images.decoder.preprocessing
        if not (small and decoder.gives_pictures and min(small.input_size[1:]) < side):
            return self.pictures(images).cpu()
        height, width = (round(each * side / min(small.input_size[1:])) for each in small.input_size[1:])
        large = replace(small, input_size=(3, height, width))
        return torch.stack([large.to_pixels(decoder.picture(row, 2 * side)) for row in images.rows.tolist()]) / 255

    def batch(self, images: Images) -> Batch:
        """Without randomness, so that any two models can be shown the same edits."""
        return Batch(self.pictures(images), images, images.rows * 2654435761 % (2**31 - 1))

    @cached_property
    def maps(self) -> Maps:
        assert self.scale is not None
        return Maps.of(self.onlooker, self.scale, is_base=self.onlooker is not self.model)

    @cached_property
    def subjects(self) -> Subjects:
        return Subjects(self.train, self.pictures, self.maps, self.generator.initial_seed())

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
                chunks = track(images[missing].chunks(128), "Looking")
                return torch.cat([shown_by(self.batch(each)).cpu() for each in chunks])

            keys = images.keys_across_data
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
        cached = {"maps", "textures", "frozen_base", "_frozen"} & {*vars(self)}
        vars(scene).update({name: vars(self)[name] for name in cached})
        return scene

    def unseen_first(self, among: Callable[[Images], Images], count: int) -> Images:
        """A sample that takes train images only where validation has too few: the model may know them by heart."""
        val = among(self.val).sample(count, self.generator)
        return val + among(self.train).sample(count - len(val), self.generator)

    def name(self, label: int) -> str:
        """As DATA spells it."""
        return str((self.train + self.val).of_classes([label])[:1].table["label"].iloc[0])
