"""Linear discriminant analysis from sums over the images, so that any image can be subtracted again."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# The covariance gains this share of its mean variance, times features per image. Few images need more.
SHRINKAGE = 1.0
_CHUNK = 4096


@dataclass(frozen=True)
class SufficientStatistics:
    """In float64: the images of each class, their summed features f, and the sum of f fᵀ over all."""

    counts: Tensor
    totals: Tensor
    products: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, class_count: int) -> Self:
        counts, width = labels.bincount(minlength=class_count).double(), features.shape[1]
        totals, products = counts.new_zeros(class_count, width), counts.new_zeros(width, width)
        for part, its_labels in zip(features.split(_CHUNK), labels.split(_CHUNK), strict=True):
            part = part.double()
            totals.index_add_(0, its_labels, part)
            products.addmm_(part.T, part)
        return cls(counts, totals, products)

    def __sub__(self, other: Self) -> Self:
        counts = self.counts - other.counts
        # An emptied class would keep its rounding error.
        return type(self)(counts, (self.totals - other.totals) * (counts > 0)[:, None], self.products - other.products)

    def without_rounding(self) -> Self:
        """Fewer images than features span a subspace. Outside it lies only the rounding of a subtraction, which
        points at the image that was subtracted."""
        count = int(self.counts.sum())
        if count >= len(self.products):
            return self
        values, vectors = torch.linalg.eigh(self.products)
        # Rounding gives pairs of opposite eigenvalues, so the most negative one shows its size.
        kept = values[-count:] > -4 * values[0]
        values, span = values[-count:][kept], vectors[:, -count:][:, kept]
        return type(self)(self.counts, self.totals @ span @ span.T, (span * values) @ span.T)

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
