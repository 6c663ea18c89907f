"""Per-image caches: activations and outputs in memory, and decoded images in a memory-mapped file."""

import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

CACHE_BYTES = 2**30
_RESERVE_BYTES = 2**28


class RowCache:
    """Keeps what it computes until it is full, and recomputes the rest on demand.

    Nothing is evicted: passes over the data are cyclic, so eviction would turn every hit into a miss.
    """

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self._free = limit
        self._kept: dict[Hashable, Tensor] = {}

    def fetch(self, keys: Sequence[Hashable], compute: Callable[[list[int]], Sequence[Tensor] | Tensor]) -> Tensor:
        """Stack the tensors for `keys`. `compute` gets the positions of those that are not kept."""
        missing = {key: position for position, key in enumerate(keys) if key not in self._kept}
        computed = dict(zip(missing, compute(list(missing.values())), strict=True)) if missing else {}
        for key, tensor in computed.items():
            if tensor.nbytes <= self._free:
                self._free -= tensor.nbytes
                # A view would keep its whole batch alive, beyond the limit.
                self._kept[key] = tensor.clone()
        return torch.stack([computed[key] if key in computed else self._kept[key] for key in keys])


class Spill:
    """One slot for each row, shaped like `example`. Forked workers may write to it.

    The file has no name, so it goes with the last process that holds it, even a killed one. It takes room only for
    the slots that were written, and the operating system decides how much of it stays in memory.
    """

    def __init__(self, example: np.ndarray) -> None:
        self.shape, self.dtype, self._size = example.shape, example.dtype, example.nbytes
        self._folder = tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Other programs need the disk too, and so does this run's output.
        self._reserve = max(shutil.disk_usage(self._folder).free // 2, _RESERVE_BYTES)

    def write(self, decoded: dict[int, np.ndarray]) -> list[int]:
        """The rows that are now kept. Others are of another type, or found no room."""
        kept: list[int] = []
        if shutil.disk_usage(self._folder).free > self._reserve:
            # Writing through the map would crash on a full disk, where this raises.
            with suppress(OSError):
                for row, array in decoded.items():
                    if (array.shape, array.dtype) == (self.shape, self.dtype) and self._write(row, array) == self._size:
                        kept.append(row)
        return kept

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        # A lasting map would count every page that was ever read as this process's memory.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            count = len(mapped) // self._size
            np.ndarray((count, *self.shape), self.dtype, mapped).take(rows, axis=0, out=out, mode="clip")

    def _write(self, row: int, array: np.ndarray) -> int:
        content = np.ascontiguousarray(array).data
        if hasattr(os, "pwrite"):
            return os.pwrite(self._file.fileno(), content, row * self._size)
        # Windows has no pwrite, and no workers that would share the position.
        self._file.seek(row * self._size)
        return self._file.write(content)
