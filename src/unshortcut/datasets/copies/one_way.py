"""A hash of a removed picture that survives re-encoding, and from which the picture cannot be made again.

A perceptual hash is a coarse picture itself: the signs of the low-frequency DCT coefficients. Resizing and re-encoding
flip only the signs of small ones. So this hash names the largest, and keeps a salted SHA-256 of their signs.

Another photo from a fixed camera has the same signs. So each region also gets a sum of its fine detail under random
signs, which shows a change there but not what it was. The sums are encrypted with the coefficients' signs as the key.
"""

import hashlib
import math
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance
from scipy.ndimage import gaussian_filter

from unshortcut.datasets.copies.alignment import background_share
from unshortcut.datasets.copies.candidates import dct_features
from unshortcut.datasets.copies.fingerprints import Gallery
from unshortcut.datasets.copies.index import HASH_DCT_SIZE, largest
from unshortcut.datasets.copies.search import Match

# A copy has at least this many of the same largest coefficients. An unrelated photo has about 25.
_SHARED = 44
_SMALLEST, _CHUNK = 0.005, 4096
# Regions along each side, and the least and most pixels along it. A picture is read at half its size.
_REGIONS, _LEAST_SIDE, _MOST_SIDE = 24, 24, 128
# Brightening clips, so a sum may lie anywhere between the picture's own and that at this gain.
_GAIN = 1.4
# The sums have a spread of about 1. They are stored in steps, and a sure copy's are nowhere off by more than this.
_STEP, _SURE_DIFFERENCE = 1 / 24, 0.35


class _Hash(NamedTuple):
    """Stored as its fields, joined by colons. Version 1 ends with `digest`."""

    version: str
    mask: str
    salt: str
    digest: str
    side: str = ""
    sums: str = ""
    # Set if pictures that stayed had the same signs, so that those alone say nothing.
    is_common: str = ""


