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
from scipy.fft import dct
from torch import Tensor

from unshortcut.datasets.copies.alignment import TURNS
from unshortcut.datasets.copies.fingerprints import SIDE
from unshortcut.progress import track

_WAVES = 8
# Among many pictures, a pass with fewer waves first shortlists this many times the candidates that are wanted.
_ROUGH_WAVES, _SHORTLIST = 5, 4
# How many scores are held at once, and the pictures and queries whose views then fit in the processor's cache.
_BLOCK, _PICTURES, _QUERIES = 2**22, 128, 16
_COSINES = torch.from_numpy(dct(np.eye(SIDE, dtype=np.float32), axis=0, norm="ortho"))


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
    shortlist = torch.arange(len(pictures))
    if len(pictures) > 2 * _SHORTLIST * count * len(queries):
        shortlist = _best(turned, pictures, _SHORTLIST * count, _ROUGH_WAVES)[1].unique()
    scores, places = _best(turned, pictures[shortlist], count, _WAVES)
    # Which view it was is worked out for the best alone.
    chosen = []
    for query, positions in zip(turned, shortlist[places], strict=True):
        ours, theirs = _described(query, _WAVES), _described(pictures[positions], _WAVES)
        both = ours[windows, :, turns] @ theirs[0], (ours[0].T @ theirs)[windows, turns]
        chosen.append(torch.cat(both).argmax(0))
    # A view of the query shows it through a turn and then a window. A turned query is the part, so its turn is undone.
    poses = torch.cat([TURNS[turns] @ _windows()[windows], _windows()[windows] @ TURNS[turns].mT])
    view = torch.stack(chosen)
    return Candidates(scores, shortlist[places], poses[view], view >= len(turns))


def _best(turned: Tensor, pictures: Tensor, count: int, wave_count: int) -> tuple[Tensor, Tensor]:
    """For each query, given in its eight turns, the scores and positions of the pictures with the best views."""
    windows, turns = _views()
    views = _described(turned.flatten(0, 1), wave_count).permute(2, 0, 1).unflatten(0, turned.shape[:2])
    ours, upright, sideways = views[:, turns, windows], views[:, :2, 0], views[:, 2:, 0]
    centred = int((turns == len(TURNS) - 1).sum())
    scores, positions = torch.zeros(len(turned), 0), torch.zeros(len(turned), 0, dtype=torch.long)
    for start in track(range(0, len(pictures), _PICTURES), "Looking for copies"):
        theirs, found = _described(pictures[start : start + _PICTURES], wave_count), []
        for block in torch.arange(len(turned)).split(_QUERIES):
            best = (ours[block] @ theirs[0]).amax(1)
            for wholes, parts in ((upright[block], theirs), (sideways[block], theirs[:centred])):
                each = torch.bmm(wholes.flatten(0, 1).expand(len(parts), -1, -1), parts).amax(0)
                best = best.maximum(each.unflatten(0, wholes.shape[:2]).amax(1))
            found.append(best)
        places = torch.arange(start, start + theirs.shape[2]).expand(len(turned), -1)
        scores, kept = torch.cat([scores, torch.cat(found)], 1).topk(min(count, start + theirs.shape[2]))
        positions = torch.cat([positions, places], 1).gather(1, kept)
    return scores, positions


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


def _described(thumbnails: Tensor, count: int) -> Tensor:
    """The waves of each window on each picture, in the shape (windows, waves, pictures)."""
    cosines = _COSINES[: 2 * count]
    coarse = (cosines @ thumbnails.float() @ cosines.T).flatten(1)
    found = (_window_waves(count) @ coarse.T).view(-1, count**2, len(coarse))
    return found.mul_(found.square().sum(1, keepdim=True).clamp_(min=1e-6).rsqrt_())


@cache
def _window_waves(count: int) -> Tensor:
    """A window's waves are linear in twice as many of the whole picture's, so one matrix gives them all."""
    cosines = _COSINES[: 2 * count]
    basis = torch.einsum("ay,bx->abyx", cosines, cosines).flatten(0, 1)[None]
    return torch.cat([_waves(_sampled(basis, pose)[0], count) for pose in _windows()], 1).T.contiguous()


def _sampled(pictures: Tensor, pose: Tensor) -> Tensor:
    grid = F.affine_grid(pose[:2].expand(len(pictures), 2, 3), list(pictures.shape), align_corners=False)
    return F.grid_sample(pictures, grid, padding_mode="border", align_corners=False)


def _waves(pictures: Tensor, count: int) -> Tensor:
    cosines = _COSINES[:count]
    steps = torch.arange(count, dtype=torch.float32)
    return (cosines @ pictures.float() @ cosines.T * torch.hypot(steps[:, None], steps)).flatten(-2)
