"""LEACE: the least change to features after which no linear model can read a concept from them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

SINGULAR_VALUE_FLOOR = 0.01


@dataclass(frozen=True)
class Eraser:
    """phi' = phi - (phi - mean) @ read @ write."""

    mean: Tensor
    read: Tensor
    write: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features - (features - self.mean) @ self.read @ self.write

    def fold_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The head that gives on phi what this one gives on phi'."""
        change = weight @ self.write.T @ self.read.T
        return weight - change, bias + change @ self.mean


def fit_eraser(features: Tensor, concepts: list[Tensor], weights: Tensor, shrinkage: float) -> Eraser:
    """Fit on weighted images. `concepts` are value numbers per image; `weights` sum to 1."""
    features, weights = features.double(), weights.double()[:, None]
    codes = torch.cat([F.one_hot(concept) for concept in concepts], dim=1).double()
    mean = (weights * features).sum(0)
    centred = features - mean
    covariance = centred.T @ (weights * centred)
    sphere = covariance.trace() / len(covariance) * torch.eye(len(covariance), dtype=torch.float64)
    variances, axes = torch.linalg.eigh(covariance.lerp(sphere, shrinkage))
    kept = variances > variances.max() * 1e-12
    spreads, axes = variances[kept].sqrt(), axes[:, kept]
    whiten, unwhiten = axes / spreads, axes * spreads
    directions, strengths, _ = torch.linalg.svd(whiten.T @ centred.T @ (weights * codes), full_matrices=False)
    directions = directions[:, strengths > SINGULAR_VALUE_FLOOR]
    return Eraser(mean, whiten @ directions, (unwhiten @ directions).T)
