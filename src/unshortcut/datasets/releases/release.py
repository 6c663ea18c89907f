"""What a release's file declares, and the reading that all of them share."""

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
