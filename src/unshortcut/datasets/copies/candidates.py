"""Which pairs are worth a look, from thumbnails alone.

A picture is described by its lowest cosine waves, as in pHash and PDQ. Those hashes do not survive a crop, so here
each picture is also compared with a set of windows on the other one.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dctn
from torch import Tensor

from unshortcut.datasets.copies.alignment import TURNS
from unshortcut.progress import track

_SIDE, _WAVES = 16, 8
# How many scores are held at once.
_BLOCK = 2**22


class Candidates(NamedTuple):
    """For each query, the nearest pictures, best first."""

    scores: Tensor
    positions: Tensor
    # Where the part lies in the whole, and whether the query is the part.
    poses: Tensor
    is_part: Tensor


def waves(thumbnails: Tensor, count: int) -> Tensor:
    """The lowest `count` by `count` cosine waves, flattened, at length 1. Each is weighted by its frequency.

    A photo's waves weaken as they get finer, so the weights make all count about equally.
    """
    return F.normalize(_waves(thumbnails, count), dim=-1)


def nearest_wholes(queries: Tensor, pictures: Tensor, count: int) -> Candidates:
    """Without crops or turns, which is quick enough for all of one split against all of another."""
    ours, theirs = (torch.cat([waves(part, _WAVES) for part in each.split(4096)]) for each in (queries, pictures))
    blocks = track(ours.split(max(1, _BLOCK // len(theirs))), "Comparing images")
    best = [(block @ theirs.T).topk(min(count, len(theirs))) for block in blocks]
    scores, positions = (torch.cat(column) for column in zip(*best, strict=True))
    return Candidates(scores, positions, torch.eye(3).expand(*scores.shape, 3, 3), torch.ones_like(scores).bool())


def nearest_views(queries: Tensor, pictures: Tensor, count: int) -> Candidates:
    """Each picture against every view of each query, and each query against every view of each picture."""
    windows, turns = _views()
    turned = torch.stack([_sampled(queries[:, None].float(), turn)[:, 0] for turn in TURNS], 1)
    views = _described(turned.flatten(0, 1)).unflatten(0, (len(queries), len(TURNS)))
    ours, our_wholes = views[:, turns, windows], views[:, :, 0]
    centred = int((turns == len(TURNS) - 1).sum())
    scores, positions = torch.zeros(len(queries), 0), torch.zeros(len(queries), 0, dtype=torch.long)
    for start in track(range(0, len(pictures), 512), "Looking for copies"):
        theirs, found = _described(pictures[start : start + 512]), []
        by_window = theirs.transpose(0, 1).flatten(0, 1).T
        for block in torch.arange(len(queries)).split(max(1, _BLOCK // (len(theirs) * len(turns)))):
            usual = our_wholes[block, :2] @ by_window
            rare = our_wholes[block, 2:] @ by_window[:, : centred * len(theirs)]
            groups = (ours[block] @ theirs[:, 0].T, usual, rare)
            found.append(torch.stack([each.view(len(block), -1, len(theirs)).amax(1) for each in groups]).amax(0))
        places = torch.arange(start, start + len(theirs)).expand(len(queries), -1)
        scores, best = torch.cat([scores, torch.cat(found)], 1).topk(min(count, start + len(theirs)))
        positions = torch.cat([positions, places], 1).gather(1, best)
    # Which view it was is worked out for the best alone.
    chosen = []
    for mine, wholes, places in zip(ours, our_wholes, positions, strict=True):
        theirs = _described(pictures[places])
        chosen.append(torch.cat([theirs[:, 0] @ mine.T, (theirs @ wholes.T)[:, windows, turns]], 1).argmax(1))
    # A view of the query shows it through a turn and then a window. A turned query is the part, so its turn is undone.
    poses = torch.cat([TURNS[turns] @ _windows()[windows], _windows()[windows] @ TURNS[turns].mT])
    view = torch.stack(chosen)
    return Candidates(scores, positions, poses[view], view >= len(turns))


@cache
def _windows() -> Tensor:
    """The poses of the crops that are tried, the centred ones first. Alignment makes up for the gaps between them."""
    sizes = [(size, size) for size in (1.0, 0.92, 0.84, 0.76, 0.68, 0.6)]
    sizes += [shape for size in (0.88, 0.76, 0.66, 0.56) for shape in ((size, 1.0), (1.0, size))]
    sizes += [(0.88, 0.72), (0.72, 0.88)]

    def shifts(size: float) -> list[float]:
        return np.linspace(size - 1, 1 - size, 1 + 2 * math.ceil((1 - size) / 0.25 - 1e-9)).tolist()

    poses = [[w, 0, x, 0, h, y] for w, h in sizes for x, y in product(shifts(w), shifts(h))]
    for size, angle in product((1.0, 0.85), map(math.radians, (-12, -6, 6, 12))):
        cos, sin = size * math.cos(angle), size * math.sin(angle)
        poses.append([cos, -sin, 0, sin, cos, 0])
    return torch.tensor([[*pose, 0, 0, 1] for pose in sorted(poses, key=_is_off_centre)]).view(-1, 3, 3)


def _is_off_centre(pose: list[float]) -> bool:
    return abs(pose[2]) + abs(pose[5]) > 1e-6


@cache
def _views() -> tuple[Tensor, Tensor]:
    """The window and the turn of each view: every window upright and mirrored, and the centred ones in every turn."""
    poses = enumerate(_windows().flatten(1).tolist())
    pairs = [(window, turn) for window, pose in poses for turn in range(2 if _is_off_centre(pose) else len(TURNS))]
    windows, turns = torch.tensor(pairs).T
    return windows, turns


def _described(thumbnails: Tensor) -> Tensor:
    """The waves of each window on each picture."""
    small = F.avg_pool2d(thumbnails[:, None].float(), thumbnails.shape[-1] // _SIDE).flatten(1)
    return F.normalize(((small - small.mean(1, keepdim=True)) @ _window_waves()).view(len(small), -1, _WAVES**2), dim=2)


@cache
def _window_waves() -> Tensor:
    """Taking a window and its waves is linear, so one matrix does it for all windows."""
    basis = torch.eye(_SIDE**2).view(1, -1, _SIDE, _SIDE)
    return torch.cat([_waves(_sampled(basis, pose)[0], _WAVES) for pose in _windows()], 1)


def _sampled(pictures: Tensor, pose: Tensor) -> Tensor:
    grid = F.affine_grid(pose[:2].expand(len(pictures), 2, 3), list(pictures.shape), align_corners=False)
    return F.grid_sample(pictures, grid, padding_mode="border", align_corners=False)


def _waves(pictures: Tensor, count: int) -> Tensor:
    cosines = torch.from_numpy(dctn(np.eye(pictures.shape[-1], dtype=np.float32), axes=0, norm="ortho"))[:count]
    steps = torch.arange(count, dtype=torch.float32)
    return (cosines @ pictures.float() @ cosines.T * torch.hypot(steps[:, None], steps)).flatten(-2)
