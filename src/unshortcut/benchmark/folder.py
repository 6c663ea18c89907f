"""A run's folder. Each file in it appears whole, so a killed run can go on from what is there."""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import unshortcut
from unshortcut import records
from unshortcut.datasets.readers.csv_table import write_csv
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

    def model(self, dataset: str, name: str, key: str) -> Path:
        """The place for a model, where `key` is a digest of what decides it."""
        return self.path / MODELS_FOLDER / file_name(dataset) / f"{file_name(name)}-{key[:8]}"

    def load_data(self, dataset: str) -> dict[str, Any] | None:
        file = self.data(dataset) / "data.json"
        return records.read_json(file) if file.exists() else None

    def store_data(self, dataset: str, description: dict[str, Any]) -> None:
        write_whole(self.data(dataset) / "data.json", records.to_json(description))

    def load(self, place: Sequence[str], key: str) -> dict[str, Any] | None:
        """The cell that was stored under these names, unless `key`, a digest of what decides it, has changed."""
        file = self._file(place, "json")
        content = records.read_json(file) if file.exists() else {}
        return content if content.pop("digest", None) == key else None

    def store(
        self, place: Sequence[str], key: str, content: dict[str, Any], maps: dict[str, Any] | None = None
    ) -> None:
        # An earlier version of the cell may have left maps.
        if maps or self._file(place, "npz").exists():
            packed = io.BytesIO()
            np.savez_compressed(packed, **maps or {})
            write_whole(self._file(place, "npz"), packed.getvalue())
        write_whole(self._file(place, "json"), records.to_json(content | {"digest": key}))

    def load_maps(self, place: Sequence[str]) -> dict[str, np.ndarray]:
        file = self._file(place, "npz")
        if not file.exists():
            return {}
        with np.load(file) as packed:
            return dict(packed)

    def _file(self, place: Sequence[str], suffix: str) -> Path:
        return self.path.joinpath("cells", *map(file_name, place)).with_suffix(f".{suffix}")


class Destination(ExitStack):
    """Checks `--out` at once. A folder made with the same options is reused.

    Use it in a `with` block: from `open` to the block's end, no other run can have the folder.
    """

    def __init__(self, out: PathLike, options: dict[str, Any], overwrite: bool, inputs: Iterable[object]) -> None:
        super().__init__()
        self._options = {"format_version": records.FORMAT_VERSION, "release": unshortcut.__version__, **options}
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
        if not self.resumes:
            return
        path, fix = self.output.path, "Name a new folder, or pass --overwrite."
        stored = records.read(path / OPTIONS_FILE)
        if stored.get("release") != self._options["release"]:
            raise InputError(f"--out {path} was made by another release, whose cells this one cannot reuse. {fix}")
        if difference := _difference(stored, self._options, ""):
            raise InputError(f"--out {path} was made with other options: {difference}. {fix}")


def write_whole(file: Path, content: str | bytes) -> None:
    """Inside an open run's folder, the file is also listed as the run's own, for a later `--overwrite`."""
    partial = inventory.partial_file(file)
    content = content.encode() if isinstance(content, str) else content
    with _writing(file):
        for run in filter(file.is_relative_to, set(_open_runs)):
            inventory.add(run, file.relative_to(run).as_posix(), content)
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)


def write_table(file: Path, table: pd.DataFrame) -> None:
    text: Any = io.StringIO()
    write_csv(table, text)
    write_whole(file, text.getvalue())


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
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return f"{path} was {str(old)[:60]} and is now {str(new)[:60]}"
    found = (_difference(old.get(key), new.get(key), f"{path}.{key}".removeprefix(".")) for key in old | new)
    return next(filter(None, found), None)
