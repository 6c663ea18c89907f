"""Soft projections onto the directions that a layer's inputs use most (Kodge et al.)."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
