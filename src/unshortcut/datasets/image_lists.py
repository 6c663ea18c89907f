"""What `--images` names: rows of DATA, and files outside it, through any lists and folders."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

import pandas as pd

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.copies import hashes_of
from unshortcut.datasets.images import Images
from unshortcut.datasets.pictures import file_content, picture_size
from unshortcut.datasets.readers.csv_table import MissingColumnError, clean_name, printable, read_csv, reading_text
from unshortcut.datasets.readers.folders import is_image, visible_files
from unshortcut.errors import InputError

# Lists, folders and the images' own paths, one or several. In Python also positions in the train Dataset.
ImageNames = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | int] | None

NAMES_BESIDE_LIST = caveat("names-beside-list")
TEXT_PASSED_OVER = caveat("text-files-passed-over")

_LISTED = 5
_HOW = "Give a folder of images, or a file with one path a line."


@dataclass
class Named:
    # Positions among the rows.
    rows: list[int] = field(default_factory=list)
    # Images that are no rows, and must be matched by their content.
    outside: list[str] = field(default_factory=list)
    # The hashes of images that were removed earlier, and whose files are gone.
    deleted: list[str] = field(default_factory=list)


def resolve_names(among: Images, names: ImageNames, removed: Mapping[str, str], notes: Notes) -> Named:
    """`removed` gives the SHA-256 of each path that was removed earlier. A name that leads nowhere is an error."""
    resolver, direct = _Resolver(among, removed, notes), []
    for name in _as_names(names):
        path = Path(os.path.expanduser(str(name)))  # noqa: PTH111
        if isinstance(name, int) or is_image(path):
            direct.append(name)
        elif not (name and os.path.exists(path)):  # noqa: PTH110
            if not resolver.fits(name, Path()):
                raise InputError(f"{printable(name)} does not exist. {_HOW}")
            direct.append(name)
        elif path.is_dir():
            resolver.add(_images_in(path, notes), Path())
        elif opens(path) or resolver.rows_at(path):
            direct.append(name)
        else:
            resolver.add(_listed_in(path), path.parent)
    resolver.add(direct, Path())
    return resolver.named


def refuse_unmatched(names: list[str]) -> None:
    if names:
        raise InputError(f"No row of DATA matches {some_of(names)}, by path or by content. Correct the list, or DATA.")


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return printable(", ".join(names[:_LISTED])) + more


class _Resolver:
    def __init__(self, among: Images, removed: Mapping[str, str], notes: Notes) -> None:
        self.named, self._notes, self._among = Named(), notes, among
        self._files = among.table["file_name"].tolist()
        self._removed = {_canonical(path): content for path, content in removed.items()}
        # Resolving every row's path would take as long as hashing its file, so rows are found by their last part.
        self._last_parts = pd.Index(list(map(_last_part, self._files)), dtype=object).sort_values(return_indexer=True)
        self._canonical: dict[int, str] = {}

    def rows_at(self, path: Path) -> list[int]:
        (parts, order), part = self._last_parts, _last_part(str(path))
        places = sorted(order[parts.searchsorted(part) : parts.searchsorted(part, "right")].tolist())
        self._canonical |= {place: _canonical(self._files[place]) for place in places if place not in self._canonical}
        wanted = _canonical(path)
        return [place for place in places if self._canonical[place] == wanted]

    def add(self, names: Iterable[str | int], folder: Path) -> None:
        fits = {name: self.fits(name, folder) for name in names}
        refuse_unmatched([str(name) for name, files in fits.items() if not files])
        self._check_one_meaning({str(name): files for name, files in fits.items()}, folder)
        for file, *_ in fits.values():
            if rows := self.rows_at(file):
                self.named.rows += rows
            elif file.is_file():
                self.named.outside.append(str(file))
            else:
                self.named.deleted.append(self._removed[_canonical(file)])

    def fits(self, name: str | int, folder: Path) -> list[Path]:
        """Where the name leads from `folder`, from DATA's folder and from the current one, in that order."""
        if isinstance(name, int):
            return [key for key in [Path(f"train/{name}")] if self.rows_at(key)]
        # An archive's rows lie under its own path.
        data = Path(self._among.decoder.listing.origin)
        starts = (folder, data, *(() if data.is_dir() else (data.parent,)), Path())
        spellings = [] if "\0" in name else map(os.path.expanduser, (name, name.replace("\\", "/")))
        return list(filter(self._is_known, dict.fromkeys(start / each for each in spellings for start in starts)))

    def _is_known(self, file: Path) -> bool:
        # Unlike Path.is_file, this is also false for a name that is too long.
        return os.path.isfile(file) or bool(self.rows_at(file)) or _canonical(file) in self._removed  # noqa: PTH113

    def _check_one_meaning(self, fits: dict[str, list[Path]], folder: Path) -> None:
        """Cameras give everyone the same file names, so a name may fit two people's photos."""
        twofold = {name: other for name, files in fits.items() if (other := self._other_image(files))}
        if not twofold:
            return
        name, other = next(iter(twofold.items()))
        both = printable(f"{name} fits both {fits[name][0].absolute()} and {other.absolute()}, which differ")
        if any(files[0] != folder / each.replace("\\", "/") for each, files in fits.items()):
            raise InputError(f"The name {both}. Name the images by their full paths.")
        self._notes.add(
            NAMES_BESIDE_LIST, f"The name {both}. Every name has a file in the first folder, so those count."
        )

    def _other_image(self, files: list[Path]) -> Path | None:
        others = [each for each in files[1:] if _canonical(each) != _canonical(files[0])]
        return next((each for each in others if self._content(each) != self._content(files[0])), None)

    def _content(self, file: Path) -> str:
        if rows := self.rows_at(file):
            return hashes_of(self._among[rows[:1]])[0]
        return (
            hashlib.sha256(file_content(str(file))).hexdigest() if file.is_file() else self._removed[_canonical(file)]
        )


