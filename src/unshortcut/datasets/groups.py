"""Groups (a label with an attribute value), units such as patients, and splits that respect both."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from unshortcut.datasets.images import Images, rank_within
from unshortcut.datasets.listing import RESERVED_COLUMNS, names_people

HELD_OUT_SHARE = 0.15
MIN_GROUPS = 5
# A column fixes the label if its images differ in class this much less often than two random images do.
MAX_DISAGREEMENT = 0.2
_NAMES_A_UNIT = re.compile(r"id$|lesion|study|slide|video|specimen")


def attribute_values(images: Images, columns: Sequence[str]) -> np.ndarray:
    """Each image's attribute as text. Several columns are joined, and none gives one blank value."""
    if not columns:
        return np.full(len(images), "", dtype=object)
    table = images.table
    return np.array([" / ".join(cells) for cells in zip(*(table[c] for c in columns), strict=True)], dtype=object)


def attribute_ids(images: Images, columns: Sequence[str]) -> Tensor:
    """The attribute values numbered from 0, within this selection."""
    return torch.tensor(pd.factorize(attribute_values(images, columns), sort=True)[0], dtype=torch.long)


def group_ids(images: Images, columns: Sequence[str]) -> Tensor:
    """The groups numbered from 0, within this selection. Without columns they are the classes."""
    return (images.labels * max(len(images), 1) + attribute_ids(images, columns)).unique(return_inverse=True)[1]


def balancing_weights(groups: Tensor) -> Tensor:
    """Weights that sum to 1 and give every group the same total."""
    weights = 1 / groups.bincount()[groups].double()
    return weights / weights.sum()


def usual_values(train: Images, columns: Sequence[str]) -> dict[int, str]:
    """Each class's most common value in train. A tie goes to the value that is rarer in other classes."""
    counts = pd.crosstab(train.labels.numpy(), attribute_values(train, columns))
    totals = counts.sum()
    return {
        int(label): max(counts.columns, key=lambda value: (row[value], -totals[value]))
        for label, row in counts.iterrows()
    }


def is_aligned(images: Images, usual: dict[int, str], columns: Sequence[str]) -> Tensor:
    pairs = zip(images.labels.tolist(), attribute_values(images, columns), strict=True)
    return torch.tensor([usual.get(label) == value for label, value in pairs], dtype=torch.bool)


def conflict_table(train: Images, images: Images, column: str) -> pd.DataFrame:
    """Whether each value, of either selection, conflicts with each class of `images`.

    It does if it has under half the count of the class's usual value in train. Where none has, any fewer will do.
    """
    taught, seen = (attribute_values(each, [column] if column else []) for each in (train, images))
    counts = pd.crosstab(train.labels.numpy(), taught)
    counts = counts.reindex(index=images.present, columns=sorted({*taught, *seen})).fillna(0)
    table = counts.lt(counts.max(axis=1) / 2, axis=0)
    return table if table.any(axis=None) else counts.lt(counts.max(axis=1), axis=0)


def conflicts(train: Images, images: Images, columns: Sequence[str]) -> Tensor:
    """Whether each image conflicts with the bias in any of the columns."""
    found = np.zeros(len(images), dtype=bool)
    for column in columns if len(images) else ():
        table = conflict_table(train, images, column)
        places = table.index.get_indexer(images.labels.numpy()), table.columns.get_indexer(images.table[column])
        found |= table.to_numpy()[places]
    return torch.tensor(found)


def most_telling_group(table: pd.DataFrame, columns: Sequence[str]) -> dict[str, str]:
    """The filter for the group with the largest term in the mutual information of label and attribute."""
    terms = []
    for column in columns:
        joint = pd.crosstab(table["label"], table[column], normalize=True)
        expected = np.outer(joint.sum(axis=1), joint.sum(axis=0))
        information = (joint * np.log(joint.clip(lower=1e-12) / expected)).stack()
        label, value = information.idxmax()
        terms.append((information.max(), {"label": label, column: value}))
    return max(terms, key=lambda term: term[0])[1]


