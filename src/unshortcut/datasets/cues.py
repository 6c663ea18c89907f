"""A cue is something visible that some images carry, such as a watermark or a tint. It can be put on others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.filters import format_filter, matching
from unshortcut.datasets.images import Images

SCALE_IMAGES = 256
# The values of a column that `discover` adds. It leaves some rows unread, such as those of the test split.
PRESENT, ABSENT, UNREAD = "yes", "no", "unread"


def sent(values: Tensor, like: Tensor) -> Tensor:
    """On the device of `like`. An ordinary copy to a GPU would wait for all the work that is queued there."""
    return values.to(like.device, non_blocking=like.device.type != "cpu")


class Batch(NamedTuple):
    """Pictures from 0 to 1 on any device, and the rows that they show. The same `draws` give the same edit."""

    pictures: Tensor
    images: Images
    # A whole number for each picture, on the CPU.
    draws: Tensor


class Change(Protocol):
    """Both methods return pictures on the batch's device, and never wait for it."""

    def add(self, batch: Batch) -> Tensor: ...

    def remove(self, batch: Batch) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class PixelScale:
    """Between a model's inputs and pictures with values from 0 to 1."""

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
        return (inputs - self.black) / (self.white - self.black)

    def inputs(self, pictures: Tensor) -> Tensor:
        return pictures.clamp(0, 1).to(self.black.device) * (self.white - self.black) + self.black

    def edited(self, change: Callable[[Batch], Tensor], inputs: Tensor, images: Images, draws: Tensor) -> Tensor:
        # Row numbers serve as draws too, and neighbours should not get like ones.
        batch = Batch(self.pictures(inputs), replace(images, edit=None), draws * 2654435761 % (2**31 - 1))
        return self.inputs(change(batch))

    def copies(self, change: Callable[[Batch], Tensor], images: Images) -> Images:
        """The same rows, which from now on are read with this change."""
        earlier = images.edit or (lambda inputs, _: inputs)
        return replace(
            images,
            edit=lambda inputs, rows: self.edited(change, earlier(inputs, rows), replace(images, rows=rows), rows),
        )


@dataclass(frozen=True, eq=False)
class Cue:
    """The rows that meet `conditions` carry it. Without conditions, none does."""

    conditions: dict[str, str]
    # Its kind's name. A picture has at most one cue of a kind.
    name: str
    description: str
    change: Change
    scale: PixelScale
    # Putting it on turned the model towards its class, and taking it off turned the model away.
    is_two_way: bool
    # It is an exact overlay or tint, so a copy is as good as a real image.
    is_exact: bool
    # The user named this very cue, so a result that still follows it misses its goal.
    is_required: bool = False

    def __str__(self) -> str:
        return format_filter(self.conditions) or self.description

    @property
    def described(self) -> dict[str, object]:
        rows = format_filter(self.conditions)
        return {"rows": rows, "cue": self.name, "description": self.description, "two_way": self.is_two_way}

    def carried_by(self, images: Images) -> Tensor:
        return torch.tensor(matching(images.table, self.conditions) & bool(self.conditions))


class Shuffler:
    """Deals the cues out anew, whatever the label. Each kind is dealt apart, the widest edit first."""

    def __init__(self, cues: Sequence[Cue], train: Images) -> None:
        self._kinds = []
        # The user's edit starts again from the file, so it must come first.
        ordered = sorted(cues, key=lambda cue: (cue.name != "edit", cue.is_exact, cue.name != "surround"))
        for name in dict.fromkeys(cue.name for cue in ordered):
            alike = [cue for cue in cues if cue.name == name]
            carried = torch.zeros(len(alike), train.total_rows, dtype=torch.bool)
            carried[:, train.rows] = torch.stack([cue.carried_by(train) for cue in alike])
            # A mark is put on half of the images. A class's surroundings are only one kind among the others'.
            bare_share = (~carried[:, train.rows].any(0)).float().mean().item()
            self._kinds.append((alike, carried, min(bare_share, 0.5 if alike[0].is_exact else 0.75)))

    def has_cue(self, images: Images) -> Tensor:
        return torch.stack([carried[:, images.rows].any(0) for _, carried, _ in self._kinds]).any(0)

    def shuffled(self, images: Images, draws: Tensor) -> Tensor:
        """The inputs, each with one cue of every kind or none, as its whole number in `draws` decides."""
        inputs = images.inputs()
        for position, (cues, carried, bare_share) in enumerate(self._kinds):
            draws = (draws * 48271 + position) % (2**31 - 1)
            carries, picks = carried[:, images.rows], F.one_hot(draws // 1000 % len(cues), len(cues)).T.bool()
            gets = picks & (draws % 1000 >= 1000 * bare_share)
            # An edit leaves traces. They must be on images of every class, or they become the new shortcut.
            is_edited = (gets != carries).any(0) | (draws // 10**6 % 3 < (1 if cues[0].is_exact else 2))
            traced = picks & is_edited & ~(gets | carries).any(0)
            _apply(cues, "add", traced, inputs, images, draws // 3)
            _apply(cues, "remove", (carries & is_edited) | traced, inputs, images, draws // 3)
            _apply(cues, "add", gets & is_edited, inputs, images, draws)
        return inputs

    def contradicted(self, inputs: Tensor, images: Images) -> Tensor:
        """The inputs with their own cues taken off. Those that have none of a kind get one."""
        inputs = inputs.clone()
        for cues, carried, _ in self._kinds:
            carries, draws = carried[:, images.rows], images.rows * 48271 % 65537
            _apply(cues, "remove", carries, inputs, images, draws)
            _apply(
                cues, "add", F.one_hot(draws % len(cues), len(cues)).T.bool() & ~carries.any(0), inputs, images, draws
            )
        return inputs


def _apply(cues: Sequence[Cue], verb: str, chosen: Tensor, inputs: Tensor, images: Images, draws: Tensor) -> None:
    """Edit `inputs` in place. Row i of `chosen`, on the CPU, says which of them cue i is for."""
    for cue, is_chosen in zip(cues, chosen, strict=True):
        if len(places := is_chosen.nonzero()[:, 0]):
            there = sent(places, inputs)
            inputs[there] = cue.scale.edited(getattr(cue.change, verb), inputs[there], images[places], draws[places])
