"""DATA on disk: a CSV manifest, or class folders."""

import os
from pathlib import Path

import pandas as pd

from unshortcut.datasets.csv_table import clean_name, read_csv, refuse_blanks
from unshortcut.datasets.listing import SPLITS, Listing
from unshortcut.errors import InputError, unknown
from unshortcut.progress import log

IMAGE_SUFFIXES = frozenset(
    [".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"]
)


def read_listing(data: str | os.PathLike[str]) -> Listing:
    try:
        return _read_path(Path(data).expanduser())
    except OSError as error:
        raise InputError(f"Cannot read DATA {error.filename or data}: {error.strerror}.") from error


def _read_path(path: Path) -> Listing:
    if not path.exists():
        raise InputError(f"DATA {path} does not exist. Name a CSV manifest or a folder of class folders.")
    if not path.is_dir():
        return read_manifest(path)
    for name in ("manifest.csv", "metadata.csv"):
        if (path / name).is_file():
            return read_manifest(path / name)
    return read_class_folders(path)


def read_manifest(file: Path) -> Listing:
    table = read_csv(file, required=("file_name", "label"))
    folder = file.absolute().parent
    table["file_name"] = [_locate(folder, name) for name in table["file_name"]]
    for column in table.columns.drop("file_name"):
        table[column] = table[column].map(clean_name)
    if "split" not in table:
        table["split"] = "train"
    refuse_blanks(table, ["split"], file)
    splits = table["split"].str.lower().map(SPLITS)
    if splits.isna().any():
        row = splits.index[splits.isna()][0]
        raise unknown(f"split in {file}, row {row}:", table["split"][row], ("train", "val", "test"))
    table["split"] = splits
    return Listing(table, str(file))


def read_class_folders(root: Path) -> Listing:
    folders = [folder for folder in _subfolders(root) if image_files(folder)]
    splits = [folder for folder in folders if folder.name.lower() in SPLITS and _subfolders(folder)]
    # A class may be called "train", but not every class a split.
    if folders and len(splits) < len(folders) and all(folder.name.lower() in SPLITS for folder in folders):
        flat = next(folder for folder in folders if folder not in splits)
        raise InputError(
            f"The images in {flat} are not in class folders. Sort them into {flat.name}/CLASS/, "
            "or list them in a CSV manifest."
        )
    if splits and len(splits) < len(folders):
        stray = next(folder for folder in folders if folder not in splits)
        raise InputError(f"{root} mixes split folders with {stray.name!r}. Move it under train, val or test, or away.")
    parts = [(SPLITS[folder.name.lower()], folder) for folder in splits] or [("train", root)]
    rows = [
        (str(file.absolute()), clean_name(folder.name), split)
        for split, part in parts
        for folder in _subfolders(part)
        for file in image_files(folder)
    ]
    if not rows:
        raise InputError(f"{root} has no class folders with images. Lay it out as {root}/CLASS/image.jpg.")
    for _, part in parts:
        if loose := [file for file in part.iterdir() if _is_image(file)]:
            log.warning("Left out %d image(s) that are in no class folder, such as %s.", len(loose), loose[0])
    table = pd.DataFrame(rows, columns=["file_name", "label", "split"], index=range(1, len(rows) + 1))
    return Listing(table, str(root))


def image_files(folder: Path) -> list[Path]:
    """The images at any depth under a folder, in name order, without hidden ones."""
    files = []
    for parent, children, names in os.walk(folder, onerror=_refuse_unreadable):
        children[:] = filter(_is_visible, children)
        files += [Path(parent, name) for name in names]
    return sorted(filter(_is_image, files))


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error


def _is_image(file: Path) -> bool:
    return _is_visible(file.name) and file.suffix.lower() in IMAGE_SUFFIXES


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and _is_visible(child.name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _locate(folder: Path, name: str) -> str:
    # A manifest written on Windows separates folders with backslashes.
    if "\\" in name and not (folder / name).exists():
        name = name.replace("\\", "/")
    return str(folder / name)
