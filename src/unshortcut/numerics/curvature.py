"""The diagonal of the cross-entropy's Hessian, summed over images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# With more classes than this, they are drawn from the prediction instead of summed over.
EXACT_CLASSES = 10
DRAWS = 4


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
