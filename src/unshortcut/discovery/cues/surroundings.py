"""The surroundings: whatever lies outside the subject's mask."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unshortcut.datasets.cues import Batch
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.registry import Sides, cue_kind
from unshortcut.discovery.pixels import has_background
from unshortcut.discovery.probes import SideProbe
from unshortcut.discovery.subjects import Subjects

# Many classes have a habitat. It is a shortcut once it tells the class this well, and mostly no other class.
MIN_SHARE = 0.67


@dataclass(frozen=True, eq=False)
class Surround:
    subjects: Subjects
    probe: SideProbe
    # Images that have these surroundings, and images that have others.
    donors: Images
    others: Images

    words: ClassVar[str] = "share a kind of surroundings"
    # Where every class has its own backdrop, each one shows only a part of the reliance.
    least_effect: ClassVar[float] = 7.0

    def shown_by(self, batch: Batch) -> Tensor:
        return self.probe.says_ours(batch.images)

    def add(self, batch: Batch) -> Tensor:
        return self._moved(batch, self.donors)

    def remove(self, batch: Batch) -> Tensor:
        return self._moved(batch, self.others)

    control = remove

    def _moved(self, batch: Batch, donors: Images) -> Tensor:
        backdrops, masks = self.subjects.backdrops(donors[batch.draws % len(donors)]), self.subjects.masks(batch.images)
        return torch.lerp(backdrops, batch.pictures, masks)


@cue_kind("surround", "surround", control="the subject moved to other classes' surroundings", is_exact=False, order=5)
def find_surround(sides: Sides) -> Surround | None:
    subjects = sides.scene.subjects
    # On one plain colour, all that lies around a subject is its own outline.
    if not (sides.is_known or any(map(has_background, sides.pictures)) or _differ_in_tone(*sides.pictures)):
        return None
    probe = SideProbe(subjects.surroundings, sides.ours[: sides.featured], sides.theirs)
    if not (probe.tells(0) if sides.is_known else probe.tells(MIN_SHARE) and probe.is_specific):
        return None
    return Surround(subjects, probe, *probe.typical)


def _differ_in_tone(ours: Tensor, theirs: Tensor) -> bool:
    first, second = (
        each[:, :, :: each.shape[2] - 1, :: each.shape[3] - 1].flatten(2).median(2).values for each in (ours, theirs)
    )
    return bool((first.median(0).values - second.median(0).values).abs().max() > 0.03)
