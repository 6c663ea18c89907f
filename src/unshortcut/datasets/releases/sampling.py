"""Seeded subsets and splits of a release's rows."""

import math

import numpy as np
import pandas as pd

from unshortcut.errors import InputError

VAL_SHARE = 0.15


def conflicting_share(ratio: str) -> float:
    """`99.5:0.5`, aligned to conflicting, gives 0.005."""
    try:
        aligned, conflicting = map(float, ratio.split(":"))
    except ValueError:
        aligned = conflicting = math.nan
    if not math.inf > aligned >= conflicting > 0:
        raise InputError(
            f"Option ratio reads ALIGNED:CONFLICTING, such as 99.5:0.5, with the larger number first "
            f"and both above 0, but got {ratio!r}."
        )
    return conflicting / (aligned + conflicting)


def turns(rows: pd.DataFrame, columns: list[str], random: np.random.Generator) -> tuple[pd.Series, pd.Series]:
    """Each row's place in a random order of its group, and the size of that group."""
    groups = rows.sample(frac=1, random_state=random).groupby(columns)
    return groups.cumcount()[rows.index], groups["label"].transform("size")[rows.index]


def take_share(rows: pd.DataFrame, columns: list[str], share: float, random: np.random.Generator) -> pd.DataFrame:
    """A share of every group in every split. No group becomes empty."""
    turn, size = turns(rows, ["split", *columns], random)
    return rows[turn < (size * share).round().clip(lower=1)]


def with_val(rows: pd.DataFrame, columns: list[str], random: np.random.Generator) -> pd.DataFrame:
    """Move a share of every training group to val. A lone image stays in train."""
    turn, size = turns(rows, ["split", *columns], random)
    held = (rows["split"] == "train") & (turn < np.minimum((size * VAL_SHARE).round().clip(lower=1), size - 1))
    return rows.assign(split=rows["split"].mask(held, "val"))


def thin(rows: pd.DataFrame, aligned: pd.Series, split: str, share: float, random: np.random.Generator) -> pd.DataFrame:
    """Drop rows of one split until `share` of each class conflicts, keeping at least one on each side."""
    dropped: list[int] = []
    for _, members in rows[rows["split"] == split].groupby("label"):
        is_usual = aligned[members.index].to_numpy()
        usual, unusual = members.index[is_usual], members.index[~is_usual]
        if not len(usual) or not len(unusual):
            continue
        wanted = max(1, round(len(usual) * share / (1 - share)))
        if wanted <= len(unusual):
            dropped += list(random.permutation(unusual)[wanted:])
        else:
            dropped += list(random.permutation(usual)[round(len(unusual) * (1 - share) / share) :])
    return rows.drop(dropped)
