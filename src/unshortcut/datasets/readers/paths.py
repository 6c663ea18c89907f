"""DATA on disk: a manifest, class folders, or one of Hugging Face's layouts."""

import os
import re
from pathlib import Path

import pandas as pd

from unshortcut.caveats import Notes
from unshortcut.datasets.listing import RESERVED_COLUMNS, Listing
from unshortcut.datasets.readers.cells import join_labels, tidy_attribute
from unshortcut.datasets.readers.class_folders import Tree, class_parts, class_rows, split_parts
from unshortcut.datasets.readers.csv_table import MissingColumnError
from unshortcut.datasets.readers.folders import is_image, is_visible, visible_files
from unshortcut.datasets.readers.manifests import METADATA_FILES, label_cells, read_table
from unshortcut.datasets.readers.splits import read_split_column, split_folders
from unshortcut.errors import InputError

_UNREAD_PICTURES = (".arw", ".cr2", ".cr3", ".dcm", ".dng", ".jxl", ".nef", ".nii", ".psd", ".svg")


def read_listing(data: str | os.PathLike[str]) -> Listing:
    try:
        return _read_path(Path(data).expanduser(), Notes())
    except OSError as error:
        raise InputError(f"Cannot read DATA {error.filename or data}: {error.strerror}.") from error


def _read_path(path: Path, notes: Notes) -> Listing:
    if not path.exists():
        raise InputError(f"DATA {path} does not exist. Name a CSV manifest or a folder of class folders.")
    if path.is_dir():
        # An archive unpacks into a folder of its own.
        inside = [child for child in path.iterdir() if is_visible(child.name)]
        places = [path, *inside] if len(inside) == 1 else [path]
        path = next(filter(Path.is_file, (place / "manifest.csv" for place in places)), path)
    if path.is_dir():
        return _read_folder(path, notes)
    if path.name in METADATA_FILES:
        return _read_metadata(path.absolute().parent, {path: read_table(path, notes)}, [], notes)
    if path.suffix == ".parquet":
        return _from_hugging_face(path, [path], notes)
    table = read_table(path, notes)
    if "label" not in table and "labels" not in table:
        raise _no_labels(path, table)
    if "split" not in table and _folder_splits(path.absolute().parent, table["file_name"]) > 1:
        notes.add(f"{path} has no column 'split', so every row is train, whatever its folder is called.")
    return _listing(table, path, notes)


def _read_folder(root: Path, notes: Notes) -> Listing:
    files = visible_files(root.absolute(), notes)
    images, tables = list(filter(is_image, files)), {}
    for file in _outermost([file for file in files if file.name in METADATA_FILES]):
        try:
            tables[file] = read_table(file, notes)
        except MissingColumnError:
            if file.parent == root.absolute():
                raise
            notes.add(f"Left out {file}, which has no column 'file_name'.")
    if unread := [file for file in files if file.suffix.lower() in _UNREAD_PICTURES]:
        notes.add(f"Left out {len(unread)} file(s) that Pillow cannot read, such as {unread[0]}. Convert them to PNG.")
    if tables:
        return _read_metadata(root.absolute(), tables, images, notes)
    parquet = [file for file in files if file.suffix == ".parquet"]
    shards = [file for file in parquet if re.search(r"-\d{5}-of-\d{5}", file.name)]
    is_saved = any((root / name).is_file() for name in ("dataset_dict.json", "state.json")) and not images
    if is_saved or shards or (parquet and all(image.parent == root.absolute() for image in images)):
        return _from_hugging_face(root, shards or parquet, notes)
    return _listing(_from_class_folders(root, images, notes), root, notes)


def read_class_folders(root: Path) -> Listing:
    notes = Notes()
    images = list(filter(is_image, visible_files(root.absolute(), notes)))
    return _listing(_from_class_folders(root, images, notes), root, notes)


def _from_class_folders(root: Path, images: list[Path], notes: Notes) -> pd.DataFrame:
    parts = split_parts(Tree.of(root.absolute(), images), notes)
    rows = [(str(file), *rest) for split, part in parts for file, *rest in class_rows(split, part, notes)]
    if not rows:
        raise InputError(
            f"{root} has no class folders with images. Lay it out as {root}/CLASS/image.jpg, "
            "or list the images in a metadata.csv with the columns file_name and label."
        )
    return pd.DataFrame(rows, columns=["file_name", "label", "split"], index=range(1, len(rows) + 1))


