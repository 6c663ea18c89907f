"""The images that `debias` is judged on: real ones in their groups, and edited copies that contradict a cue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unshortcut.datasets.cues import Cue
from unshortcut.datasets.groups import attribute_values, conflict_table, group_ids, pair_ids
from unshortcut.datasets.images import Images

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
        real: Images,
        copies: Sequence[tuple[Cue, Images]] = (),
    ) -> None:
        self._train, self._val, self._columns, self._copies = train, val, columns, copies
        self.parts = parts = [real, *(images for _, images in copies)]
        self.labels = torch.cat([part.labels for part in parts])
        self.is_real = torch.arange(len(self.labels)) < len(real)
        # Which are the copies of each cue that is exact, or that the user named.
        owners = [(None, real), *copies]
        self.required = [
            (str(cue), torch.cat([torch.full((len(images),), owner is cue) for owner, images in owners]))
            for cue in dict.fromkeys(cue for cue, _ in copies)
            if cue.is_exact or cue.is_required
        ]
        rows = torch.cat([part.rows for part in parts])
        self.units = pair_ids(replace(real, rows=rows))
        self.in_val = self.is_real & torch.isin(rows, val.rows)
        # Undoes the sampling, so that accuracy is that of the whole validation split.
        strata, sampled = group_ids(val, columns), group_ids(real[self.in_val[: len(real)]], columns)
        self.weights = torch.zeros(len(self.labels), dtype=torch.float64)
        self.weights[self.in_val] = (strata.bincount().double() / sampled.bincount())[sampled] / len(val)
        self.possible = [group for column in columns or [""] for group in _groups(train, real, column)]
        self.groups = [group for group in self.possible if len(group.members)]
        self.conflicting = torch.zeros(len(self.labels), dtype=torch.bool)
        for group in self.groups:
            self.conflicting[group.members] |= group.conflicts
        self._wanted = [group for group in self.possible if group.conflicts and len(group.members) < ENOUGH_IMAGES]
        self.small_groups = sum(len(group.members) < MIN_GROUP_SIZE for group in self.possible)

    @classmethod
    def sampled(
        cls, train: Images, val: Images, columns: Sequence[str], cues: Sequence[Cue], generator: torch.Generator
    ) -> "ValidationSet":
        strata = group_ids(val, columns)
        real = val.sample_each(strata, max(ENOUGH_IMAGES, SCORED_IMAGES // len(strata.unique())), generator)
        # An edit judges only if it was shown to stand for the shortcut.
        judging = [cue for cue in cues if cue.is_two_way or cue.is_required]
        return cls(train, val, columns, real, list(_copies(train, real, judging, generator)))

    def with_real(self, more: Images) -> "ValidationSet":
        """With these after its own real images. They count in their groups, and not in the overall accuracy."""
        return ValidationSet(self._train, self._val, self._columns, self.parts[0] + more, self._copies)

    def whole(self) -> "ValidationSet":
        """All of the validation split, and no copies."""
        return ValidationSet(self._train, self._val, self._columns, self._val)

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
    """Every class with every value, empty or not."""
    names = dict(zip(real.labels.tolist(), real.table["label"], strict=True))
    members = real.table.groupby([real.labels.numpy(), attribute_values(real, [column] if column else [])]).indices
    for (label, value), is_conflicting in conflict_table(train, real, column).stack().items():
        positions = torch.tensor(members.get((label, value), []), dtype=torch.long)
        yield Group(names[label], column or None, value or None, positions, bool(is_conflicting))


def _copies(
    train: Images, real: Images, cues: Sequence[Cue], generator: torch.Generator
) -> Iterator[tuple[Cue, Images]]:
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
            # No image carries an edit, so its copies are all of one sort.
            if len(drawn := sources.sample_evenly(sources.labels, count * (1 if cue.conditions else 2), generator)):
                yield cue, cue.scale.copies(change, drawn)
