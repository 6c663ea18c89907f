"""The copy index: 431 bytes for each picture, from which a search picks the few thumbnails that it reads.

It is an inverted file. Each picture is listed by its DCT coefficients as a whole, which finds it if it is a crop of the
query, and by those of nine patches, one of which lies inside any crop of it. The many windows are tried on the query
alone. The cells' centres are fixed random directions, so an entry depends on its own picture and on no other.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unshortcut.datasets.copies.candidates import CROP_SIZES, DCT_SIZE, SAME_VIEW, Views, dct_features, window
from unshortcut.datasets.copies.padding import insides

# The number is the format's version. It covers what `entries_of` uses, the finding of padding included.
INDEX_FILE = "copy-index-1.bin"
# A one-way hash names the largest 64 of 14 by 14 coefficients.
HASH_DCT_SIZE, _LARGEST = 14, 64
# A patch's side, and its distance from the middle in a frame from -1 to 1.
_PATCH, _OFFSET = 0.46, 0.3
_STORED = Views([window(1, 1), *(window(_PATCH, _PATCH, *at) for at in product((-_OFFSET, 0, _OFFSET), repeat=2))])
_CELLS, _SCALE = 2048, 127
# A padded picture's entry is followed by one for its inside.
ENTRY = np.dtype(
    [
        ("is_inside", "?"),
        ("codes", "i1", (len(_STORED.windows), DCT_SIZE**2)),
        ("cells", "<u2", len(_STORED.windows)),
        *((bits, "u1", math.ceil(HASH_DCT_SIZE**2 / 8)) for bits in ("largest", "signs")),
    ]
)
# A view of the query visits the cells whose centres correlate with it above these: about 2% of them, and 0.8%.
_REACH_OF_WHOLES, _REACH_OF_PATCHES = 0.35, 0.4
# How many views, entries of a cell, and hits are held at once.
_VIEWS, _BLOCK, _HITS = 2**16, 2048, 2**15


def _shifts(size: float) -> list[float]:
    """Where the nearest patch may lie in a crop of this size, in the crop's frame."""
    most = min(1 - size, max(_OFFSET / 2, 1 - size - _OFFSET))
    return (np.linspace(-most, most, 1 + math.ceil(2 * most / 0.1 - 1e-9)) / size).tolist()


# Crops with a whole side come in finer steps, since reflected padding gives them any length.
_SIZES = CROP_SIZES + [shape for size in (0.82, 0.71, 0.61, 0.52) for shape in ((size, 1.0), (1.0, size))]
_PATCHES_IN_CROPS = Views(
    [window(_PATCH / w, _PATCH / h, x, y) for w, h in _SIZES for x, y in product(_shifts(w), _shifts(h))]
    + [window(_PATCH / size, _PATCH / size, degrees=each) for size, each in product((1.0, 0.85), (-12, -6, 6, 12))]
)


