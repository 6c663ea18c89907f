"""Which images are copies of which: the same bytes, or the same picture re-encoded or resized."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.datasets.pictures import as_rgb, open_picture
from unshortcut.progress import track

SIDE = 32
# The cosine waves per side that describe a picture. Finer ones do not survive JPEG or halving a small image.
WAVES = 16
# Distances between descriptions run from 0 to 2, and unrelated pictures lie near 1.4.
NEAR = 0.3
# Look-alikes come in crowds and a copy stands alone: it is this much nearer than the CROWD-th nearest picture.
CROWD, STANDS_OUT = 8, 0.265
# Stands in for that distance where there are too few pictures to measure it.
NO_CROWD = 0.7
# The largest difference in the mean of a colour channel, from 0 to 1.
TINT = 0.04
# Resampling blurs a small picture, so pairs are also compared with waves faded from these frequencies on.
BLURS = (20, 13, 9)
_CHUNK = 512


class Copy(NamedTuple):
    """Positions in the two selections."""

    first: int
    second: int
    exact: bool


@dataclass(frozen=True)
class Prints:
    """One row per image. `detail` has length 1, or 0 for a flat picture or an input that is no picture."""

    hashes: list[str]
    detail: Tensor
    tint: Tensor

    def __getitem__(self, positions: list[int]) -> "Prints":
        return Prints([self.hashes[each] for each in positions], self.detail[positions], self.tint[positions])


def find_copies(first: Images, second: Images) -> list[Copy]:
    """Every pair of an image in `first` and a copy of it in `second`. A row is not its own copy."""
    pairs = match(prints_of(first), prints_of(second))
    if first.decoder.listing is not second.decoder.listing:
        return pairs
    return [pair for pair in pairs if first.rows[pair.first] != second.rows[pair.second]]


def prints_of(images: Images) -> Prints:
    listing, names = images.decoder.listing, list(images.table["file_name"])
    return _prints(names, listing.fetch_item) if listing.fetch_item else prints_of_files(names)


def prints_of_files(files: Sequence[str]) -> Prints:
    return _prints(files, None)


def hashes_of(images: Images) -> list[str]:
    """The hashes alone, which spares decoding the files."""
    fetch = images.decoder.listing.fetch_item
    return [_hash_item(fetch(name)) if fetch else _hash_file(name) for name in images.table["file_name"]]


def match(first: Prints, second: Prints) -> list[Copy]:
    """Cost grows with the product of the sizes, at about a second for 10,000 against 10,000."""
    places = defaultdict(list)
    for position, content in enumerate(second.hashes):
        places[content].append(position)
    found = [
        Copy(ours, theirs, True) for ours, content in enumerate(first.hashes) for theirs in places.get(content, ())
    ]
    if not places:
        return found
    # Many exact copies of one image must not pass for a crowd.
    groups = list(places.values())
    distinct = second[[group[0] for group in groups]]
    for start in range(0, len(first.hashes), _CHUNK):
        detail = first.detail[start : start + _CHUNK]
        nearest = (detail @ distinct.detail.T).topk(min(CROWD, len(groups))).indices
        distances = _distances(detail[:, None], distinct.detail[nearest])
        crowd = distances.amax(1, keepdim=True) if len(groups) >= CROWD else distances.new_full((1,), NO_CROWD)
        tints = (first.tint[start : start + _CHUNK, None] - distinct.tint[nearest]).abs().amax(2)
        for row, column in ((distances < NEAR) & (distances < STANDS_OUT * crowd) & (tints < TINT)).nonzero().tolist():
            ours, group = start + row, int(nearest[row, column])
            if first.hashes[ours] != distinct.hashes[group]:
                found += [Copy(ours, theirs, False) for theirs in groups[group]]
    return sorted(found)


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    cosines = [(ours * theirs).sum(2)]
    for fade in (_fade(blur).flatten() for blur in BLURS):
        cosines += [(F.normalize(a * fade, dim=2) * b).sum(2) for a, b in ((ours, theirs), (theirs, ours))]
    return (2 - 2 * torch.stack(cosines).amax(0)).clamp(min=0).sqrt()


def _prints(names: Sequence[str], fetch: Callable[[str], Any] | None) -> Prints:
    def read(name: str) -> tuple[str, Tensor]:
        item = fetch(name) if fetch else open_picture(name)
        return _hash_item(item) if fetch else _hash_file(name), _thumbnail(item)

    hashes: list[str] = []
    details, tints = [torch.zeros(0, WAVES**2)], [torch.zeros(0, 3)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in track(range(0, len(names), _CHUNK), "Comparing images"):
            # A user's Dataset may not be thread-safe.
            contents, small = zip(*(map if fetch else pool.map)(read, names[start : start + _CHUNK]), strict=True)
            thumbnails = torch.stack(small)
            hashes += contents
            details.append(_detail(thumbnails))
            tints.append(thumbnails.mean((2, 3)))
    return Prints(hashes, torch.cat(details), torch.cat(tints))


def _hash_file(file: str) -> str:
    """What `sha256sum` prints, so that anyone can check a record against a file."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _hash_item(item: Any) -> str:
    values = item.detach().float().cpu().numpy() if isinstance(item, Tensor) else np.asarray(item)
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()


def _thumbnail(item: Any) -> Tensor:
    if isinstance(item, Image.Image):
        picture = item if item.mode == "RGB" else as_rgb(item)
        small = picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=4)
        return torch.from_numpy(np.asarray(small, dtype=np.float32) / 255).permute(2, 0, 1)
    if not (isinstance(item, Tensor) and item.ndim == 3 and len(item) in (1, 3) and min(item.shape[1:]) >= WAVES):
        return torch.zeros(3, SIDE, SIDE)
    resized = F.interpolate(item.detach().float().cpu()[None], (SIDE, SIDE), mode="bicubic", antialias=True)[0]
    # Normalised inputs spread about four times as wide as values from 0 to 1.
    return resized.expand(3, -1, -1) / 4


def _detail(thumbnails: Tensor) -> Tensor:
    """The brightness as cosine waves, the middle ones weighted up: look-alikes share the coarse ones."""
    waves, weights = _waves(), _frequencies() * _fade(8)
    brightness = torch.einsum("nchw,c->nhw", thumbnails, torch.tensor([0.299, 0.587, 0.114]))
    detail = (waves @ brightness @ waves.T * weights).flatten(1)
    # What is left of a flat picture is rounding error.
    return F.normalize(detail) * (detail.norm(dim=1, keepdim=True) > 1e-2)


def _waves() -> Tensor:
    return torch.cos(math.pi / SIDE * torch.arange(WAVES)[:, None] * (torch.arange(SIDE) + 0.5)) * math.sqrt(2 / SIDE)


def _frequencies() -> Tensor:
    steps = torch.arange(WAVES, dtype=torch.float32)
    return torch.hypot(steps[:, None], steps)


def _fade(frequency: float) -> Tensor:
    return torch.exp(-((_frequencies() / frequency) ** 2))
