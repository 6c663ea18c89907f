"""Projections that remove information: LEACE for features, and soft subspaces for weights (Kodge et al.)."""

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


@dataclass(frozen=True)
class Subspace:
    """Orthonormal directions as rows, and each one's share of the uncentred inputs' energy."""

    directions: Tensor
    shares: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> "Subspace":
        inputs = inputs.double()
        is_wide = inputs.shape[1] > len(inputs)
        energies, axes = torch.linalg.eigh(inputs @ inputs.T if is_wide else inputs.T @ inputs)
        kept = energies > energies.max() * 1e-10
        energies, axes = energies[kept], axes[:, kept]
        directions = (axes / energies.sqrt()).T @ inputs if is_wide else axes.T
        return cls(directions.float(), (energies / energies.sum()).float())

    def project(self, weight: Tensor, alpha: float) -> Tensor:
        """weight @ P, with P = U diag(alpha r / ((alpha - 1) r + 1)) U^T."""
        importance = alpha * self.shares / ((alpha - 1) * self.shares + 1)
        return (weight @ self.directions.T * importance) @ self.directions


def suppress(weight: Tensor, forget: Subspace, retain: Subspace, forget_alpha: float, retain_alpha: float) -> Tensor:
    """W (I - P_f (I - P_r))^T."""
    return weight - forget.project(weight - retain.project(weight, retain_alpha), forget_alpha)
