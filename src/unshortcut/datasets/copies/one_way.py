"""A hash of a removed picture that survives re-encoding, and from which the picture cannot be made again.

A perceptual hash is a coarse picture itself: the signs of the lowest cosine waves. Resizing and re-encoding flip
only the signs of weak waves. So this hash names the strongest waves, and keeps a salted SHA-256 of their signs.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from unshortcut.datasets.copies.candidates import waves
from unshortcut.datasets.copies.fingerprints import Gallery
from unshortcut.datasets.copies.search import find_copies

_VERSION = "1"
_WAVES, _STRONGEST = 14, 64
# A copy has at least this many of the same strongest waves. An unrelated photo has about 25.
_SHARED = 44
_WEAKEST, _CHUNK = 0.005, 4096


def one_way_hashes(removed: Iterable[Gallery], staying: Gallery) -> list[str]:
    """A hash for each removed picture, unless it also fits one that stays, as a form's fits others on its template."""
    hashes = {}
    for gallery in removed:
        for content, row in zip(gallery.hashes, waves(gallery.thumbnails, _WAVES).numpy(), strict=True):
            mask, salt = _strongest(row), hashlib.sha256(f"salt {content}".encode()).hexdigest()[:16]
            # A picture with fewer waves than these, such as a gradient, could be guessed from them.
            if mask.any() and abs(row[mask]).min() > _WEAKEST:
                digest = _digest(salt, np.packbits(row[mask] > 0).tobytes())
                hashes[content] = ":".join([_VERSION, np.packbits(mask).tobytes().hex(), salt, digest])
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
    mirrors = np.array([np.outer(odd**down, odd**across).flatten() < 0 for down in (0, 1) for across in (0, 1)])
    for start in range(0, len(images), _CHUNK):
        upright = waves(images.thumbnails[start : start + _CHUNK], _WAVES).numpy()
        rows = np.concatenate([upright, upright.reshape(-1, _WAVES, _WAVES).swapaxes(1, 2).reshape(len(upright), -1)])
        is_near, signs = masks @ _strongest(rows).T.astype(np.float32) >= _SHARED, rows > 0
        for which in np.flatnonzero(is_near.any(1)):
            (*_, salt, digest), near, mask = known[which].split(":"), is_near[which].nonzero()[0], masks[which] > 0
            tried = np.packbits(signs[near][:, None, mask] ^ mirrors[:, mask], axis=2)
            for place, bits in enumerate(
                tried.reshape(4 * len(near), -1).copy().view(f"V{tried.shape[2]}")[:, 0].tolist()
            ):
                if _digest(salt, bits) == digest:
                    found[known[which]].add(start + int(near[place // 4]) % len(upright))
    return {key: sorted(places) for key, places in found.items()}


def _strongest(rows: np.ndarray) -> np.ndarray:
    return abs(rows) > np.partition(abs(rows), -_STRONGEST - 1)[..., -_STRONGEST - 1, None]


def _digest(salt: str, signs: bytes) -> str:
    return hashlib.sha256(salt.encode() + signs).hexdigest()[:32]
