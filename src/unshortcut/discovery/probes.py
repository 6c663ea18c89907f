"""A linear guess from features that never rests on the row that it is about."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unshortcut.datasets.groups import balancing_weights
from unshortcut.datasets.images import Images
from unshortcut.discovery.separation import split_at
from unshortcut.numerics.linear_models import ridge, standardiser

FOLDS = 5


class Probe:
    """One ridge regression for each fold of the row numbers, fitted on the other folds."""

    def __init__(self, features: Tensor, rows: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        self._mean, spread = standardiser(features.double())
        # A feature that is nearly always 0 would otherwise be blown up.
        self._spread = spread + 0.05 * spread.mean()
        weights = torch.ones(len(rows)) if weights is None else weights / weights.mean()
        scaled, folds = self._scaled(features), _folds(rows)
        fits = [
            ridge(scaled[folds != fold], targets[folds != fold], features.shape[1], weights[folds != fold])
            for fold in range(FOLDS)
        ]
        self._matrices, self._biases = (torch.stack(each) for each in zip(*fits, strict=True))

    def __call__(self, features: Tensor, rows: Tensor) -> Tensor:
        every_fold = self._scaled(features) @ self._matrices + self._biases[:, None]
        return every_fold[_folds(rows), torch.arange(len(rows))]

    def _scaled(self, features: Tensor) -> Tensor:
        return (features.double() - self._mean) / self._spread


class SideProbe:
    """Tells `ours` from `theirs` by the features that `read` gives."""

    def __init__(self, read: Callable[[Images], Tensor], ours: Images, theirs: Images) -> None:
        both = ours + theirs
        is_ours, self._read = torch.arange(len(both)) < len(ours), read
        self._probe = Probe(read(both), both.rows, is_ours[:, None], balancing_weights(is_ours.long()))
        found, mistaken = self.says_ours(both).split([len(ours), len(theirs)])
        self._split = split_at(0.5, found, mistaken)
        self._counts = len(ours), len(theirs)
        # Most of the images that it takes for ours are ours.
        self.is_specific = bool(found.sum() > mistaken.sum())
        # The images of each side that look like it.
        self.typical = ours[found], theirs[~mistaken]

    def says_ours(self, images: Images) -> Tensor:
        return self._probe(self._read(images), images.rows)[:, 0] > 0.5

    def tells(self, gap: float) -> bool:
        """Whether the shares of the two sides that it takes for ours surely differ by this much.

        Among many small classes, some pass any threshold by luck, so the lower end of the interval counts.
        """
        shares = zip((self._split.inside, self._split.outside), self._counts, strict=True)
        error = math.sqrt(sum(share * (1 - share) / count for share, count in shares))
        return self._split.is_wider_than(gap + 1.65 * error) and min(map(len, self.typical)) > 1


def _folds(rows: Tensor) -> Tensor:
    """Scrambled, since classes may take turns in DATA."""
    return rows * 2654435761 % (2**31 - 1) % FOLDS