def entries_of(thumbnails: Tensor) -> np.ndarray:
    padded = list(insides(thumbnails))
    pictures = torch.cat([thumbnails, *(inside[None] for _, _, inside in padded)])
    entries, views = np.zeros(len(pictures), ENTRY), _STORED.of(pictures)
    features = dct_features(pictures, HASH_DCT_SIZE).numpy()
    entries["is_inside"][len(thumbnails) :] = True
    entries["codes"] = (_SCALE * views).round().reshape(entries["codes"].shape)
    cells = [(each @ _centres().T).argmax(1) for each in np.array_split(views, 1 + len(views) // 128)]
    entries["cells"] = np.concatenate(cells).reshape(entries["cells"].shape)
    entries["largest"], entries["signs"] = (np.packbits(each, axis=1) for each in (largest(features), features > 0))
    return entries[np.argsort([*range(len(thumbnails)), *(place for place, _, _ in padded)], kind="stable")]


def largest(features: np.ndarray) -> np.ndarray:
    return abs(features) > np.partition(abs(features), -_LARGEST - 1)[..., -_LARGEST - 1, None]


def shortlists(
    queries: Tensor, index: np.ndarray, among: np.ndarray, views: Views, count: int, least: float
) -> Iterator[np.ndarray]:
    """For each query, positions in `among`: the best `count` entries as wholes, and as many by their patches."""
    # Patches have far more chance matches, which would crowd the wholes out of a common list.
    sides = [(_Cells(index, among, slice(0, 1), _REACH_OF_WHOLES), views)]
    if views is not SAME_VIEW:
        sides.append((_Cells(index, among, slice(1, None), _REACH_OF_PATCHES), _PATCHES_IN_CROPS))
    for batch in queries.split(_VIEWS // (len(views.windows) * len(views.turns))):
        turned, found = views.turned(batch).flatten(0, 1), []
        for cells, windows in sides:
            found.append(cells.best(windows.of(turned).reshape(len(batch), -1, DCT_SIZE**2), count, least))
        table = pd.concat(found).drop_duplicates(["query", "position"]).sort_values(["query", "position"])
        yield from np.split(table["position"].to_numpy(), table["query"].searchsorted(range(1, len(batch))))


class _Cells:
    """Some of the stored views of some entries, grouped by cell."""

    def __init__(self, index: np.ndarray, among: np.ndarray, views: slice, reach: float) -> None:
        self._codes, self._among, self._reach = index["codes"][:, views], among, reach
        cells = index["cells"][among, views].ravel()
        order = cells.argsort(kind="stable").astype(np.uint32)
        self._members = np.split(order, np.bincount(cells, minlength=_CELLS).cumsum()[:-1])

    def best(self, views: np.ndarray, count: int, least: float) -> pd.DataFrame:
        """`views` has the shape (queries, views of each, coefficients)."""
        floors, hits, held = np.full(len(views), least * _SCALE, np.float32), [np.zeros((3, 0))], 0
        rows = views.reshape(-1, views.shape[2])

        def ranked() -> pd.DataFrame:
            table = pd.DataFrame(np.concatenate(hits, 1).T, columns=["score", "query", "position"])
            table = table.astype({"query": int, "position": int}).sort_values("score", ascending=False, kind="stable")
            return table.drop_duplicates(["query", "position"]).groupby("query").head(count)

        for visitors, members in self._visits(rows):
            queries, (positions, view) = visitors // views.shape[1], np.divmod(members, self._codes.shape[1])
            scores = rows.take(visitors, 0) @ self._codes[self._among[positions], view].astype(np.float32).T
            ours, theirs = np.divmod(np.flatnonzero(scores > floors[queries, None]), len(members))
            hits.append(np.stack([scores[ours, theirs], queries[ours], positions[theirs]]))
            # Among look-alikes most pairs are above `least`, so a query that has its count accepts only better ones.
            if (held := held + len(ours)) > _HITS + 4 * count * len(views):
                hits, held = [(table := ranked()).to_numpy().T], 0
                last = table.groupby("query").nth(count - 1)
                floors[last["query"]] = last["score"]
        return ranked()

    def _visits(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each cell, the positions of the rows that reach it, and its members in blocks."""
        for start in range(0, _CELLS, 32):
            for cell, reaches in enumerate(_centres()[start : start + 32] @ rows.T > self._reach, start):
                visitors, members = np.flatnonzero(reaches), self._members[cell]
                for at in range(0, len(members) if len(visitors) else 0, _BLOCK):
                    yield visitors, members[at : at + _BLOCK]


@cache
def _centres() -> np.ndarray:
    """From a hash function, so that no release of numpy can change them. The mean tone has no weight."""
    values = np.frombuffer(hashlib.shake_256(b"centres").digest(_CELLS * DCT_SIZE**2), np.int8).reshape(_CELLS, -1)
    centres = (values + 0.5) * (np.arange(DCT_SIZE**2) > 0)
    return (centres / np.linalg.norm(centres, axis=1, keepdims=True)).astype(np.float32)
