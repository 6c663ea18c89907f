"""A cue is something visible that some images carry, such as a watermark or a tint. It can be put on others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from unshortcut.datasets.filters import format_filter, matching
from unshortcut.datasets.images import Images

SCALE_IMAGES = 256
# The values of a column that `discover` adds. It leaves some rows unread, such as those of the test split.
PRESENT, ABSENT, UNREAD = "yes", "no", "unread"


class Change(Protocol):
    """Works on batches of pictures, with values from 0 to 1. The same whole numbers in `draws` give the same result."""

    def add(self, pictures: Tensor, draws: Tensor) -> Tensor: ...

    def remove(self, pictures: Tensor) -> Tensor | None:
        """None where it cannot be undone."""


@dataclass(frozen=True, eq=False)
class PixelScale:
    """Between a model's inputs and pictures on the CPU with values from 0 to 1."""

    black: Tensor
    white: Tensor

    @classmethod
    def of(cls, images: Images) -> Self | None:
        """None if the inputs are no pictures. Tensors that came ready are taken to reach from black to white."""
        example = images[:1].inputs()
        if example.ndim != 4 or example.shape[1] not in (1, 3) or min(example.shape[2:]) < 8:
            return None
        if preprocessing := images.decoder.preprocessing:
            black, white = (preprocessing.from_unit(torch.full_like(example[:, :, :1, :1], end)) for end in (0, 1))
            return cls(black, white)
        inputs = images.sample(SCALE_IMAGES, torch.Generator().manual_seed(0)).inputs()
        black = inputs.amin((0, 2, 3), keepdim=True)
        return cls(black, inputs.amax((0, 2, 3), keepdim=True).maximum(black + 1e-6))

    def pictures(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.black) / (self.white - self.black)).cpu()

    def inputs(self, pictures: Tensor) -> Tensor:
        return pictures.clamp(0, 1).to(self.black.device) * (self.white - self.black) + self.black


@dataclass(frozen=True, eq=False)
class Cue:
    """The rows that meet `conditions` carry it. `paste` and `erase` suit `Images.edit`."""

    conditions: dict[str, str]
    description: str
    # The share of the picture that it covers, and whether always the same part.
    area: float
    fixed_place: bool
    change: Change
    scale: PixelScale
    can_erase: bool
    # Copies are like real images. Others serve to judge by, but a model trained on them learns their flaws.
    is_faithful: bool
    # What the column says of a row without the cue, if the cue can be erased and there is one such value.
    without: dict[str, str] | None

    def __str__(self) -> str:
        return format_filter(self.conditions)

    @property
    def described(self) -> dict[str, object]:
        return {"rows": str(self), "description": self.description, "area": self.area, "fixed_place": self.fixed_place}

    def carried_by(self, images: Images) -> Tensor:
        return torch.tensor(matching(images.table, self.conditions))

    def paste(self, inputs: Tensor, draws: Tensor) -> Tensor:
        # Row numbers serve as draws too, and neighbours should not get like ones.
        return self.scale.inputs(self.change.add(self.scale.pictures(inputs), draws * 2654435761 % (2**31 - 1)))

    def erase(self, inputs: Tensor, _: Tensor | None = None) -> Tensor:
        """The inputs as they are, if the cue cannot be undone."""
        erased = self.change.remove(self.scale.pictures(inputs))
        return inputs if erased is None else self.scale.inputs(erased)


def shuffle_cues(cues: Sequence[Cue], images: Images, draws: Tensor) -> Tensor:
    """The inputs with their own cues erased, and each with one of the cues or none, as its whole number draws."""
    inputs = images.inputs()
    is_pasted, picks, draws = draws % 2 == 1, draws // 2 % len(cues), draws // (2 * len(cues))
    carried = [cue.carried_by(images) for cue in cues]
    for index, (cue, carries) in enumerate(zip(cues, carried, strict=True)):
        # Erasing leaves traces. They must be on images of every class, or they become the new shortcut.
        traced = cue.can_erase & ~carries & (picks == index) & (draws % 3 == 0)
        if traced.any():
            inputs[traced] = cue.paste(inputs[traced], draws[traced] // 3)
        if (erased := cue.can_erase & (carries | traced)).any():
            inputs[erased] = cue.erase(inputs[erased])
    for index, (cue, carries) in enumerate(zip(cues, carried, strict=True)):
        if (pasted := is_pasted & (picks == index) & (cue.can_erase | ~carries)).any():
            inputs[pasted] = cue.paste(inputs[pasted], draws[pasted])
    return inputs
