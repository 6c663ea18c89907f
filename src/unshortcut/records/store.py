"""A model's private store: its whole record, and the files that tell which images trained it."""

import hashlib
import io
import json
import os
import secrets
import shutil
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Self

from unshortcut.errors import InputError
from unshortcut.records.files import FORMAT_VERSION, Json, read_versioned, to_json
from unshortcut.records.provenance import TrainingRows
from unshortcut.records.record import Record
from unshortcut.records.upgrade import upgraded

HISTORY_FILE = "history.json"
ROWS_FILE = "rows.csv"
# Each has one SHA-256 a line.
SCREENED_FILE, BASE_FILE = "screened.sha256", "base.sha256"
SUFFIX = ".private"
_IN_MEMORY = 2**22


class StoredFile:
    """A file of a store. A large one stays on disk and is held open, so replacing the store does not change it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, digest = stream, hashlib.sha256()
        weakref.finalize(self, stream.close)
        stream.seek(0)
        while part := stream.read(2**18):
            digest.update(part)
        self.digest = digest.hexdigest()

    @classmethod
    def of(cls, parts: Iterable[bytes]) -> Self:
        with ExitStack() as on_error:
            stream = on_error.enter_context(SpooledTemporaryFile(_IN_MEMORY))
            for part in parts:
                stream.write(part)
            on_error.pop_all()
        return cls(stream)

    @classmethod
    def open(cls, file: Path) -> Self:
        # Windows cannot replace a folder while a file in it is open.
        is_held = file.stat().st_size > _IN_MEMORY and os.name != "nt"
        return cls(file.open("rb") if is_held else io.BytesIO(file.read_bytes()))

    def read(self, offset: int = 0, size: int = -1) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(size)

    def save(self, file: Path) -> None:
        self._stream.seek(0)
        with file.open("wb") as target:
            shutil.copyfileobj(self._stream, target)


class Store:
    """`history` is the text of `history.json`. It lists the hashes of `files`, so its own hash stands for them all."""

    def __init__(self, history: bytes, files: Mapping[str, StoredFile]) -> None:
        self.history, self.files = history, dict(files)
        self.digest = _hash(history)
        # Where it was written, for a store that a module carries.
        self.folder: Path | None = None

    @classmethod
    def of(cls, record: Record, files: Mapping[str, StoredFile], *, is_required: bool) -> Self:
        """With `is_required`, the model must not be trained on without this store."""
        lists, rows = {SCREENED_FILE: record.screened, BASE_FILE: record.provenance.base.saw}, record.provenance.rows
        files = {**files, **({ROWS_FILE: StoredFile.of([rows.to_bytes()])} if rows else {})}
        files |= {
            name: StoredFile.of(["\n".join([*sorted(each), ""]).encode()]) for name, each in lists.items() if each
        }
        # Without the salt, whoever holds a photo could test a guess at the history against the public digest.
        content = {"format_version": FORMAT_VERSION, "salt": secrets.token_hex(16), "required": is_required}
        content |= {"files": {name: file.digest for name, file in files.items()}, "record": record.to_json()}
        return cls(to_json(content).encode(), files)

    @classmethod
    def open(cls, folder: Path, *, with_files: bool = True) -> Self:
        listed = read_versioned(folder / HISTORY_FILE).get("files", {})
        try:
            present = [file for file in folder.iterdir() if with_files and file.name in listed]
            store = cls((folder / HISTORY_FILE).read_bytes(), {file.name: StoredFile.open(file) for file in present})
        except OSError as error:
            raise InputError(f"Cannot read the private store {folder}: {error.strerror}.") from error
        for name, file in store.files.items():
            if file.digest != listed[name]:
                raise InputError(f"Cannot read {folder / name}: it is damaged, or another model's. Copy it again.")
        return store

    @property
    def content(self) -> Json:
        """The whole record, as JSON."""
        stored = json.loads(self.history)
        return upgraded(stored["record"]) | {"store": {"digest": self.digest, "required": stored["required"]}}

    @property
    def record(self) -> Record:
        record = Record.from_json(self.content)
        rows = TrainingRows.from_bytes(self.files[ROWS_FILE].read()) if ROWS_FILE in self.files else None
        lists = (self.files[name].read().decode() if name in self.files else "" for name in (SCREENED_FILE, BASE_FILE))
        screened, saw = (frozenset(map(sys.intern, each.split())) for each in lists)
        provenance = replace(record.provenance, rows=rows, base=replace(record.provenance.base, saw=saw))
        return replace(record, provenance=provenance, screened=screened)

    def save(self, folder: Path) -> None:
        (folder / HISTORY_FILE).write_bytes(self.history)
        for name, file in self.files.items():
            file.save(folder / name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A pickle is made to be passed on. It gets nothing of the store, and opens without this package.
        return OrderedDict, ()


def holds(folder: Path, digest: str) -> bool:
    try:
        return _hash((folder / HISTORY_FILE).read_bytes()) == digest
    except OSError:
        return False


def store_beside(path: Path, digest: str | None) -> Path | None:
    """The store with this digest beside a model's folder, given the folder or a file in it."""
    places = [each for place in (path.absolute(), path.resolve()) for each in (place, place.parent)]
    return next((folder for place in places if digest and holds(folder := Path(f"{place}{SUFFIX}"), digest)), None)


def _hash(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()
