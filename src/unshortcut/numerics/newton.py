"""Second-order steps for a linear head, in float64. Features carry a trailing 1, so `head` holds the bias."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ITERATIONS = 200


def with_constant(features: Tensor) -> Tensor:
    return F.pad(features.double(), (0, 1), value=1.0)


def residuals(head: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """p - onehot(y). An image's loss gradient is the outer product of this with its features."""
    return (features @ head.T).softmax(1) - F.one_hot(labels, len(head))


@dataclass
class HeadHessian:
    """H = mean of (diag(p) - p p^T) kron (phi phi^T) + damping * I, never formed."""

    head: Tensor
    features: Tensor
    damping: float

    def __post_init__(self) -> None:
        self._probabilities = (self.features @ self.head.T).softmax(1)

    def times(self, direction: Tensor) -> Tensor:
        weighted = self._probabilities * (self.features @ direction.T)
        centred = weighted - self._probabilities * weighted.sum(1, keepdim=True)
        return centred.T @ self.features / len(self.features) + self.damping * direction

    def solve(self, target: Tensor) -> Tensor:
        """H^-1 target, by conjugate gradients."""
        solution, residual, direction = torch.zeros_like(target), target, target
        size = start = residual.square().sum()
        for _ in range(MAX_ITERATIONS):
            if size <= 1e-16 * start:
                break
            product = self.times(direction)
            length = size / (direction * product).sum()
            solution, residual = solution + length * direction, residual - length * product
            size, previous = residual.square().sum(), size
            direction = residual + size / previous * direction
        return solution

    def influence(self, bias_gradient: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """-grad l(z)^T H^-1 grad B per image. Positive means that the image adds to the bias B."""
        along = features @ self.solve(bias_gradient).T
        return -(residuals(self.head, features, labels) * along).sum(1)
