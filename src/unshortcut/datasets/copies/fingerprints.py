"""What identifies an image: the SHA-256 of its file, and a small grey thumbnail by which its copies are found."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load, save
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.datasets.pictures import Reading, as_seen, bits_for, file_content, open_picture
from unshortcut.datasets.stamps import Stamps
from unshortcut.datasets.workers import in_workers, worker_count
from unshortcut.errors import InputError
from unshortcut.progress import track

# The number is the format's version. A file of another version is never read, and the thumbnails are made again.
FINGERPRINTS_FILE = "fingerprints-1.safetensors"
SIDE = 32
# Smaller pictures, and those with fewer grey levels, have too little in them to compare. They match by SHA-256 alone.
_LEAST_SIDE, _LEAST_RANGE = 16, 6
_CHUNK = 256


def hashes_of(images: Images, stamps: Stamps | None = None) -> list[str]:
    """What `sha256sum` prints for each image's file. Where no file lies underneath, a hash of its values."""
    listing, names = images.decoder.listing, images.table["file_name"].tolist()

    def compute(name: str) -> str:
        return _hash(listing.original(name))

    return [stamps.hash_of(name, compute) for name in names] if stamps and not listing.items else [*map(compute, names)]


def item_hashes_of(images: Images) -> list[str]:
    """The hashes in records and sums whose `hashed` is "items": those of a Dataset's images after its transform."""
    return [_hash(images.decoder.listing.open(name)) for name in images.table["file_name"]]


@dataclass(frozen=True)
class Gallery:
    """Images that can be searched. A thumbnail of zeros belongs to a flat picture, or to an input that is none."""

    names: Sequence[str]
    hashes: Sequence[str]
    thumbnails: Tensor
    original: Callable[[str], Any]
    # DATA's `pair` column, by name.
    pairs: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_files(cls, files: Sequence[str]) -> Self:
        thumbnails = _stacked([_thumbnail(file, file_content(file)) for file in track(files, "Reading named images")])
        return cls(files, [_hash(file_content(file)) for file in files], thumbnails, file_content)

    @classmethod
    def of_recorded(cls, hashes: Mapping[str, str]) -> Self:
        """Files by the names and hashes that a record gives. One that is gone or changed has only its name left."""

        def content(file: str) -> bytes | None:
            raw = file_content(file) if os.path.isfile(file) else None  # noqa: PTH113
            return raw if raw and _hash(raw) == hashes[file] else None

        thumbnails = [_thumbnail(file, raw) if (raw := content(file)) else bytes(SIDE**2) for file in hashes]
        return cls(list(hashes), list(hashes.values()), _stacked(thumbnails), content)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, positions: list[int]) -> Self:
        names, hashes = ([values[each] for each in positions] for values in (self.names, self.hashes))
        return type(self)(names, hashes, self.thumbnails[positions], self.original, self.pairs)

    def picture(self, position: int, at_least: int) -> Image.Image | None:
        """None for an input that is no picture, and for an image that is known by its fingerprint alone."""
        item = self.original(self.names[position])
        return None if item is None else _picture(self.names[position], item, at_least)


class Fingerprints:
    """Thumbnails by content hash, so that each image is decoded once in a run, and not at all in the next one."""

    def __init__(self, hashes: Callable[[Images], list[str]] = hashes_of) -> None:
        self._hashes = hashes
        self._thumbnails: dict[str, bytes] = {}

    def of(self, images: Images) -> Gallery:
        listing, names, hashes = images.decoder.listing, images.table["file_name"].tolist(), self._hashes(images)
        pending = [each for each in dict(zip(hashes, names, strict=True)).items() if each[0] not in self._thumbnails]

        def work(start: int) -> dict[str, bytes] | InputError:
            try:
                return {key: _thumbnail(name, listing.original(name)) for key, name in pending[start : start + _CHUNK]}
            except InputError as error:
                # Raised in a worker, it would come back wrapped in a traceback.
                return error

        starts = range(0, len(pending), _CHUNK)
        workers = min(worker_count(images.decoder.device), len(starts) // 4)
        parts = in_workers(work, starts, workers, listing.datasets)
        for part in track(parts, "Fingerprinting images", len(starts)):
            if isinstance(part, InputError):
                raise part
            self._thumbnails |= part
        pairs = dict(zip(names, images.table.get("pair", ()), strict=False))
        return Gallery(names, hashes, _stacked([self._thumbnails[each] for each in hashes]), listing.original, pairs)

    def stored(self, hashes: Iterable[str]) -> Gallery:
        """Those of these images whose fingerprints are at hand, named by hash. None of them can be opened."""
        keys = [key for key in dict.fromkeys(hashes) if key in self._thumbnails]
        return Gallery(keys, keys, _stacked([self._thumbnails[key] for key in keys]), lambda _: None)

    def load(self, content: bytes | None) -> None:
        """Take up what `saved` gave. It only saves time, so a damaged file is passed over."""
        try:
            stored = load(content or b"")
        except SafetensorError:
            return
        keys = stored["hashes"].tobytes().hex(" ", 32).split()
        self._thumbnails.update(zip(keys, map(np.ndarray.tobytes, stored["thumbnails"]), strict=True))

    def saved(self, hashes: Iterable[str]) -> bytes | None:
        """The thumbnails that are at hand for these images, and for no others: a removed image's goes with it."""
        keys = sorted(self._thumbnails.keys() & hashes)
        if not keys:
            return None
        packed = np.frombuffer(bytes.fromhex("".join(keys)), np.uint8).reshape(len(keys), -1)
        return save({"hashes": packed, "thumbnails": _stacked([self._thumbnails[key] for key in keys]).numpy()})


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


def _stacked(thumbnails: list[bytes]) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(thumbnails), np.uint8)).view(-1, SIDE, SIDE)
