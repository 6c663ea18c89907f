"""Second-order terms of the cross-entropy: the Hessian's diagonal, and Newton steps for a linear head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# With more classes than this, they are drawn from the prediction instead of summed over.
EXACT_CLASSES = 10
DRAWS = 4
MAX_ITERATIONS = 200


def gauss_newton_diagonal(logits: Tensor, parameters: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """sum_c p_c (d log p_c / d theta)^2 for one image's logits: the true Fisher, not the empirical one."""
    log_probabilities = logits.double().log_softmax(0)
    weights = log_probabilities.detach().exp().cpu()
    if len(weights) > EXACT_CLASSES:
        # The likeliest class is exact and the rest are drawn: on a confident image they are the whole sum.
        top = weights.argmax()
        rest = weights.index_fill(0, top, 0)
        draws = torch.multinomial(rest + 1e-300, DRAWS, replacement=True, generator=generator)
        weights = (draws.bincount(minlength=len(rest)) * rest.sum() / DRAWS).index_fill(0, top, weights[top])
    diagonal = [torch.zeros_like(parameter) for parameter in parameters]
    for label in weights.nonzero()[:, 0].tolist():
        slope = torch.autograd.grad(log_probabilities[label], parameters, retain_graph=True, materialize_grads=True)
        torch._foreach_addcmul_(diagonal, list(slope), list(slope), value=weights[label].item())
    return diagonal


def hutchinson_diagonal(
    logits: Tensor, labels: Tensor, parameters: Sequence[Tensor], generator: torch.Generator, draws: int
) -> list[Tensor]:
    """The mean of v * (H v) over random signs v. It is noisy, and may be negative."""
    loss = F.cross_entropy(logits.double(), labels, reduction="sum")
    slope = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    diagonal = [torch.zeros_like(parameter) for parameter in parameters]
    for _ in range(draws):
        signs = [(torch.randint(2, p.shape, generator=generator) * 2 - 1).to(p) for p in parameters]
        along = torch.stack([(part * sign).sum() for part, sign in zip(slope, signs, strict=True)]).sum()
        product = torch.autograd.grad(along, parameters, retain_graph=True, materialize_grads=True)
        torch._foreach_addcmul_(diagonal, list(product), signs, value=1 / draws)
    return diagonal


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
