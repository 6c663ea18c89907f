"""Linear discriminant analysis from sums over the images, so that any image can be subtracted again."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

# The covariance gains this share of its mean variance, times features per image. Few images need more.
SHRINKAGE = 1.0


@dataclass(frozen=True)
class SufficientStatistics:
    """In float64: the images of each class, their summed features f, and the sum of f fᵀ over all."""

    counts: Tensor
    totals: Tensor
    products: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, class_count: int) -> Self:
        features, members = features.double(), F.one_hot(labels, class_count).double()
        return cls(members.sum(0), members.T @ features, features.T @ features)

    def __sub__(self, other: Self) -> Self:
        counts = self.counts - other.counts
        # An emptied class would keep its rounding error.
        return type(self)(counts, (self.totals - other.totals) * (counts > 0)[:, None], self.products - other.products)

    def solve(self) -> tuple[Tensor, Tensor]:
        """Rows for the classes that have images: w = C⁻¹(m - g) and b = log(prior) - w·(m + g)/2.

        m is the class's mean, g the mean of all, and C the shrunk covariance within classes.
        """
        present, count, width = self.counts > 0, self.counts.sum(), len(self.products)
        means, overall = self.totals[present] / self.counts[present, None], self.totals.sum(0) / count
        covariance = (self.products - self.totals[present].T @ means) / count
        variance = covariance.diagonal().mean().clamp(min=1e-6 * self.products.diagonal().mean() / count + 1e-30)
        covariance.diagonal().add_(SHRINKAGE * variance * (width / count + 1e-3))
        weight = torch.cholesky_solve((means - overall).T, torch.linalg.cholesky(covariance)).T
        return weight, (self.counts[present] / count).log() - (weight * (means + overall)).sum(1) / 2
