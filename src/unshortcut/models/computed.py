"""Weights that torch computes from others, under weight_norm, spectral_norm or a pruning mask.

Writing to such a `layer.weight` changes a temporary, so edits go through `write`.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from unshortcut.models.pruning import mask_like

Owner = TypeVar("Owner")

_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
_PARAMETRIZATIONS = (parametrizations._WeightNorm, parametrizations._SpectralNorm)


def is_computed(layer: nn.Module, name: str = "weight") -> bool:
    return bool(_rules(layer, name))


def has_computed(layer: nn.Module) -> bool:
    return is_computed(layer) or is_computed(layer, "bias")


def is_writable(layer: nn.Module) -> bool:
    """Other rules, such as orthogonality, allow only some matrices."""
    rules = [_rules(layer, name) for name in ("weight", "bias")]
    return all(not each or (len(each) == 1 and isinstance(each[0], _HOOKS + _PARAMETRIZATIONS)) for each in rules)


def read(layer: nn.Module, name: str = "weight") -> Tensor:
    """The present value. A hook's attribute is as old as the last forward pass."""
    for rule in _rules(layer, name):
        if isinstance(rule, _HOOKS):
            rule(layer, None)
    return getattr(layer, name)


@torch.no_grad()
def write(layer: Any, value: Tensor, name: str = "weight") -> float:
    """Set the tensors that `name` comes from, and return the factor by which it then differs from `value`.

    The factor is 1 but under spectral_norm, which fixes the scale. A pruning mask moves to the smallest values.
    """
    value, factor = value.to(read(layer, name)), 1.0
    if torch.equal(value, read(layer, name)):
        return factor
    rule = next(iter(_rules(layer, name)), None)
    if rule is None:
        getattr(layer, name).copy_(value)
    elif isinstance(rule, BasePruningMethod):
        getattr(layer, f"{name}_orig").copy_(value)
        mask = getattr(layer, f"{name}_mask")
        mask.copy_(mask_like(mask, value))
    elif isinstance(rule, WeightNorm):
        _write_polar(getattr(layer, f"{name}_g"), getattr(layer, f"{name}_v"), value, rule.dim)
    elif isinstance(rule, SpectralNorm):
        sources = (getattr(layer, f"{name}_{part}") for part in ("orig", "u", "v"))
        factor = _write_spectral(value, rule.dim, *sources)
    elif isinstance(rule, parametrizations._WeightNorm):
        _write_polar(layer.parametrizations[name].original0, layer.parametrizations[name].original1, value, rule.dim)
    else:
        factor = _write_spectral(value, rule.dim, layer.parametrizations[name].original, rule._u, rule._v)
    read(layer, name)
    return factor


@torch.no_grad()
def reset(layer: Any) -> None:
    """`reset_parameters`, which by itself would draw computed weights anew and leave their sources trained."""
    with parametrize.cached():
        drawn = {name: read(layer, name) for name in ("weight", "bias") if is_computed(layer, name)}
        layer.reset_parameters()
    for name, value in drawn.items():
        write(layer, value, name)


def plain_key(key: str) -> str:
    """The key in `plain_state` that a parameter goes into."""
    return re.sub(r"(?:parametrizations\.)?(weight|bias)(?:_orig|_g|_v|\.original\d?)$", r"\1", key)


def plain_state(module: nn.Module) -> dict[str, Tensor]:
    """The state dict as it would be without such rules. A pruned weight is given without its mask."""
    state = dict(module.state_dict())
    for path, layer in module.named_modules():
        for name in (name for name in ("weight", "bias") if is_computed(layer, name) and is_writable(layer)):
            key, sources = (f"{path}.{each}".lstrip(".") for each in (name, f"parametrizations.{name}."))
            state = {each: value for each, value in state.items() if not each.startswith((f"{key}_", sources))}
            state[key] = getattr(layer, f"{name}_orig", read(layer, name)).detach()
    return state


def caches_of(part: nn.Module) -> list[str]:
    """Attributes in which a layer keeps what it made from its weights, as LeViT keeps its attention biases."""
    return [name for name, value in vars(part).items() if name.endswith("cache") and type(value) is dict]


def clear_caches(parts: Iterable[nn.Module]) -> None:
    for part in parts:
        for name in caches_of(part):
            getattr(part, name).clear()


def deep_copy(owner: Owner, module: nn.Module) -> Owner:
    """Copy `owner`, which is or holds `module`. `copy.deepcopy` alone refuses tensors that were computed."""
    held = (value for part in module.modules() for value in vars(part).values())
    memo: dict[int, Any] = {id(getattr(part, name)): {} for part in module.modules() for name in caches_of(part)}
    memo |= {id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(owner, memo)


def _rules(layer: Any, name: str) -> list[Any]:
    hooks = [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, _HOOKS)]
    hooks = [
        hook for hook in hooks if name == (hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name)
    ]
    return hooks + (list(layer.parametrizations[name]) if parametrize.is_parametrized(layer, name) else [])


def _write_polar(length: Tensor, direction: Tensor, value: Tensor, dim: Any) -> None:
    length.copy_(torch.norm_except_dim(value, 2, dim))
    # A row of zeros has no direction, so it keeps its old one.
    direction.copy_(value.where(length > 0, direction))


def _write_spectral(value: Tensor, dim: int, source: Tensor, left: Tensor, right: Tensor) -> float:
    lefts, lengths, rights = torch.linalg.svd(value.movedim(dim, 0).flatten(1).cpu(), full_matrices=False)
    source.copy_(value)
    left.copy_(lefts[:, 0])
    right.copy_(rights[0])
    return 1 / max(lengths[0].item(), 1e-12)
