"""The images that `debias` is judged on: real ones in their groups, and edited copies that contradict a cue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cues import Cue
from unshortcut.datasets.groups import group_ids, pair_ids
from unshortcut.datasets.images import Images

SMALL_GROUPS = caveat("groups-too-small")

MIN_GROUP_SIZE = 5
# A group of this many images is known to within about 15 points.
ENOUGH_IMAGES = 30
SCORED_IMAGES, EDITED_IMAGES = 1200, 400
MAX_WANTED_GROUPS = 100


@dataclass(frozen=True)
class Group:
    """One class with one value of one column. `members` are positions among the scored images."""

    label: str
    column: str | None
    value: str | None
    members: Tensor
    conflicts: bool

    def __str__(self) -> str:
        name = f"{self.label} with {self.column}={self.value}" if self.column else self.label
        return f"{name}, {len(self.members)} images"

    @property
    def described(self) -> dict[str, Any]:
        return {"label": self.label, "column": self.column, "value": self.value, "count": len(self.members)}


class ValidationSet:
    """Every tensor here has one value for each image of `parts`, in order. The first part holds the real images."""

    def __init__(
        self,
        train: Images,
        val: Images,
        columns: Sequence[str],
        cues: Sequence[Cue],
        generator: torch.Generator,
        notes: Notes,
    ) -> None:
        strata = group_ids(val, columns)
        real = val.sample_each(strata, max(ENOUGH_IMAGES, SCORED_IMAGES // len(strata.unique())), generator)
        # An edit judges only if it was shown to stand for the shortcut.
        self.parts = [real, *_copies(train, real, [cue for cue in cues if cue.is_two_way], generator)]
        self.labels = torch.cat([part.labels for part in self.parts])
        self.is_real = torch.arange(len(self.labels)) < len(real)
        self.units = pair_ids(replace(real, rows=torch.cat([part.rows for part in self.parts])))
        # Undoes the sampling, so that accuracy is that of the whole validation split.
        real_strata = group_ids(real, columns)
        self.weights = torch.zeros(len(self.labels), dtype=torch.float64)
        self.weights[self.is_real] = (strata.bincount().double() / real_strata.bincount())[real_strata] / len(val)
        possible = [group for column in columns or [""] for group in _groups(train, real, column)]
        self.groups = [group for group in possible if len(group.members)]
        self.conflicting = torch.zeros(len(self.labels), dtype=torch.bool)
        for group in self.groups:
            self.conflicting[group.members] |= group.conflicts
        self._wanted = [group for group in possible if group.conflicts and len(group.members) < ENOUGH_IMAGES]
        small = sum(len(group.members) < MIN_GROUP_SIZE for group in possible)
        self.is_complete = not small
        if small:
            notes.add(
                SMALL_GROUPS,
                f"{small} of {len(possible)} groups have fewer than {MIN_GROUP_SIZE} validation images. The worst "
                "group's figure is rough, and leaves out any group that has none.",
            )

    @property
    def wanted(self) -> list[dict[str, Any]]:
        """The groups that conflict with the bias and are too small to judge by, emptiest first."""
        return [
            {
                "label": each.label,
                "column": each.column,
                "attribute": each.value,
                "have": len(each.members),
                "want": ENOUGH_IMAGES,
            }
            for each in sorted(self._wanted, key=lambda group: len(group.members))[:MAX_WANTED_GROUPS]
        ]


def _groups(train: Images, real: Images, column: str) -> Iterator[Group]:
    """Every class with every value, empty or not. A value conflicts if it has under half the class's usual count."""
    taught, seen = (each.table[column].to_numpy() if column else np.full(len(each), "") for each in (train, real))
    names = dict(zip(real.labels.tolist(), real.table["label"], strict=True))
    counts = (
        pd.crosstab(train.labels.numpy(), taught)
        .reindex(index=sorted(names), columns=sorted({*taught, *seen}))
        .fillna(0)
    )
    conflicts = counts.lt(counts.max(axis=1) / 2, axis=0)
    if not conflicts.any(axis=None):
        conflicts = counts.lt(counts.max(axis=1), axis=0)
    members = real.table.groupby([real.labels.numpy(), seen]).indices
    for (label, value), is_conflicting in conflicts.stack().items():
        positions = torch.tensor(members.get((label, value), []), dtype=torch.long)
        yield Group(names[label], column or None, value or None, positions, bool(is_conflicting))


def _copies(train: Images, real: Images, cues: Sequence[Cue], generator: torch.Generator) -> Iterator[Images]:
    """Validation images with a cue put on where it is rare for their class, or taken off where it is common."""
    count = max(EDITED_IMAGES // (2 * len(cues)), 2 * MIN_GROUP_SIZE) if cues else 0
    for cue in cues:
        carriers, sizes = (
            train.labels.bincount(each, int(real.labels.max()) + 1) for each in (cue.carried_by(train).float(), None)
        )
        is_common, carries = (carriers > sizes / 3)[real.labels], cue.carried_by(real)
        for change, sources in (
            (cue.change.add, real[~is_common & ~carries]),
            (cue.change.remove, real[is_common & carries]),
        ):
            if len(sources):
                yield cue.scale.copies(change, sources.sample_evenly(sources.labels, count, generator))
