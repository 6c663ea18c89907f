"""A hash of a removed picture that survives re-encoding, and from which the picture cannot be made again.

A perceptual hash is a coarse picture itself: the signs of the lowest cosine waves. Resizing and re-encoding flip
only the signs of weak waves. So this hash names the strongest waves, and keeps a salted SHA-256 of their signs.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from unshortcut.datasets.copies.candidates import waves
from unshortcut.datasets.copies.fingerprints import Gallery
from unshortcut.datasets.copies.search import find_copies

_VERSION = "1"
_WAVES, _STRONGEST = 14, 64
# A copy has at least this many of the same strongest waves. An unrelated photo has about 25.
_SHARED = 44
_WEAKEST = 0.005


def one_way_hashes(removed: Iterable[Gallery], staying: Gallery) -> list[str]:
    """A hash for each removed picture, unless it also fits one that stays, as a form's fits others on its template."""
    hashes = {}
    for gallery in removed:
        for content, row in zip(gallery.hashes, waves(gallery.thumbnails, _WAVES).numpy(), strict=True):
            mask, salt = _strongest(row), hashlib.sha256(f"salt {content}".encode()).hexdigest()[:16]
            # A picture with fewer waves than these, such as a gradient, could be guessed from them.
            if mask.any() and abs(row[mask]).min() > _WEAKEST:
                hashes[content] = ":".join(
                    [_VERSION, np.packbits(mask).tobytes().hex(), salt, _digest(salt, row[mask])]
                )
    return sorted(set(hashes.values()) - _fitting(staying, hashes.values()).keys())


def recognise(images: Gallery, hashes: Iterable[str]) -> list[int]:
    """The positions of the pictures that fit one of these hashes, also mirrored or turned by right angles."""
    found: set[int] = set()
    for places in _fitting(images, hashes).values():
        if len(places) == 1:
            found.update(places)
            continue
        # Different pictures that fit one hash share a template, and the hash cannot tell which was removed.
        same = [places[match.second] for match in find_copies(images[places[:1]], images[places])]
        if 2 * len(same) > len(places):
            found.update(same)
    return sorted(found)


def _fitting(images: Gallery, hashes: Iterable[str]) -> dict[str, list[int]]:
    known = [each for each in hashes if each.startswith(f"{_VERSION}:")]
    if not known:
        return {}
    packed = np.array([np.frombuffer(bytes.fromhex(each.split(":")[1]), np.uint8) for each in known])
    masks, found = np.unpackbits(packed, axis=1, count=_WAVES**2).astype(np.float32), defaultdict(set)
    # A mirror flips the sign of every odd wave across it.
    odd = (-1) ** np.arange(_WAVES)
    mirrors = [np.outer(odd**down, odd**across).flatten() for down in (0, 1) for across in (0, 1)]
    for start in range(0, len(images), 1024):
        upright = waves(images.thumbnails[start : start + 1024], _WAVES)
        for rows in (upright.numpy(), torch.unflatten(upright, 1, (_WAVES, _WAVES)).mT.flatten(1).numpy()):
            for row, which in np.argwhere(_strongest(rows) @ masks.T >= _SHARED).tolist():
                *_, salt, digest = known[which].split(":")
                if any(_digest(salt, (rows[row] * signs)[masks[which] > 0]) == digest for signs in mirrors):
                    found[known[which]].add(start + row)
    return {key: sorted(places) for key, places in found.items()}


def _strongest(rows: np.ndarray) -> np.ndarray:
    return abs(rows) > np.partition(abs(rows), -_STRONGEST - 1)[..., -_STRONGEST - 1, None]


def _digest(salt: str, values: np.ndarray) -> str:
    return hashlib.sha256(salt.encode() + np.packbits(values > 0).tobytes()).hexdigest()[:32]
