"""What identifies an image: the SHA-256 of its file, and a small grey thumbnail by which its copies are found."""

import hashlib
import io
import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unshortcut.datasets.copies.alignment import SIDE
from unshortcut.datasets.copies.index import ENTRY, INDEX_FILE, entries_of
from unshortcut.datasets.images import Images
from unshortcut.datasets.pictures import Reading, as_seen, bits_for, file_content, open_picture
from unshortcut.datasets.stamps import Stamps
from unshortcut.datasets.workers import in_workers, worker_count
from unshortcut.errors import InputError
from unshortcut.progress import track
from unshortcut.records.store import StoredFile

# The number is the format's version. A file of another version is never read, and the thumbnails are made again.
FINGERPRINTS_FILE = "fingerprints-1.safetensors"
# Smaller pictures, and those with fewer grey levels, have too little in them to compare. They match by SHA-256 alone.
_LEAST_SIDE, _LEAST_RANGE = 16, 6
_CHUNK, _HASH = 256, np.dtype("S32")


def hashes_of(images: Images, stamps: Stamps | None = None) -> list[str]:
    """What `sha256sum` prints for each image's file. Where no file lies underneath, a hash of its values."""
    listing, names = images.decoder.listing, images.table["file_name"].tolist()

    def compute(name: str) -> str:
        return _hash(listing.original(name))

    return stamps.hashes_of(names, compute) if stamps and not listing.items else [*map(compute, names)]


def item_hashes_of(images: Images) -> list[str]:
    """The hashes in records and sums whose `hashed` is "items": those of a Dataset's images after its transform."""
    return [_hash(images.decoder.listing.open(name)) for name in images.table["file_name"]]


@dataclass(frozen=True)
class Gallery:
    """Images that can be searched. A thumbnail of zeros belongs to a flat picture, or to an input that is none."""

    names: Sequence[str]
    hashes: Sequence[str]
    fingerprints: "Fingerprints"
    # Each image's row there. Images with the same content have the same row.
    rows: np.ndarray
    original: Callable[[str], Any]
    # DATA's `pair` column, by name.
    pairs: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_files(cls, files: Sequence[str]) -> Self:
        thumbnails = [_thumbnail(file, file_content(file)) for file in track(files, "Reading named images")]
        return cls._of(files, [_hash(file_content(file)) for file in files], thumbnails, file_content)

    @classmethod
    def of_recorded(cls, hashes: Mapping[str, str]) -> Self:
        """Files by the names and hashes that a record gives. One that was deleted or changed has only its name left."""

        def content(file: str) -> bytes | None:
            raw = file_content(file) if os.path.isfile(file) else None  # noqa: PTH113
            return raw if raw and _hash(raw) == hashes[file] else None

        thumbnails = [_thumbnail(file, raw) if (raw := content(file)) else bytes(SIDE**2) for file in hashes]
        return cls._of(list(hashes), list(hashes.values()), thumbnails, content)

    @classmethod
    def _of(
        cls, names: Sequence[str], hashes: list[str], thumbnails: list[bytes], original: Callable[[str], Any]
    ) -> Self:
        # Of two names for one content, one may still have its file.
        fingerprints, at_hand = Fingerprints(), dict(sorted(zip(hashes, thumbnails, strict=True)))
        fingerprints.add(list(at_hand), at_hand.values())
        return cls(names, hashes, fingerprints, fingerprints.rows_of(hashes), original)

    @property
    def thumbnails(self) -> Tensor:
        """Read anew on each call."""
        return self.fingerprints.thumbnails(self.rows)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, positions: list[int]) -> Self:
        names, hashes = ([values[each] for each in positions] for values in (self.names, self.hashes))
        return type(self)(names, hashes, self.fingerprints, self.rows[positions], self.original, self.pairs)

    def picture(self, position: int, at_least: int) -> Image.Image | None:
        """None for an input that is no picture, and for an image that is known by its fingerprint alone."""
        item = self.original(self.names[position])
        return None if item is None else _picture(self.names[position], item, at_least)


