"""Keeping a pruned model as sparse as it came in."""

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

# Of hardware for sparse matrices, which keeps 2 weights in each 4.
_GROUP = 4


def masks_of(module: nn.Module) -> list[tuple[str, str]]:
    """The path of each layer under `torch.nn.utils.prune`, with the name of its pruned tensor."""
    hooks = ((path, hook) for path, part in module.named_modules() for hook in part._forward_pre_hooks.values())
    return [(path, hook._tensor_name) for path, hook in hooks if isinstance(hook, BasePruningMethod)]


@torch.no_grad()
def prune_like(fresh: nn.Module, original: nn.Module) -> None:
    """Prune the smallest weights of `fresh`, as many in each layer as `original` has pruned.

    The original's masks are not copied: its training data chose them.
    """
    for path, name in masks_of(fresh):
        layer, mask = fresh.get_submodule(path), getattr(original.get_submodule(path), f"{name}_mask")
        weights = getattr(layer, f"{name}_orig")
        getattr(layer, f"{name}_mask").copy_(mask_like(mask.to(weights), weights))
        setattr(layer, name, weights * getattr(layer, f"{name}_mask"))


def mask_like(mask: Tensor, weights: Tensor) -> Tensor:
    """A mask that keeps the largest `weights`, in the pattern of `mask`: whole channels, so many in 4, or any."""
    sizes = weights.detach().abs()
    for dim in range(min(mask.ndim, 2) if mask.ndim > 1 else 0):
        slices = mask.movedim(dim, 0).flatten(1)
        if (slices == slices[:, :1]).all():
            kept = _largest(sizes.movedim(dim, 0).flatten(1).norm(dim=1), int(slices[:, 0].sum()))
            return kept.view(-1, *[1] * (mask.ndim - 1)).movedim(0, dim).expand_as(mask).to(mask)
    counts = mask.reshape(-1, _GROUP).sum(1) if mask.numel() % _GROUP == 0 else None
    if counts is not None and (counts == counts[0]).all():
        return _largest(sizes.reshape(-1, _GROUP), int(counts[0])).view(mask.shape).to(mask)
    return _largest(sizes.flatten(), int(mask.count_nonzero())).view(mask.shape).to(mask)


def _largest(sizes: Tensor, count: int) -> Tensor:
    order = sizes.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(sizes).scatter_(-1, order[..., :count], 1)