def pair_ids(images: Images) -> Tensor:
    """Numbers from 0, in order of appearance, that only an image's repeats and counterfactuals share with it."""
    table = images.table
    pairs = table["pair"] if "pair" in table else [""] * len(table)
    keys = zip(pairs, images.labels.tolist(), table["file_name"], strict=True)
    seen: dict[object, int] = {}
    return torch.tensor(
        [seen.setdefault((pair, label) if pair else file, len(seen)) for pair, label, file in keys], dtype=torch.long
    )


def unit_ids(images: Images, strata: Tensor) -> Tensor:
    """Like `pair_ids`, and also shared by the images of one patient or lesion, where that fixes the label."""
    units, table = pair_ids(images), images.table.reset_index(drop=True)
    for column, fixes_label in group_columns(table):
        groups = table[column].where(table[column] != "")
        # In a stratum with fewer, one group would be too large a part of it.
        has_enough = (groups.groupby(strata.numpy()).transform("nunique") >= MIN_GROUPS).to_numpy()
        if fixes_label and len(rows := np.flatnonzero(has_enough & groups.notna())):
            first = pd.Series(units.numpy()[rows]).groupby(groups.to_numpy()[rows]).transform("first")
            links = coo_array((np.ones(len(rows)), (units.numpy()[rows], first)), shape=(int(units.max()) + 1,) * 2)
            units = torch.tensor(connected_components(links, directed=False)[1], dtype=torch.long)[units]
    return units


def deal(
    images: Images, strata: Tensor, generator: torch.Generator, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each image's random rank within its stratum, and the stratum's size. Images of one unit share a rank."""
    units = unit_ids(images, strata) if units is None else units
    shared = torch.zeros(len(units.unique()), dtype=torch.long).scatter_reduce(0, units, strata, "amax")
    return rank_within(shared, generator)[units], shared.bincount()[shared][units]


def hold_out(train: Images, strata: Tensor, generator: torch.Generator) -> tuple[Images, Images]:
    """Split into (train, validation) with a share of every stratum. A lone image stays in train."""
    places, sizes = deal(train, strata, generator)
    held = places < (sizes * HELD_OUT_SHARE).ceil().minimum(sizes - 1)
    return train[~held], train[held]


class GroupColumn(NamedTuple):
    name: str
    fixes_label: bool


def group_columns(table: pd.DataFrame, attributes: Collection[str] = ()) -> Iterator[GroupColumn]:
    """An attribute has a few values, each with many images. A group column has many, or a name that says so."""
    labels = table["label"]
    chance = (labels.value_counts(normalize=True) ** 2).sum()
    for column in table.columns.difference([*RESERVED_COLUMNS, "mask", "box", *attributes], sort=False):
        cells = table[column]
        values, repeats = set(cells.unique()) - {""}, cells.duplicated() & (cells != "")
        if len(values) <= labels.nunique() or not repeats.any():
            continue
        # A running number may start again in each split.
        if all(map(str.isdecimal, values)) and not table.duplicated([column, "split"]).any():
            continue
        disagreement = (labels != labels.groupby(cells).transform("first"))[repeats].mean()
        # In a column of measurements, a few repeats share their label by chance.
        fixes_label = disagreement < MAX_DISAGREEMENT * (1 - chance) and chance ** repeats.sum() < 0.01
        is_many = len(values) ** 2 >= len(table) and len(values) > 2 * labels.nunique()
        is_named = bool(_NAMES_A_UNIT.search(column))
        if names_people(cells) or is_many + is_named + int(fixes_label) >= 2:
            yield GroupColumn(column, bool(fixes_label))


def also_in(rows: pd.DataFrame, others: pd.DataFrame, column: str) -> pd.Series:
    """Whether each row's group has images among `others`."""
    return rows[column].isin(others[column].unique()) & (rows[column] != "")
