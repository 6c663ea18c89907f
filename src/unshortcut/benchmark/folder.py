"""A run's folder. Each file in it appears whole, so a killed run can go on from what is there."""

import hashlib
import io
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unshortcut import records
from unshortcut.benchmark.cells import Cell
from unshortcut.errors import InputError, first_line
from unshortcut.models.loading import PathLike
from unshortcut.outputs import OutputFolder

OPTIONS_FILE = "options.json"


@dataclass(frozen=True)
class Folder:
    path: Path

    def data(self, dataset: str) -> Path:
        return self.path / "data" / file_name(dataset)

    def manifest(self, dataset: str) -> Path:
        return self.data(dataset) / "manifest.csv"

    def model(self, cell: Cell) -> Path:
        """The trained model that the cell starts from. Other models are measured and dropped."""
        return self.path / "models" / file_name(cell.dataset) / f"seed-{cell.seed}"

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


class Destination:
    """Checks `--out` at once. A folder made with the same options is reused."""

    def __init__(self, out: PathLike, options: dict[str, Any], overwrite: bool, inputs: list[Path]) -> None:
        self._options = {"format_version": records.FORMAT_VERSION, **json.loads(records.to_json(options))}
        stored = Path(out).expanduser() / OPTIONS_FILE
        self.resumes = not overwrite and stored.is_file()
        if self.resumes and (difference := _difference(records.read(stored), self._options, "")):
            raise InputError(
                f"--out {out} was made with other options: {difference}. Name a new folder, or pass --overwrite."
            )
        self.output = OutputFolder(out, overwrite or self.resumes, () if self.resumes else inputs)

    def open(self) -> Folder:
        if not self.resumes:
            with self.output.writing() as new:
                records.write_json(new / OPTIONS_FILE, self._options)
        return Folder(self.output.path)


def write_whole(file: Path, content: str | bytes) -> None:
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(file)
    except OSError as error:
        raise InputError(f"Could not write {file}: {first_line(error)}. Free some space and run again.") from error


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
