"""What every search is given: the model, the rows that it may read, and ways to look at them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from unshortcut.datasets.cues import PixelScale
from unshortcut.datasets.images import Images
from unshortcut.engine.network import CHUNK_SIZE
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
        assert self.scale is not None
        return self.scale.pictures(images.inputs())

    @torch.no_grad()
    def run(self, model: Classifier, pictures: Tensor) -> Outputs:
        assert self.scale is not None
        parts = [model(self.scale.inputs(chunk), fast=True) for chunk in pictures.split(CHUNK_SIZE)]
        return Outputs(*(torch.cat(each).cpu() for each in zip(*parts, strict=True)))

    def predictions(self, pictures: Tensor) -> Tensor:
        return self.run(self.model, pictures).logits.argmax(1)

    def detector(self, shown_by: Callable[[Tensor], Tensor]) -> Detect:
        return lambda images: torch.cat(
            [shown_by(self.pictures(chunk)) for chunk in track(images.chunks(4 * CHUNK_SIZE), "Looking")]
        )

    def unseen_first(self, among: Callable[[Images], Images], count: int) -> Images:
        """A sample that takes train images only where validation has too few: the model may know them by heart."""
        val = among(self.val).sample(count, self.generator)
        return val + among(self.train).sample(count - len(val), self.generator)

    def name(self, label: int) -> str:
        """As DATA spells it."""
        return str((self.train + self.val).of_classes([label])[:1].table["label"].iloc[0])
