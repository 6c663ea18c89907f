"""The images that `debias` is judged on: real ones, and counterfactual copies where a group has too few."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unshortcut.caveats import Notes
from unshortcut.datasets.cues import Cue
from unshortcut.datasets.groups import group_ids, pair_ids, usual_values
from unshortcut.datasets.images import Images

MIN_GROUP_SIZE = 5
# A group with fewer real images than this is filled up with copies, if a cue can make them.
ENOUGH_IMAGES = 30
SCORED_IMAGES = 1200


@dataclass(frozen=True)
class Group:
    """One class with one value of one column. `members` are positions among the scored images."""

    label: str
    column: str | None
    value: str | None
    members: Tensor
    copies: int
    conflicts: bool

    def __str__(self) -> str:
        name = f"{self.label} with {self.column}={self.value}" if self.column else self.label
        return f"{name}, {len(self.members)} images" + (f" of which {self.copies} are copies" if self.copies else "")

    @property
    def described(self) -> dict[str, Any]:
        named = {"label": self.label, "column": self.column, "value": self.value}
        return named | {"count": len(self.members), "copies": self.copies}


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
        copies = _copies(real, cues, generator, notes)
        self.parts = [real, *(part for part, _ in copies)]
        tables = [real.table, *(part.table.assign(**values) for part, values in copies)]
        self.labels = torch.cat([part.labels for part in self.parts])
        self.is_real = torch.arange(len(self.labels)) < len(real)
        self.units = pair_ids(replace(real, rows=torch.cat([part.rows for part in self.parts])))
        # Undoes the sampling, so that accuracy is that of the whole validation split.
        real_strata = group_ids(real, columns)
        self.weights = torch.zeros(len(self.labels), dtype=torch.float64)
        self.weights[self.is_real] = (strata.bincount().double() / real_strata.bincount())[real_strata] / len(val)
        groups = self._all_groups(train, pd.concat(tables, ignore_index=True), columns)
        self.conflicting = torch.zeros(len(self.labels), dtype=torch.bool)
        for group in groups:
            self.conflicting[group.members] |= group.conflicts
        self.groups = [group for group in groups if len(group.members) >= MIN_GROUP_SIZE] or groups
        values = sum((train + val).table[column].nunique() for column in columns) or 1
        possible = len(self.labels.unique()) * values
        self.is_complete = len(self.groups) == possible
        if not self.is_complete:
            notes.add(
                f"{possible - len(self.groups)} of {possible} groups have fewer than {MIN_GROUP_SIZE} validation "
                "images and could not be checked one by one. The real worst group may be among them."
            )

    def _all_groups(self, train: Images, table: pd.DataFrame, columns: Sequence[str]) -> list[Group]:
        groups = []
        for column in columns or [""]:
            usual = usual_values(train, [column]) if column else {}
            values = table[column].to_numpy() if column else np.full(len(table), "")
            for (label, value), positions in table.groupby([self.labels.numpy(), values]).indices.items():
                members = torch.tensor(positions)
                copies, conflicts = int((~self.is_real[members]).sum()), usual.get(label, value) != value
                name = table["label"].iloc[positions[0]]
                groups.append(Group(name, column or None, value or None, members, copies, conflicts))
        return groups


def _copies(
    real: Images, cues: Sequence[Cue], generator: torch.Generator, notes: Notes
) -> list[tuple[Images, dict[str, str]]]:
    """Validation images with a cue added or taken away, each lot with the values that its rows then have."""
    copies = []
    each = max(2 * MIN_GROUP_SIZE, SCORED_IMAGES // max(len(cues) * len(real.labels.unique()), 1))
    for cue in cues:
        carries = cue.carried_by(real)
        for is_there, edit, values in ((carries, cue.paste, cue.conditions), (~carries, cue.erase, cue.without)):
            counts = real[is_there].labels.bincount(minlength=int(real.labels.max()) + 1)
            sources = real[~is_there & (counts[real.labels] < ENOUGH_IMAGES)]
            if values and len(sources):
                notes.add(
                    "Validation has too few images of some groups, so they are filled up with copies of its images "
                    "that have the cue pasted in or taken away."
                )
                copies.append((replace(sources.sample_each(sources.labels, each, generator), edit=edit), values))
    return copies