def _as_names(names: ImageNames) -> list[str | int]:
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)]
    listed: list[str | int] = []
    given = getattr(names, "tolist", lambda: names)()
    for name in given if isinstance(given, Iterable) else ():
        if isinstance(name, bool) or not isinstance(name, Integral | str | os.PathLike):
            kind = type(name).__name__
            raise InputError(f"An image is named by its path or its position in the Dataset, not by {kind}.")
        listed.append(int(name) if isinstance(name, Integral) else os.fspath(name))
    if not listed:
        raise InputError(f"{names} names no image. {_HOW}")
    return listed


def _listed_in(file: Path) -> list[str]:
    with reading_text(file, "UTF-8") as text:
        # Windows puts quotes round a copied path.
        lines = [line.strip().strip('"') for line in text if line.strip()]
    if not lines:
        raise InputError(f"{file} names no image. {_HOW}")
    try:
        # A path in the first line is no title, whatever stands below it.
        return lines if is_image(Path(lines[0])) else list(read_csv(file, required=("file_name",))["file_name"])
    except MissingColumnError:
        if file.suffix.lower() in (".csv", ".tsv") and any(separator in lines[0] for separator in ",;\t"):
            raise
        return lines


def _images_in(folder: Path, notes: Notes) -> Iterator[str]:
    """Every file but plain text, whatever its name. One that is no readable image is refused when it is opened."""
    files = [each for each in visible_files(folder, notes) if each.name not in ("Thumbs.db", "desktop.ini")]
    texts = {each for each in files if not (is_image(each) or opens(each)) and _is_text(each)}
    if len(texts) == len(files):
        raise InputError(f"{folder} names no image. {_HOW}")
    if texts:
        names = some_of(sorted(each.name for each in texts))
        notes.add(TEXT_PASSED_OVER, f"Passed over {names} in {folder}, as text. To use a list, name it in --images.")
    return (str(each.absolute()) for each in files if each not in texts)


def opens(file: Path) -> bool:
    try:
        return file.is_file() and bool(picture_size(str(file)))
    except InputError:
        return False


def _is_text(file: Path) -> bool:
    try:
        with reading_text(file, "UTF-8") as text:
            # These stand in for an image whose download failed.
            return not ((start := text.read(200)) == "" or start.startswith("version https://git-lfs"))
    except InputError:
        return False


def _last_part(file: str) -> str:
    part = file.rpartition(os.sep)[2]
    return part if part.isascii() else clean_name(part)


def _canonical(file: str | Path) -> str:
    return clean_name(os.path.realpath(file))
