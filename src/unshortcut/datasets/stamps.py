"""Recognising an unchanged file without reading it, as git does: by its path, size, times and inode."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np

# The number is the format's version. Each entry is a stamp, and the SHA-256 of the file that had it.
STAMPS_FILE = "stamps-1.bin"
_ENTRY = np.dtype([("stamp", "S16"), ("content", "V32")])
# A file that changes again within one tick of its file system's clock keeps its times. FAT's tick is 2 s.
_SECOND, _FINE_TICK = 10**9, 2 * 10**7


class Stamps:
    def __init__(self, stored: bytes = b"") -> None:
        entries = np.frombuffer(stored, _ENTRY)
        self._stored = entries[entries["stamp"].argsort()]
        self._current: list[tuple[list[bytes], list[str]]] = []

    def hashes_of(self, files: Sequence[str], compute: Callable[[str], str]) -> list[str]:
        # The stamps come first, so that a file which changes while it is read is read again next time.
        stamps, hashes = list(map(_stamp, files)), [""] * len(files)
        if len(self._stored):
            keys = np.array(stamps, _ENTRY["stamp"])
            found = self._stored[self._stored["stamp"].searchsorted(keys).clip(max=len(self._stored) - 1)]
            contents = found["content"].tobytes().hex(" ", 32).split()
            hashes = [each if is_same else "" for each, is_same in zip(contents, found["stamp"] == keys, strict=True)]
        hashes = [sys.intern(known or compute(file)) for file, known in zip(files, hashes, strict=True)]
        self._current.append((stamps, hashes))
        return hashes

    def saved(self, hashes: Collection[str]) -> bytes:
        entries = bytearray()
        for stamps, contents in self._current:
            for stamp, content in zip(stamps, contents, strict=True):
                if stamp and content in hashes:
                    entries += stamp + bytes.fromhex(content)
        return bytes(entries)


def _stamp(file: str) -> bytes:
    """Empty for a file that is missing, or that could still change without a change in its times."""
    try:
        found = os.stat(file)  # noqa: PTH116  Making a Path takes longer than the call.
    except (OSError, ValueError):
        return b""
    tick = _FINE_TICK if found.st_mtime_ns % _SECOND else 2 * _SECOND
    if time.time_ns() - max(found.st_mtime_ns, found.st_ctime_ns) <= tick:
        return b""
    facts = b"%d %d %d %d " % (found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
    return hashlib.blake2b(facts + os.fsencode(file), digest_size=_ENTRY["stamp"].itemsize).digest()
