"""The user's own edit, as a cue. They vouch that it leaves the class as it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from unshortcut.datasets.cues import Batch, Cue, PixelScale, sent
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.registry import MIN_EFFECT, CueKind
from unshortcut.discovery.pixels import size_of

# What it draws at random follows from the generator.
EditFunction = Callable[[Image.Image, torch.Generator], Image.Image]


@dataclass(frozen=True)
class Lens:
    """Between RGB pictures and one model's inputs. `images` are any of that model's."""

    images: Images
    scale: PixelScale

    @classmethod
    def of(cls, images: Images) -> "Lens":
        scale = PixelScale.of(images)
        assert scale is not None
        return cls(images, scale)

    def opened(self, images: Images, *, whole: bool) -> Iterator[Image.Image]:
        """At their files' size if `whole`, and otherwise large enough that a zoom need not enlarge them."""
        decoder = images.decoder
        if not (decoder.preprocessing and decoder.gives_pictures):
            for each in self.scale.pictures(images.inputs()).clamp(0, 1).mul(255).round().byte().cpu():
                yield to_pil_image(each).convert("RGB")
            return
        side = 2 * decoder.preprocessing.resized_side
        for row in images.rows.tolist():
            picture = decoder.picture(row, None if whole else side)
            yield picture if whole else picture.reduce(max(min(picture.size) // side, 1))

    def pixels(self, picture: Image.Image) -> Tensor:
        """Bytes, at the model's size."""
        decoder = self.images.decoder
        if decoder.preprocessing and decoder.gives_pictures:
            return decoder.preprocessing.to_pixels(picture)
        example = self.images[:1].inputs()
        return pil_to_tensor(picture.resize(size_of(example)[::-1]).convert("L" if example.shape[1] == 1 else "RGB"))


@dataclass(frozen=True, eq=False)
class OwnEdit:
    name: str
    function: EditFunction
    lens: Lens

    least_effect: ClassVar[float] = MIN_EFFECT

    @property
    def words(self) -> str:
        return f"are edited by {self.name}"

    @property
    def kind(self) -> CueKind:
        return CueKind("edit", "edit", "the untouched image", True, 0, lambda _: self, is_required=True)

    @property
    def cue(self) -> Cue:
        return Cue({}, "edit", self.name, self, self.lens.scale, True, True, is_required=True)

    def shown_by(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch.images), dtype=torch.bool)

    def add(self, batch: Batch) -> Tensor:
        """It gets each picture at its file's size, as in the audit."""
        pairs = zip(self.lens.opened(batch.images, whole=True), batch.draws.tolist(), strict=True)
        pixels = [self.lens.pixels(self.function(each, torch.Generator().manual_seed(draw))) for each, draw in pairs]
        return sent(torch.stack(pixels), batch.pictures) / 255

    def remove(self, batch: Batch) -> Tensor:
        return batch.pictures

    control = remove