def one_way_hashes(removed: Iterable[Gallery], staying: Gallery) -> list[str]:
    """A hash for each removed picture, unless it is too plain, or a picture that stays would be taken for it."""
    made: dict[str, _Hash] = {}
    signs: dict[str, bytes] = {}
    for gallery in removed:
        for position, row in enumerate(dct_features(gallery.thumbnails, HASH_DCT_SIZE).numpy()):
            content, mask = gallery.hashes[position], largest(row)
            # A picture with fewer coefficients than these, such as a gradient, could be guessed from them.
            if not mask.any() or abs(row[mask]).min() <= _SMALLEST:
                continue
            salt = hashlib.sha256(f"salt {content}".encode()).hexdigest()[:16]
            signs[salt] = np.packbits(row[mask] > 0).tobytes()
            key = salt.encode() + signs[salt]
            made[content] = _Hash("2", np.packbits(mask).tobytes().hex(), salt, _digest(key))
            if picture := gallery.picture(position, 2 * _MOST_SIDE):
                side = int(np.clip(min(picture.size) // 2, _LEAST_SIDE, _MOST_SIDE))
                sums = [_sums(each, side) for each in (picture, ImageEnhance.Brightness(picture).enhance(_GAIN))]
                steps = (np.stack(sums) / _STEP).round().clip(-127, 127).astype(np.int8)
                sealed = b64encode(_crypted(steps.tobytes(), key)).decode()
                made[content] = made[content]._replace(side=str(side), sums=sealed)
    hashes = list(made.values())
    fits = recognise(staying, [":".join(each) for each in hashes], signs)
    common = {each.first for each in fits}
    confused = {each.first for each in fits if each.difference <= _SURE_DIFFERENCE}
    marked = (each._replace(is_common="common" * (which in common)) for which, each in enumerate(hashes))
    return sorted(":".join(each) for which, each in enumerate(marked) if which not in confused)


def recognise(images: Gallery, hashes: Sequence[str], signs: Mapping[str, bytes] | None = None) -> list[Match]:
    """Each hash (`first`) and picture (`second`) that fit, also mirrored or turned by right angles.

    A match is sure only if every region agrees too. `signs`, by salt, are known while a hash is made, and save time.
    """
    known, matches = [_Hash(*each.split(":")) for each in hashes], {}
    for position, fits in groupby(sorted(_fitting(images, known, signs or {})), key=lambda fit: fit[0]):
        picture, ours = images.picture(position, 2 * _MOST_SIDE), {}
        for _, which, turn, key in fits:
            match, stored = Match(which, position, False, difference=math.inf, sure=False), known[which]
            if picture and stored.sums:
                if (view := (int(stored.side), turn)) not in ours:
                    ours[view] = _sums(picture, *view)
                ends = _STEP * np.frombuffer(_crypted(b64decode(stored.sums), key), np.int8).reshape(
                    2, *ours[view].shape
                )
                error = ours[view] - ours[view].clip(ends.min(0), ends.max(0))
                difference = float(gaussian_filter(error**2, 0.5).max() ** 0.5)
                is_sure = difference <= _SURE_DIFFERENCE and not _is_page(picture)
                match = match._replace(difference=difference, sure=is_sure)
            if match.difference <= _SURE_DIFFERENCE or not stored.is_common:
                matches[which, position] = match
    return sorted(matches.values())


def _fitting(
    images: Gallery, known: list[_Hash], revealed: Mapping[str, bytes]
) -> Iterator[tuple[int, int, tuple[int, ...], bytes]]:
    """The position of each picture that has a hash's signs, that of the hash, the turn that it takes, and the key."""
    if not known:
        return
    packed = np.array([np.frombuffer(bytes.fromhex(each.mask), np.uint8) for each in known])
    masks = np.unpackbits(packed, axis=1, count=HASH_DCT_SIZE**2).astype(np.float32)
    # A mirror flips the sign of every odd frequency across it.
    ways, steps = list(product((1, -1), repeat=2)), np.arange(HASH_DCT_SIZE)
    mirrors = np.array([np.outer(down**steps, across**steps).flatten() < 0 for down, across in ways])
    # A swap of the axes reads the same coefficients in another order.
    orders = np.stack([order := np.arange(HASH_DCT_SIZE**2), order.reshape(HASH_DCT_SIZE, -1).T.flatten()])
    for start in range(0, len(images), _CHUNK):
        entries = images.fingerprints.index.take(images.fingerprints.entries[images.rows[start : start + _CHUNK]])
        large, signs = (np.unpackbits(entries[bits], axis=1, count=HASH_DCT_SIZE**2) for bits in ("largest", "signs"))
        for is_swapped, order in enumerate(orders):
            is_near = masks[:, order] @ large.T.astype(np.float32) >= _SHARED
            for which in np.flatnonzero(is_near.any(1)).tolist():
                near, mask, salt = is_near[which].nonzero()[0], masks[which] > 0, known[which].salt.encode()
                own, flips = (np.packbits(each, axis=1) for each in (signs[near][:, order[mask]], mirrors[:, mask]))
                tried, expected = (own[:, None] ^ flips).reshape(-1, own.shape[1]), revealed.get(known[which].salt)
                is_tried = (tried == np.frombuffer(expected, np.uint8)).all(1) if expected else np.ones(len(tried))
                for place in np.flatnonzero(is_tried).tolist():
                    if _digest(salt + (bits := tried[place].tobytes())) == known[which].digest:
                        yield start + int(near[place // 4]), which, (is_swapped, *ways[place % 4]), salt + bits


def _is_page(picture: Image.Image) -> bool:
    """Large and mostly blank. A word on it is finer than the regions' sums, so those cannot vouch for a copy."""
    grey = torch.from_numpy(np.array(picture.convert("F")))
    return min(picture.size) > 2 * _MOST_SIDE and background_share(grey, 12) > 0.75


def _sums(picture: Image.Image, side: int, turn: tuple[int, ...] = (0, 1, 1)) -> np.ndarray:
    """Each region's sum of fine detail. The detail is relative to the contrast around it, so tones hardly count."""
    grey = np.asarray(picture.convert("F").resize((side, side), Image.Resampling.BICUBIC))
    grey = gaussian_filter((grey.T if turn[0] else grey)[:: turn[1], :: turn[2]], 0.9)
    detail = grey - gaussian_filter(grey, 2)
    detail /= np.sqrt(gaussian_filter(detail**2, 2) + (0.12 * grey.std()) ** 2 + 0.25)
    weights, signs = _regions(side)
    return weights @ (signs * detail) @ weights.T


@cache
def _regions(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The overlapping regions along a side, and a sign for each pixel that no release of numpy can change."""
    count = min(_REGIONS, side // 2)
    weights = np.exp(-2 * ((np.arange(side) + 0.5) * count / side - np.arange(count)[:, None] - 0.5) ** 2)
    signs = np.sign(np.frombuffer(_crypted(bytes(side**2), b""), np.int8) + 0.5).reshape(side, side)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True), signs


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


def _crypted(content: bytes, key: bytes) -> bytes:
    """A stream cipher, and so its own inverse."""
    stream = hashlib.shake_256(key).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()
