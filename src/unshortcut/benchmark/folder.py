"""A run's folder. Each file in it appears whole, so a killed run can go on from what is there."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unshortcut import records
from unshortcut.benchmark.experiments.cells import Cell
from unshortcut.errors import InputError, first_line
from unshortcut.models.loading import PathLike
from unshortcut.outputs import OutputFolder, inventory

OPTIONS_FILE = "options.json"
# Where a run keeps the output folders of other verbs.
MODELS_FOLDER = "models"

_open_runs: list[Path] = []


@dataclass(frozen=True)
class Folder:
    path: Path

    def data(self, dataset: str) -> Path:
        return self.path / "data" / file_name(dataset)

    def manifest(self, dataset: str) -> Path:
        return self.data(dataset) / "manifest.csv"

    def model(self, cell: Cell) -> Path:
        """The trained model that the cell starts from. Other models are measured and dropped."""
        return self.path / MODELS_FOLDER / file_name(cell.dataset) / f"seed-{cell.seed}"

    def load_data(self, dataset: str) -> dict[str, Any] | None:
        file = self.data(dataset) / "data.json"
        return records.read_json(file) if file.exists() else None

    def store_data(self, dataset: str, description: dict[str, Any]) -> None:
        write_whole(self.data(dataset) / "data.json", records.to_json(description))

    def load(self, cell: Cell) -> dict[str, Any] | None:
        file = self._file(cell, "json")
        return records.read_json(file) if file.exists() else None

    def store(self, cell: Cell, content: dict[str, Any], maps: dict[str, np.ndarray]) -> None:
        if maps:
            packed = io.BytesIO()
            np.savez_compressed(packed, pictures=maps["pictures"], heat=maps["heat"])
            write_whole(self._file(cell, "npz"), packed.getvalue())
        write_whole(self._file(cell, "json"), records.to_json(content))

    def load_maps(self, cell: Cell) -> dict[str, np.ndarray]:
        file = self._file(cell, "npz")
        if not file.exists():
            return {}
        with np.load(file) as packed:
            return dict(packed)

    def _file(self, cell: Cell, suffix: str) -> Path:
        return self.path / "cells" / file_name(cell.dataset) / f"seed-{cell.seed}" / f"{file_name(cell.row)}.{suffix}"


class Destination(ExitStack):
    """Checks `--out` at once. A folder made with the same options is reused.

    Use it in a `with` block: from `open` to the block's end, no other run can have the folder.
    """

    def __init__(self, out: PathLike, options: dict[str, Any], overwrite: bool, inputs: list[Path]) -> None:
        super().__init__()
        self._options = {"format_version": records.FORMAT_VERSION, **json.loads(records.to_json(options))}
        self.resumes = not overwrite and (Path(out).expanduser() / OPTIONS_FILE).is_file()
        self.output = OutputFolder(out, overwrite, () if self.resumes else inputs, self.resumes)
        if self.output.path.exists():
            with self.output.locked():
                self._refuse_other_options()

    def open(self) -> Folder:
        path = self.output.path
        self.enter_context(self.output.locked())
        self._refuse_other_options()
        if not self.resumes:
            with self.output.writing() as new:
                records.write_json(new / OPTIONS_FILE, self._options)
        with _writing(path):
            if not (path / inventory.LIST_FILE).exists():
                inventory.start(path, ())
            inventory.add(path, MODELS_FOLDER, None)
        _open_runs.append(path)
        self.callback(_open_runs.remove, path)
        return Folder(path)

    def _refuse_other_options(self) -> None:
        path = self.output.path
        if self.resumes and (difference := _difference(records.read(path / OPTIONS_FILE), self._options, "")):
            raise InputError(
                f"--out {path} was made with other options: {difference}. Name a new folder, or pass --overwrite."
            )


def write_whole(file: Path, content: str | bytes) -> None:
    """Inside an open run's folder, the file is also listed as the run's own, for a later `--overwrite`."""
    partial = file.with_name(f"{inventory.OUR_PREFIX}{file.name}.{os.getpid()}")
    content = content.encode() if isinstance(content, str) else content
    with _writing(file):
        for run in filter(file.is_relative_to, set(_open_runs)):
            inventory.add(run, file.relative_to(run).as_posix(), content)
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)


def copy_whole(source: Path, target: Path) -> None:
    """Copy a folder's files with `write_whole`."""
    for file in filter(Path.is_file, source.rglob("*")):
        write_whole(target / file.relative_to(source), file.read_bytes())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Could not write {path}: {first_line(error)}. Free some space and run again.") from error


def file_name(name: str) -> str:
    """A user's name as one safe path component. Different names stay different, whatever their case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    words = re.findall(r"[a-z0-9]+", name.lower()[:40])
    return "-".join([*words, hashlib.sha256(name.encode()).hexdigest()[:8]])


def _difference(old: Any, new: Any, path: str) -> str | None:
    if old == new:
        return None
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return f"{path} was {str(old)[:60]} and is now {str(new)[:60]}"
    found = (_difference(old.get(key), new.get(key), f"{path}.{key}".removeprefix(".")) for key in old | new)
    return next(filter(None, found), None)
