"""Which pairs are worth comparing, from thumbnails alone.

A picture is described by its low-frequency DCT coefficients, as in pHash and PDQ. Those hashes do not survive a crop,
so here each picture is also compared with a set of windows on the other one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dct
from torch import Tensor

from unshortcut.datasets.copies.alignment import SIDE, TURNS, align, blur, sampled, similarity, warp

DCT_SIZE = 6
# So many pictures' windows are held at once.
BLOCK = 1024
_COSINES = torch.from_numpy(dct(np.eye(SIDE, dtype=np.float32), axis=0, norm="ortho"))


# Gives the thumbnails at some positions.
Reader = Callable[[Sequence[int]], Tensor]


class Pair(NamedTuple):
    """Positions of two thumbnails. `pose` says where the one that is the part lies in the other."""

    query: int
    position: int
    score: float
    pose: Tensor
    query_is_part: bool


class Views:
    """The windows that are tried on a picture, in each of `turns` turns. Alignment makes up for the gaps."""

    def __init__(self, windows: list[list[list[float]]], turns: int = len(TURNS), *, both_ways: bool = False) -> None:
        self.windows, self.turns, self.both_ways = torch.tensor(windows), TURNS[:turns], both_ways

    def turned(self, thumbnails: Tensor) -> Tensor:
        """Each picture in each turn."""
        return torch.stack([sampled(thumbnails[:, None], turn)[:, 0].round() for turn in self.turns], 1)

    def of(self, thumbnails: Tensor) -> np.ndarray:
        """The coefficients of each window on each picture, one in a row."""
        cosines = _COSINES[: 2 * DCT_SIZE]
        views = ((cosines @ thumbnails.float() @ cosines.T).flatten(1).numpy() @ self._matrix).reshape(-1, DCT_SIZE**2)
        views /= np.sqrt(np.einsum("ij,ij->i", views, views) + 1e-2)[:, None]
        return views

    @cached_property
    def _matrix(self) -> np.ndarray:
        """A window's coefficients are linear in twice as many of the whole picture's, so one matrix gives them all."""
        cosines = _COSINES[: 2 * DCT_SIZE]
        basis = torch.einsum("ay,bx->abyx", cosines, cosines).flatten(0, 1)[None]
        return torch.cat([_dct(sampled(basis, pose)[0], DCT_SIZE) for pose in self.windows], 1).numpy()


def window(width: float, height: float, x: float = 0, y: float = 0, degrees: float = 0) -> list[list[float]]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [[width * cos, -height * sin, x], [width * sin, height * cos, y], [0, 0, 1]]


def _shifts(size: float) -> list[float]:
    return np.linspace(size - 1, 1 - size, 1 + 2 * math.ceil((1 - size) / 0.25 - 1e-9)).tolist()


CROP_SIZES = [(size, size) for size in (1.0, 0.92, 0.84, 0.76, 0.68, 0.6)] + [(0.88, 0.72), (0.72, 0.88)]
CROP_SIZES += [shape for size in (0.88, 0.76, 0.66, 0.56, 0.48) for shape in ((size, 1.0), (1.0, size))]
SAME_VIEW = Views([window(1, 1)], turns=1)
CROPS = Views(
    [window(w, h, x, y) for w, h in CROP_SIZES for x, y in product(_shifts(w), _shifts(h))]
    + [window(size, size, degrees=each) for size, each in product((1.0, 0.85), (-12, -6, 6, 12))],
    both_ways=True,
)
# Where the middle of one version may lie in another. With the turns, that is at any angle.
_MIDDLES = product((0.6, 0.75), *[(-0.12, 0, 0.12)] * 2, range(-45, 45, 9))
TILTS = Views([window(size, size, x, y, degrees) for size, x, y, degrees in _MIDDLES])


def dct_features(thumbnails: Tensor, count: int) -> Tensor:
    """The lowest `count` by `count` DCT coefficients, flattened, at length 1. Each is weighted by its frequency.

    A photo's coefficients shrink as their frequency rises, so the weights make all count about equally.
    """
    return torch.cat([F.normalize(_dct(part, count), dim=-1) for part in thumbnails.split(4096)])


def nearest(
    queries: Tensor, pictures: Reader, shortlists: Iterable[np.ndarray], views: Views, count: int, least: float
) -> Iterator[Pair]:
    """For each query in order, up to `count` of its shortlist with a view that correlates with it above `least`."""
    windows, turns = len(views.windows), len(views.turns)

    @lru_cache(1)
    def described(positions: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        return views.of(thumbnails := pictures(positions)), dct_features(thumbnails, DCT_SIZE).numpy()

    for query, shortlist in enumerate(shortlists):
        if not len(shortlist):
            continue
        turned, choices, tops = views.turned(queries[query, None])[0], [], []
        for start in range(0, len(shortlist), BLOCK):
            viewed, wholes = described(tuple(shortlist[start : start + BLOCK].tolist()))
            # A picture's scores go by window and turn, first with the query as the part and then as the whole.
            scores = (viewed @ dct_features(turned, DCT_SIZE).numpy().T).reshape(len(wholes), -1)
            if views.both_ways:
                ours = views.of(turned).reshape(turns, windows, -1).swapaxes(0, 1).reshape(turns * windows, -1)
                scores = np.hstack([scores, wholes @ ours.T])
            choices.append(scores.argmax(1))
            tops.append(scores[np.arange(len(scores)), choices[-1]])
        choice, top = np.concatenate(choices), np.concatenate(tops)
        for place in np.argsort(-top, kind="stable")[: min(count, (top > least).sum())].tolist():
            is_whole, at, turn = map(int, np.unravel_index(choice[place], (2, windows, turns)))
            # A view of the query shows it through a turn and then a window. As the part, it is turned back.
            pose = views.turns[turn] @ views.windows[at] if is_whole else views.windows[at] @ views.turns[turn].T
            yield Pair(query, int(shortlist[place]), float(top[place]), pose, not is_whole)


def aligned(queries: Reader, pictures: Reader, pairs: Iterable[Pair], views: Views) -> Iterator[Pair]:
    """The pairs with finer poses. Their scores are now the similarity of the thumbnails' detail."""
    pairs = iter(pairs)
    while batch := list(islice(pairs, 128)):
        both = queries([each.query for each in batch]), pictures([each.position for each in batch])
        sides = [two[:: 1 if each.query_is_part else -1] for each, *two in zip(batch, *both, strict=True)]
        parts, wholes = (blur(torch.stack(side)[:, None].float(), 0.7) for side in zip(*sides, strict=True))
        poses = align(parts, wholes, torch.stack([each.pose for each in batch]), 0 if views is SAME_VIEW else 4)
        warped, mask = warp(wholes, poses, (SIDE, SIDE))
        # The two must have most of the part in common, and a fifth of the whole.
        overlaps = (mask.mean((1, 2, 3)) > 0.55) & (poses.det().abs() > 0.2)
        for pair, score, pose in zip(batch, (overlaps * similarity(parts, warped, mask)).tolist(), poses, strict=True):
            yield pair._replace(score=score, pose=pose)


def _dct(pictures: Tensor, count: int) -> Tensor:
    cosines = _COSINES[:count]
    steps = torch.arange(count, dtype=torch.float32)
    return (cosines @ pictures.float() @ cosines.T * torch.hypot(steps[:, None], steps)).flatten(-2)
