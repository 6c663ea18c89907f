"""A linear guess from features that never rests on the row that it is about."""

import torch
from torch import Tensor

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


def _folds(rows: Tensor) -> Tensor:
    """Scrambled, since classes may take turns in DATA."""
    return rows * 2654435761 % (2**31 - 1) % FOLDS