class Fingerprints:
    """Thumbnails by content hash, so that each image is decoded once in a run, and not at all in the next one.

    Only their `index` is in memory. Rows are only ever added.
    """

    def __init__(self, hashes: Callable[[Images], list[str]] = hashes_of) -> None:
        self._hashes, self._keys, self._order = hashes, np.zeros(0, _HASH), np.zeros(0, int)
        # Where each row's entry is in the index, and whether one for its inside follows.
        self.index, self.entries, self.is_padded = np.zeros(0, ENTRY), np.zeros(0, int), np.zeros(0, bool)
        # The files that hold the thumbnails, each with its first row and that row's offset.
        self._files: list[tuple[int, StoredFile, int]] = []

    def of(self, images: Images) -> Gallery:
        listing, names, hashes = images.decoder.listing, images.table["file_name"].tolist(), self._hashes(images)
        rows = self.rows_of(hashes)
        pending = {hashes[at]: names[at] for at in np.flatnonzero(rows < 0).tolist()}
        files = list(pending.values())

        def work(start: int) -> bytes | InputError:
            try:
                return b"".join(_thumbnail(name, listing.original(name)) for name in files[start : start + _CHUNK])
            except InputError as error:
                # Raised in a worker, it would come back wrapped in a traceback.
                return error

        def parts() -> Iterator[bytes]:
            starts = range(0, len(files), _CHUNK)
            workers = min(worker_count(images.decoder.device), len(starts) // 4)
            for part in track(
                in_workers(work, starts, workers, listing.datasets), "Fingerprinting images", len(starts)
            ):
                if isinstance(part, InputError):
                    raise part
                yield part

        if pending:
            self.add(list(pending), parts())
            rows = self.rows_of(hashes)
        pairs = dict(zip(names, images.table.get("pair", ()), strict=False))
        return Gallery(names, hashes, self, rows, listing.original, pairs)

    def stored(self, hashes: Iterable[str]) -> Gallery:
        """Those of these images whose fingerprints are at hand, named by hash. None of them can be opened."""
        rows = self.rows_of(keys := list(dict.fromkeys(hashes)))
        return Gallery(keys, keys, self, rows, lambda _: None)[np.flatnonzero(rows >= 0).tolist()]

    def rows_of(self, hashes: Iterable[str]) -> np.ndarray:
        """-1 for an image without a fingerprint."""
        keys = _packed(hashes)
        if not len(self._keys):
            return np.full(len(keys), -1)
        rows = self._order[self._keys.searchsorted(keys, sorter=self._order).clip(max=len(self._keys) - 1)]
        return np.where(self._keys[rows] == keys, rows, -1)

    def thumbnails(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.frombuffer(bytearray().join(self._read(rows)), np.uint8)).view(-1, SIDE, SIDE)

    def add(self, hashes: list[str], thumbnails: Iterable[bytes]) -> None:
        self._append(_packed(hashes), StoredFile.of(thumbnails), 0)

    def load(self, files: Mapping[str, StoredFile]) -> None:
        """Take up what `saved` gave. An index that the store lacks is made from the thumbnails."""
        if file := files.get(FINGERPRINTS_FILE):
            start = 8 + int.from_bytes(file.read(0, 8), "little")
            header = json.loads(file.read(8, start - 8))
            (first, last), (offset, _) = (header[name]["data_offsets"] for name in ("hashes", "thumbnails"))
            index = np.frombuffer(files[INDEX_FILE].read(), ENTRY) if INDEX_FILE in files else None
            self._append(np.frombuffer(file.read(start + first, last - first), _HASH), file, start + offset, index)

    def saved(self, hashes: Iterable[str]) -> dict[str, StoredFile]:
        """The store's files for these images, and for no others: a removed image's fingerprint goes with it."""
        is_kept = np.isin(self._order, self.rows_of(hashes), kind="table")
        if not (count := len(rows := self._order[is_kept])):
            return {}
        # safetensors' own writer takes everything in memory.
        ends = [0, count * _HASH.itemsize, count * (_HASH.itemsize + SIDE**2)]
        layout = {
            "hashes": {"dtype": "U8", "shape": [count, _HASH.itemsize], "data_offsets": ends[:2]},
            "thumbnails": {"dtype": "U8", "shape": [count, SIDE, SIDE], "data_offsets": ends[1:]},
        }
        header = json.dumps(layout).encode().ljust(248)
        front = [len(header).to_bytes(8, "little"), header, self._keys[rows].tobytes()]
        entries = np.stack([self.entries[rows], np.where(self.is_padded[rows], self.entries[rows] + 1, -1)], 1)
        parts = np.array_split(entries[entries >= 0], 1 + count // _CHUNK)
        return {
            FINGERPRINTS_FILE: StoredFile.of(chain(front, self._read(rows))),
            INDEX_FILE: StoredFile.of(self.index.take(part).tobytes() for part in parts),
        }

    def _append(self, keys: np.ndarray, file: StoredFile, offset: int, index: np.ndarray | None = None) -> None:
        rows = np.arange(len(self._keys), len(self._keys) + len(keys))
        if not len(rows):
            return
        self._files.append((len(self._keys), file, offset))
        self._keys = np.concatenate([self._keys, keys])
        self._order = self._keys.argsort(kind="stable")
        if index is None:
            parts = np.array_split(rows, 1 + len(rows) // _CHUNK)
            index = np.concatenate([entries_of(self.thumbnails(part)) for part in parts])
        self.index = np.concatenate([self.index, index]) if len(self.index) else index
        self.entries = np.flatnonzero(~self.index["is_inside"])
        self.is_padded = np.diff(self.entries, append=len(self.index)) > 1

    def _read(self, rows: np.ndarray) -> Iterator[bytes]:
        """One read for each run of neighbours in a file."""
        firsts = [first for first, _, _ in self._files]
        is_start = (np.diff(rows, prepend=-2) != 1) | np.isin(rows, firsts) | (rows % _CHUNK == 0)
        for start, end in pairwise([*np.flatnonzero(is_start).tolist(), len(rows)]):
            first, file, offset = self._files[bisect_right(firsts, row := int(rows[start])) - 1]
            yield file.read(offset + (row - first) * SIDE**2, (end - start) * SIDE**2)


def _packed(hashes: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(hashes)), _HASH)


def _hash(item: Any) -> str:
    if isinstance(item, bytes):
        return hashlib.sha256(item).hexdigest()
    values = item.detach().float().cpu().numpy() if isinstance(item, Tensor) else np.asarray(item)
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()


def _picture(name: str, item: Any, at_least: int) -> Image.Image | None:
    """In RGB. A tensor or an array is stretched to 8 bits, since its scale is unknown."""
    reading = Reading(at_least=at_least, bits=bits_for)
    if isinstance(item, bytes):
        return open_picture(name, io.BytesIO(item), reading)
    if isinstance(item, Image.Image):
        return as_seen(item, reading)
    values = item.detach().float().cpu().numpy() if isinstance(item, Tensor) else np.asarray(item, dtype=np.float32)
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim == 3 and len(values) in (1, 3):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] not in (1, 3) or not np.isfinite(values).all():
        return None
    return Image.fromarray(np.broadcast_to(_stretched(values), (*values.shape[:2], 3)).copy())


def _thumbnail(name: str, item: Any) -> bytes:
    picture = _picture(name, item, 8 * SIDE)
    if picture is None or min(picture.size) < _LEAST_SIDE:
        return bytes(SIDE**2)
    grey = picture.convert("L").reduce(max(1, min(picture.size) // (16 * SIDE))).convert("F")
    small = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return _stretched(small).tobytes() if np.ptp(small) >= _LEAST_RANGE else bytes(SIDE**2)


def _stretched(values: np.ndarray) -> np.ndarray:
    return ((values - values.min()) * (255 / max(float(np.ptp(values)), 1e-12))).round().astype(np.uint8)
