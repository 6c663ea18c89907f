"""A removable head for DATA's train rows. A stored one grows by the new rows alone."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from unshortcut.datasets.filters import matching, parse_filter
from unshortcut.datasets.groups import attribute_values
from unshortcut.datasets.images import Images
from unshortcut.engine.removable import RemovableHead, features_of, is_still_frozen
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.progress import log
from unshortcut.records import Record
from unshortcut.session import BoundModel
from unshortcut.session.data import Data

# So many old rows are read again, to see that DATA is prepared as it was.
SPOT_CHECKS = 2


@dataclass(frozen=True)
class RemovableOptions:
    """The values of --balance and --core."""

    balance: list[str] = field(default_factory=list)
    core: str | None = None

    @classmethod
    def recorded(cls, record: Record) -> Self | None:
        recipe = record.recipe or {}
        return cls(recipe.get("balance", []), recipe.get("core")) if record.is_removable else None


def stored_head(bound: BoundModel) -> RemovableHead | None:
    return (
        bound.history.removable_head
        if bound.history.removable_head and is_still_frozen(bound.model, bound.record)
        else None
    )


def head_among(bound: BoundModel, data: Data, rows: Images) -> tuple[RemovableHead, Tensor] | tuple[None, None]:
    """The stored head and each of its images' row, if `rows` hold them all under the same labels."""
    if not (head := stored_head(bound)):
        return None, None
    places = _places(head.entries, recorded_entries(data, rows, None), ["content", "label"])
    return (head, rows.rows[places]) if (places >= 0).all() else (None, None)


def entries_for(data: Data, train: Images, settings: RemovableOptions, earlier: RemovableHead | None) -> pd.DataFrame:
    """What the head lists of each image. Where DATA lacks a column, the `earlier` head stands in for it."""
    entries, table = recorded_entries(data, train, earlier), train.table
    if (conditions := parse_filter(settings.core) if settings.core else {}).keys() <= {*table}:
        entries["is_core"] = matching(table, conditions) & bool(conditions)
    if lacking := [column for column in settings.balance if column not in table]:
        if count := int((entries["value"] == "").sum()):
            raise InputError(f"The model is balanced over {lacking[0]!r}, which {count:,} new rows lack. Add it.")
    else:
        entries["value"] = attribute_values(train, data.listing.attribute_columns(settings.balance))
    return entries


def recorded_entries(data: Data, train: Images, earlier: RemovableHead | None) -> pd.DataFrame:
    """An image that the head lacks has a blank value, and is not core."""
    entries = pd.DataFrame(
        {"content": data.hashes(train), "label": train.labels.numpy(), "value": "", "is_core": False}
    )
    if earlier:
        # A relabelled image keeps its value. Of several rows of one file, each has its own.
        for key in (["content"], ["content", "label"]):
            places = _places(entries, earlier.entries, key)
            for column in ("value", "is_core"):
                entries.loc[places >= 0, column] = earlier.entries[column].to_numpy()[places[places >= 0]]
    return entries


def core_of(entries: pd.DataFrame) -> list[tuple[str, int]]:
    core = entries[entries["is_core"]]
    return sorted(zip(core["content"], core["label"], strict=True))


def fitted_head(
    model: Classifier, train: Images, entries: pd.DataFrame, earlier: RemovableHead | None
) -> tuple[RemovableHead, int]:
    """The head, and how many rows were read for it. An `earlier` one must be that of `model`'s backbone."""
    if earlier:
        places = _places(entries, earlier.entries, ["content", "label", "value"])
        old, new = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
        if lacking := len(earlier.entries) - len(old):
            log.info("%d of the model's training images are missing or have changed, so every row is read.", lacking)
        elif earlier.fits(features_of(model, train[old[:SPOT_CHECKS]]), places[old[:SPOT_CHECKS]]):
            return earlier.plus(model, train[new], entries.iloc[new]), len(new)
    return RemovableHead.of(model, train, entries), len(train)


def _places(ours: pd.DataFrame, theirs: pd.DataFrame, key: list[str]) -> np.ndarray:
    """For each of our rows, the position of a row of theirs with the same `key`, or -1. None is given twice."""
    sides = [each[key].assign(repeat=each.groupby(key).cumcount()) for each in (ours, theirs)]
    return pd.MultiIndex.from_frame(sides[1]).get_indexer(pd.MultiIndex.from_frame(sides[0]))
