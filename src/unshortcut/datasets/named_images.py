"""The rows that `--images` or a filter names, with their copies."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import torch

from unshortcut.caveats import Notes
from unshortcut.datasets.copies import Prints, match, prints_of, prints_of_files
from unshortcut.datasets.filters import format_filter, matching, parse_filter
from unshortcut.datasets.images import Images
from unshortcut.datasets.readers.csv_table import clean_name, column_name, read_csv, reading_text
from unshortcut.datasets.readers.folders import IMAGE_SUFFIXES, image_files
from unshortcut.errors import InputError, unknown

# A list or a folder, or in Python the paths themselves, or positions in the train Dataset.
ImageNames = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | int] | None

_LISTED = 5


@dataclass(frozen=True)
class NamedImages:
    """`rows` has the named rows and their copies. `hashes` are theirs, and those of named files outside DATA."""

    rows: Images
    hashes: list[str]
    copies: int
    filter: str | None


def name_images(among: Images, names: ImageNames, text: str | None, notes: Notes) -> NamedImages:
    """Match by path, then by content. Any name that matches nothing is an error."""
    if names is not None and text is not None:
        raise InputError("Name the images with --images or with --forget, not with both.")
    outside: list[str] = []
    if text is not None:
        text, named = format_filter(parse_filter(text)), _filtered(among, text)
    else:
        named, outside = _by_path(among, *_read_names(names))
    prints = prints_of(among)
    foreign = prints_of_files(outside)
    by_content = match(foreign, prints)
    _refuse_unmatched([outside[place] for place in sorted(set(range(len(outside))) - {c.first for c in by_content})])
    named = sorted({*named, *(copy.second for copy in by_content)})
    chosen = _with_copies(prints, named)
    if copies := len(chosen) - len(named):
        first = among.table["file_name"].iloc[min(set(chosen) - set(named))]
        notes.add(
            f"Copies of the named images count too. DATA has {copies:,}, such as {'/'.join(Path(first).parts[-2:])}."
        )
    return NamedImages(among[chosen], sorted({*prints[chosen].hashes, *foreign.hashes}), copies, text)


def _with_copies(prints: Prints, named: list[int]) -> list[int]:
    return sorted({*named, *(copy.second for copy in match(prints[named], prints))})


def _filtered(among: Images, text: str) -> list[int]:
    conditions, table = parse_filter(text), among.table
    hits = matching(table, conditions)
    for column, value in conditions.items():
        if value not in set(table[column]):
            raise unknown(column, value, table[column], f"The filter {text!r} matches no train or val row.")
    if not hits.any():
        raise InputError(f"The filter {text!r} matches no train or val row. Loosen it.")
    return torch.tensor(hits).nonzero()[:, 0].tolist()


def _read_names(names: ImageNames) -> tuple[list[str | int], Path]:
    """The names, and the folder that relative ones start from."""
    folder = Path()
    listed: list[str | int] = []
    if isinstance(names, str | os.PathLike):
        path = Path(names).expanduser()
        listed, folder = (_listed_in(path), path.parent) if path.is_file() else (_found_in(path), folder)
    elif isinstance(names, Iterable):
        listed = [_as_name(each) for each in (names.tolist() if hasattr(names, "tolist") else names)]
    if not listed:
        raise InputError(f"{names} names no image. Give a folder of images, or a file with one path a line.")
    return listed, folder


def _as_name(name: object) -> str | int:
    if isinstance(name, Integral) and not isinstance(name, bool):
        return int(name)
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"An image is named by its path or its position in the Dataset, not by {type(name).__name__}.")
    return os.fspath(name)


def _found_in(folder: Path) -> list[str | int]:
    if not folder.is_dir():
        raise InputError(f"{folder} does not exist. Give a folder of images, or a file with one path a line.")
    return [str(file.absolute()) for file in image_files(folder)]


def _listed_in(file: Path) -> list[str | int]:
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return [str(file.absolute())]
    with reading_text(file, "UTF-8") as text:
        lines = [line.strip() for line in text if line.strip()]
    is_table = lines and "file_name" in column_name(lines[0]) and Path(lines[0]).suffix.lower() not in IMAGE_SUFFIXES
    # Windows puts quotes round a copied path.
    return list(read_csv(file, required=("file_name",))["file_name"]) if is_table else [x.strip('"') for x in lines]


def _by_path(among: Images, names: list[str | int], folder: Path) -> tuple[list[int], list[str]]:
    """The positions of the rows that the names lead to, and the files that are not rows."""
    listing = among.decoder.listing
    places: dict[str, list[int]] = {}
    for place, file in enumerate(among.table["file_name"]):
        places.setdefault(file if listing.fetch_item else _canonical(file), []).append(place)
    data = Path(listing.origin)
    starts = (folder, data if data.is_dir() else data.parent, Path())
    named, outside, unmatched = [], [], []
    for name in names:
        spellings = () if isinstance(name, int) else dict.fromkeys((name, name.replace("\\", "/")))
        files = [start / os.path.expanduser(each) for each in spellings for start in starts if "\0" not in each]  # noqa: PTH111
        keys = [f"train/{name}"] if isinstance(name, int) else map(_canonical, files)
        if found := next((places[key] for key in keys if key in places), None):
            named += found
        elif existing := next(filter(os.path.isfile, files), None):
            outside.append(str(existing))
        else:
            unmatched.append(str(name))
    _refuse_unmatched(unmatched)
    return named, outside


def _canonical(file: str | Path) -> str:
    return clean_name(os.path.realpath(file))


def _refuse_unmatched(names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")
        raise InputError(
            f"No train or val row of DATA matches {listed}, by path or by content. Correct the list, or DATA. "
            "Test rows are not looked at, since no model learns from them."
        )
