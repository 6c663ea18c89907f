"""What the releases share: their declaration, file parsing, and seeded subsets and splits."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unshortcut.datasets.readers.folders import is_visible
from unshortcut.errors import InputError, first_line
from unshortcut.options import bounded

VAL_SHARE = 0.15


@dataclass(frozen=True)
class ReleaseOptions:
    # Of every group in every split.
    share: float = bounded(1.0, above=0, most=1)


@dataclass(frozen=True)
class Build:
    """`root` is the release's folder, and `folder` takes any images that have to be made."""

    root: Path
    folder: Path
    random: np.random.Generator


@dataclass(frozen=True)
class Release:
    """`rows` names a release's own image by its absolute path, and one that it made by a relative path."""

    name: str
    attribute: str
    options: type[Any]
    rows: Callable[[Build, Any], pd.DataFrame]
    # Any one of these marks the release's folder. An embedded release has none.
    markers: tuple[str, ...]

    def locate(self, source: Path) -> Path:
        """Archives unpack into a folder or two of their own, so look that far down."""
        if not source.is_dir():
            raise InputError(f"SOURCE {source} is not a folder. Unpack {self.name} and name its folder.")
        for depth in ("", "*/", "*/*/"):
            for marker in self.markers:
                # A Mac's archive repeats every folder under __MACOSX.
                found = sorted(
                    path for path in source.glob(depth + marker) if all(map(is_visible, path.relative_to(source).parts))
                )
                if found:
                    return found[0].parents[marker.count("/")].resolve()
        raise InputError(f"{source} is not the {self.name} release: it has no {' or '.join(self.markers)}.")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blame `file` for whatever goes wrong in parsing it."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{file} is missing or not in the release's format ({first_line(error)}). Download it again."
        ) from error


def decoded(codes: pd.Series, meanings: Mapping[str, str]) -> pd.Series:
    """The words for a release's codes. Call it under `reading`."""
    words = codes.map(meanings)
    if words.isna().any():
        raise ValueError(f"{codes.name} is {codes[words.isna()].iloc[0]!r}, not one of {', '.join(meanings)}")
    return words


def paths(folder: Path, names: Iterable[str]) -> list[str]:
    return [str(folder / name) for name in names]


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
    """Each row's random rank within its group, and the size of that group."""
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