def _read_metadata(root: Path, by_file: dict[Path, pd.DataFrame], images: list[Path], notes: Notes) -> Listing:
    """Hugging Face's image folders: the tables give what they can, and the folders give the rest."""
    files, tables = list(by_file), list(by_file.values())
    described = {file.absolute().parent for file in files}
    listed = {os.path.normpath(name) for table in tables for name in table["file_name"]}
    unlisted = [image for image in images if os.path.normpath(image) not in listed]
    others = [image for image in unlisted if described.isdisjoint(image.parents)]
    if left_out := sorted(set(unlisted) - set(others)):
        notes.add(f"Left out {len(left_out)} image(s) that the metadata does not list, such as {left_out[0]}.")
    if len(files) > 1 or others:
        for file, table in zip(files, tables, strict=True):
            table.index = [f"{row} of {file.relative_to(root)}" for row in table.index]
    places = _Places(root, [*others, *map(Path, listed)], notes)
    tables = [places.fill(table, file) for file, table in zip(files, tables, strict=True)]
    if others:
        names = [str(image.relative_to(root)) for image in others]
        tables.append(places.fill(pd.DataFrame({"file_name": list(map(str, others))}, index=names), None))
    if any("labels" in table and "label" not in table for table in tables):
        tables = [table if "label" not in table else _as_sets(table) for table in tables]
    return _listing(pd.concat(tables).fillna(""), files[0] if len(tables) == 1 else root, notes)


class _Places:
    """The split and the class that each image's folders give it, worked out when a table first lacks them."""

    def __init__(self, root: Path, images: list[Path], notes: Notes) -> None:
        self._root, self._notes = Path(os.path.normpath(root)), notes
        inside = (Path(os.path.normpath(image)) for image in images)
        self._tree = Tree.of(self._root, sorted(image for image in inside if image.is_relative_to(self._root)))

    def fill(self, table: pd.DataFrame, file: Path | None) -> pd.DataFrame:
        has_labels = "label" in table or "labels" in table
        if has_labels and "split" in table:
            return table
        parts = split_parts(self._tree, self._notes, needs_classes=False)
        paths = [Path(os.path.normpath(name)) for name in table["file_name"]]
        splits = {image: split for split, part in parts for image in part.files}
        for _, split, tree in (each for part in parts for each in class_parts(*part)):
            splits |= dict.fromkeys(tree.all_files(), split)
        if not has_labels:
            rows = [row for split, part in parts if part.children for row in class_rows(split, part, self._notes)]
            labels = {image: label for image, label, _ in rows}
            if file and (len(set(labels.values())) < 2 or not labels.keys() >= set(paths)):
                raise _no_labels(file, table)
            table = table.assign(label=[labels.get(path) for path in paths])
        if "split" not in table:
            default = "train" if [split for split, _ in parts] == ["train"] else None
            table = table.assign(split=[splits.get(path, default) for path in paths])
        if (lost := table.isna().any(axis=1)).any():
            self._notes.add(
                f"Left out {lost.sum()} image(s) whose folders give no split or no class, "
                f"such as {table['file_name'][lost].iloc[0]}."
            )
        return table[~lost]


def _as_sets(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(labels=[join_labels([label]) for label in table["label"]]).drop(columns="label")


def _listing(table: pd.DataFrame, origin: Path, notes: Notes) -> Listing:
    if table.empty:
        raise InputError(f"{origin} lists no images.")
    multi_label = False
    if "label" not in table:
        cells, multi_label = label_cells(table["labels"], origin)
        table = table.assign(labels=cells).rename(columns={"labels": "label"})
    if joined := _looks_joined(set(table["label"]), multi_label):
        notes.add(f"{joined!r} is read as one label. For several, name the column labels and write them as cat|dog.")
    table = table.assign(split=read_split_column(table["split"], origin) if "split" in table else "train")
    for column in table.columns.difference(RESERVED_COLUMNS[:3]):
        table[column] = tidy_attribute(table[column])
    return Listing(table, str(origin), multi_label=multi_label, notes=tuple(notes))


def _looks_joined(labels: set[str], multi_label: bool) -> str | None:
    """A label that is made of others, as "cat;dog" is."""
    for label in sorted(labels):
        parts = set(re.split(r"\s*[,;]\s*" if multi_label else r"\s*[,;|\s]\s*", label))
        if len(parts) > 1 and parts <= labels:
            return label
    return None


def _no_labels(file: Path, table: pd.DataFrame) -> InputError:
    return InputError(
        f"{file} has no column 'label': it has {list(table)[:8]}. "
        "Name the column of classes label, or labels if an image may have several."
    )


def _outermost(tables: list[Path]) -> list[Path]:
    """One table for each folder, and none under a folder that has one."""
    first = {file.parent: file for file in reversed(tables)}
    return sorted(file for folder, file in first.items() if first.keys().isdisjoint(folder.parents))


def _folder_splits(root: Path, files: pd.Series) -> int:
    prefix = f"{root}{os.sep}"
    return len(set(split_folders({name.removeprefix(prefix).partition(os.sep)[0] for name in files}).values()))


def _from_hugging_face(path: Path, files: list[Path], notes: Notes) -> Listing:
    # Only this reader needs torch.
    from unshortcut.datasets.readers.parquet import read_saved

    return read_saved(path, files, notes)
