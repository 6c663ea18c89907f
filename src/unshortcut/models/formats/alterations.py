"""Making a stock architecture what its owner made of it, as far as the weights show that.

People replace the head, give the first convolution other channels, and prune or normalise weights.
"""

import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune

Weights = Mapping[str, Tensor]

# The end of a key that shows how a tensor is computed, and what makes a layer do so.
_RULES: dict[str, Any] = {
    r"(weight|bias)_mask": prune.identity,
    r"(weight)_g": nn.utils.weight_norm,
    r"(weight)_u": nn.utils.spectral_norm,
    r"parametrizations\.(weight)\.original0": parametrizations.weight_norm,
    r"parametrizations\.(weight)\.0\._u": parametrizations.spectral_norm,
}
_COMPUTED_KEY = re.compile(r"(weight|bias)_(?:orig|v)$|parametrizations\.(weight)\.original1?$")


def layers_in(weights: Weights) -> dict[str, Tensor]:
    """Each layer's path with its weight, or with a tensor of that shape where the weight is computed."""
    layers: dict[str, Tensor] = {}
    for key, value in weights.items():
        path, _, leaf = _COMPUTED_KEY.sub(lambda found: found[1] or found[2], key).rpartition(".")
        # Old spectral_norm also has a `weight_v`, which is a vector.
        if leaf == "weight" and value.ndim >= layers.get(path, value).ndim:
            layers[path] = value
    return layers


def count_outputs(weights: Weights, head: str) -> int | None:
    """The outputs of the last layer at `head`, or of the last one beside it."""
    for spot in filter(None, (head, head.rpartition(".")[0])):
        layers = _under(layers_in(weights), spot)
        if matrices := [layers[path] for path in _in_order(layers) if layers[path].ndim > 1]:
            return len(matrices[-1])
    return None


def alter(module: nn.Module, weights: Weights, heads: Sequence[str]) -> list[str]:
    """Change `module` in place to suit `weights`. Returns the heads in which an activation had to be guessed."""
    layers = layers_in(weights)
    _alter_stem(module, layers)
    guessed = [spot for head in heads if (spot := _alter_head(module, weights, layers, head))]
    parts = dict(module.named_modules())
    for key in weights:
        for ending, apply in _RULES.items():
            found = re.fullmatch(rf"(.+)\.{ending}", key)
            if found and found[2] in getattr(parts.get(found[1]), "_parameters", ()):
                with warnings.catch_warnings(action="ignore", category=FutureWarning):
                    apply(parts[found[1]], found[2])
    return guessed


def first_convolution(module: nn.Module) -> tuple[str, nn.Conv2d] | None:
    return next(((path, part) for path, part in module.named_modules() if isinstance(part, nn.Conv2d)), None)


def _alter_stem(module: nn.Module, layers: Weights) -> None:
    if (first := first_convolution(module)) is None or first[0] not in layers:
        return
    stem, theirs = first[1], layers[first[0]]
    if theirs.shape != stem.weight.shape and theirs[:, :1].shape == stem.weight[:, :1].shape:
        stem.in_channels = theirs.shape[1]
        stem.weight = nn.Parameter(stem.weight.new_empty(theirs.shape))
        stem.reset_parameters()


def _alter_head(module: nn.Module, weights: Weights, layers: Weights, head: str) -> str | None:
    ours, parent = layers_in(module.state_dict()), head.rpartition(".")[0]
    if head not in ours or ours[head].ndim != 2:
        return None

    def shapes(side: Weights, spot: str) -> dict[str, Any]:
        return {path: value.shape for path, value in _under(side, spot).items()}

    def neighbours(side: Weights) -> dict[str, Any]:
        return shapes({path: value for path, value in side.items() if not f"{path}.".startswith(f"{head}.")}, parent)

    is_nested = parent and isinstance(module.get_submodule(parent), nn.Sequential)
    spot = parent if is_nested and (neighbours(ours) != neighbours(layers) or not _under(layers, head)) else head
    theirs, replaced = _under(layers, spot), _under(ours, spot)
    if not theirs or shapes(layers, spot) == shapes(ours, spot) or any(each.ndim > 2 for each in theirs.values()):
        return None
    # A head for another width belongs to another architecture, and a lone vector to no layer that we can name.
    is_known = all(
        each.ndim == 2 or "running_mean" in _under(weights, f"{spot}.{path}") for path, each in theirs.items()
    )
    if not is_known or theirs[_in_order(theirs)[0]].shape[-1] != next(iter(replaced.values())).shape[-1]:
        return None
    stack = _stack(theirs, _under(weights, spot))
    module.set_submodule(spot, stack)
    return spot if any(isinstance(part, nn.ReLU) for part in stack.modules()) else None


def _stack(layers: Weights, weights: Weights) -> nn.Module:
    """Linear and BatchNorm layers under these paths, with a ReLU wherever the numbering leaves room for one."""
    if "" in layers:
        has_bias = "bias" in weights or "bias_orig" in weights
        shape = layers[""].shape
        return nn.Linear(shape[1], shape[0], has_bias) if len(shape) == 2 else nn.BatchNorm1d(shape[0])
    names = list(dict.fromkeys(path.partition(".")[0] for path in _in_order(layers)))
    parts: OrderedDict[str, nn.Module] = OrderedDict()
    is_due = False
    for name, before in zip(names, ["", *names], strict=False):
        part = _stack(_under(layers, name), _under(weights, name))
        is_adjacent = name.isdecimal() and before.isdecimal() and int(name) == int(before) + 1
        if is_due and not is_adjacent and (name.isdecimal() or not isinstance(part, nn.BatchNorm1d)):
            parts[f"relu_{name}"], is_due = nn.ReLU(), False
        parts[name], is_due = part, is_due or not isinstance(part, nn.BatchNorm1d)
    return nn.Sequential(parts)


def _under(tensors: Weights, path: str) -> dict[str, Tensor]:
    start = path.rstrip(".") + "."
    return {key[len(start) :]: value for key, value in tensors.items() if f"{key}.".startswith(start)}


def _in_order(layers: Weights) -> list[str]:
    """safetensors sorts keys as text, which puts layer 10 before layer 2."""
    return sorted(layers, key=lambda path: [int(part) if part.isdecimal() else 0 for part in path.split(".")])
