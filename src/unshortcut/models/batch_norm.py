"""Moving BatchNorm layers to new data."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def adopting_statistics(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Re-estimate each layer's running statistics in this block, and adjust its affine to keep its output.

    Training normalises by the batch. On data unlike the base's, that alone would undo much of what the base knows.
    """
    sums: dict[_BatchNorm, Tensor] = {}

    def note(norm: _BatchNorm, args: tuple[Tensor, ...]) -> None:
        values = args[0].detach().float()
        variance, mean = (
            each.cpu().double() for each in torch.var_mean(values, (0, *range(2, values.ndim)), correction=0)
        )
        sums[norm] = sums.get(norm, 0) + len(values) * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, _BatchNorm) and module.affine and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(note))
        yield
    for norm, (count, total, squares) in sums.items():
        mean = total / count
        _adopt(norm, mean.to(norm.weight), (squares / count - mean**2).clamp(min=0).to(norm.weight))


@contextmanager
def batch_statistics(modules: Iterable[nn.Module], momentum: float | None = None) -> Iterator[None]:
    """Train mode for these BatchNorm layers alone. With a `momentum` of 1, each keeps its last batch's statistics."""
    momenta = {module: module.momentum for module in modules if isinstance(module, _BatchNorm)}
    for norm in momenta:
        norm.training, norm.momentum = True, momentum or norm.momentum
    try:
        yield
    finally:
        for norm, own in momenta.items():
            norm.training, norm.momentum = False, own


@torch.no_grad()
def _adopt(norm: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    spread = (norm.running_var + norm.eps).sqrt()
    norm.bias.add_(norm.weight * (mean - norm.running_mean) / spread)
    norm.weight.mul_((variance + norm.eps).sqrt() / spread)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
