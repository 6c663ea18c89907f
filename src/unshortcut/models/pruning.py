"""Keeping a pruned model as sparse as it came in, whether under masks or with its zeros made permanent."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.utils.hooks import RemovableHandle

# Of hardware for sparse matrices, which keeps 2 weights in each 4.
_GROUP = 4
# With this share of exact zeros, weights were pruned: training leaves next to none.
_PRUNED = 0.1
_HAND_SET_VALUES = 16


def masks_of(module: nn.Module) -> list[tuple[str, str]]:
    """The path of each layer under `torch.nn.utils.prune`, with the name of its pruned tensor."""
    hooks = ((path, hook) for path, part in module.named_modules() for hook in part._forward_pre_hooks.values())
    return [(path, hook._tensor_name) for path, hook in hooks if isinstance(hook, BasePruningMethod)]


def zeroed_in(module: nn.Module) -> list[str]:
    """The names of the weights that hold a pruning without a mask, as `prune.remove` leaves them."""
    matrices = {name: each for name, each in module.named_parameters() if each.ndim > 1 and name.endswith("weight")}
    kept = {name: int(each.count_nonzero()) for name, each in matrices.items()}
    # An identity, a fixed filter and a layer that starts at zero were set by hand.
    kept |= {
        name: each.numel() for name, each in matrices.items() if kept[name] < each.numel() and _is_set_by_hand(each)
    }
    # Zeros in the head alone come from an L1 penalty, or from a silenced label.
    body = list(kept)[:-1]
    if sum(kept[name] for name in body) >= (1 - _PRUNED) * sum(matrices[name].numel() for name in body):
        return []
    return [name for name, count in kept.items() if count < (1 - _PRUNED / 10) * matrices[name].numel()]


def is_pruned(module: nn.Module) -> bool:
    return bool(masks_of(module) or zeroed_in(module))


def hold_zeros(module: nn.Module) -> list[RemovableHandle]:
    """Give no gradient to the weights that were pruned without a mask, until the handles are removed."""
    weights = (module.get_parameter(name) for name in zeroed_in(module))
    return [each.register_hook(partial(_where_nonzero, each)) for each in weights if each.requires_grad]


@torch.no_grad()
def prune_like(new: nn.Module, original: nn.Module) -> None:
    """Prune the smallest weights of `new`, as many in each layer as `original` has pruned.

    The original's masks are not copied: its training data chose them.
    """
    for name in zeroed_in(original):
        weights = new.get_parameter(name)
        weights.mul_(mask_like((original.get_parameter(name) != 0).to(weights), weights))
    for path, name in masks_of(new):
        layer, mask = new.get_submodule(path), getattr(original.get_submodule(path), f"{name}_mask")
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


def _is_set_by_hand(weights: Tensor) -> bool:
    return len(weights.detach()[weights != 0][:1000].unique()) <= _HAND_SET_VALUES


def _largest(sizes: Tensor, count: int) -> Tensor:
    order = sizes.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(sizes).scatter_(-1, order[..., :count], 1)


def _where_nonzero(weights: Tensor, gradient: Tensor) -> Tensor:
    return gradient * (weights != 0)
