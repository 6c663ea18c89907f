"""Whether a model descends from some weights, and its architecture filled with them."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from unshortcut.models import computed
from unshortcut.models.classifier import load_weights
from unshortcut.models.initialisation import reinitialise
from unshortcut.models.pruning import prune_like

Weights = Mapping[str, Tensor]

# The cosine similarity of a weight matrix is near 1 with its ancestor, and near 0 with an unrelated one.
RELATED = 0.3
# The share of the body's matrix entries that must have an ancestor in the base.
INHERITED = 0.6
# Smaller tensors can be similar by chance.
_MIN_VALUES = 8


@dataclass(frozen=True)
class Descent:
    """The model's layers matched with a base's. The head is left out: it is always fitted anew."""

    theirs: Weights
    # For each of the model's keys, the base's: one, or three where the model fuses query, key and value.
    ancestors: dict[str, list[str]]
    inherited: Weights
    # The share of the body that resembles its ancestors.
    share: float
    # The mean cosine over the first quarter of the layers, which fine-tuning moves least.
    likeness: float
    is_same: bool

    @property
    def holds(self) -> bool:
        return self.share >= INHERITED

    @property
    def digest(self) -> str:
        """SHA-256 of the tensors that the model takes, whatever form the base came in."""
        digest = hashlib.sha256()
        for key in sorted(self.ancestors):
            for name in self.ancestors[key]:
                digest.update(self.theirs[name].contiguous().numpy().tobytes())
        return digest.hexdigest()

    @property
    def spare_matrices(self) -> list[Tensor]:
        """What the base has beyond the model's body. Its own head is among these."""
        used = {name for names in self.ancestors.values() for name in names}
        spare = (value for name, value in self.theirs.items() if name not in used and value.ndim > 1)
        return [value.flatten(1) for value in spare]

    def fill(self, module: nn.Module) -> nn.Module:
        """A copy of `module` with the base's weights, and a fixed random initialisation in its other layers."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            filled = reinitialise(computed.deep_copy(module, module).cpu())
        stored = filled.state_dict().keys()
        load_weights(filled, {key: value for key, value in self.inherited.items() if key in stored})
        for key in self.inherited.keys() - stored:
            path, _, name = key.rpartition(".")
            computed.write(filled.get_submodule(path), self.inherited[key], name)
        prune_like(filled, module)
        return filled


def trace_descent(module: nn.Module, head: Collection[nn.Module], base: Weights) -> Descent:
    ours = {key: value.cpu().float() for key, value in computed.plain_state(module).items()}
    theirs = _renamed({key: value.detach().cpu().float() for key, value in base.items()}, ours)
    heads = {path for path, part in module.named_modules() if part in head}
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in sorted(ours, key=lambda each: not each.endswith("weight")):
        if not key.endswith("num_batches_tracked"):
            layers[key.rpartition(".")[0]][key] = ours[key]
    ancestors: dict[str, list[str]] = {}
    for path in layers.keys() - heads:
        ancestors |= _layer_ancestors(layers[path], theirs)
    inherited = {key: _joined(names, theirs, ours[key]) for key, names in ancestors.items()}
    # Buffers such as index tables are the same in every model of an architecture, so they show nothing.
    matrices = [key for key, value in ours.items() if value.ndim > 1 and key.endswith("weight")]
    matrices = matrices or [key for key, value in ours.items() if value.ndim > 1]
    body = [key for key in matrices if key.rpartition(".")[0] not in heads]
    related = [key for key in body if key in inherited and is_related(inherited[key], ours[key])]
    early = [_cosine(inherited[key], ours[key]) if key in related else 0 for key in body[: len(body) // 4 + 1]]
    return Descent(
        theirs,
        ancestors,
        inherited,
        share=sum(ours[key].numel() for key in related) / max(sum(ours[key].numel() for key in body), 1),
        likeness=sum(early) / max(len(early), 1),
        is_same=all(any(torch.equal(ours[key], each) for each in _alike(key, inherited, theirs)) for key in matrices),
    )


def is_related(theirs: Tensor, ours: Tensor) -> bool:
    # Small tensors agree by chance more often.
    return _cosine(theirs, ours) > max(RELATED, min(4 / math.sqrt(ours.numel()), 0.9))


def _cosine(theirs: Tensor, ours: Tensor) -> float:
    return float(F.cosine_similarity(theirs.flatten(), ours.flatten(), dim=0))


def _alike(key: str, inherited: Weights, theirs: Weights) -> Collection[Tensor]:
    return [inherited[key]] if key in inherited else list(theirs.values())


def _renamed(theirs: Weights, ours: Weights) -> Weights:
    """The base's keys under the model's prefix, where either lies in a wrapper."""

    def prefixes(weights: Weights) -> list[str]:
        parts = max(weights, key=lambda key: weights[key].numel(), default="").split(".")
        return ["".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts))]

    def moved(old: str, new: str) -> Weights:
        return {new + key.removeprefix(old) if key.startswith(old) else f"?.{key}": theirs[key] for key in theirs}

    def shared(weights: Weights) -> int:
        return sum(key in ours and ours[key].shape == value.shape for key, value in weights.items())

    best = max((moved(*pair) for pair in product(prefixes(theirs), prefixes(ours))), key=shared)
    # A few names may agree by chance.
    return best if 2 * shared(best) >= len(ours) else theirs


def _layer_ancestors(layer: Weights, base: Weights) -> dict[str, list[str]]:
    """By name, or else by value, since libraries name layers differently."""
    found: dict[str, list[str]] = {}
    owners: list[str] = []
    for key, value in layer.items():
        leaf = key.rpartition(".")[2]
        # A bias or a running mean may have moved far, so it follows its layer's weight.
        names = [f"{owner}.{leaf}" for owner in owners] if value.ndim <= 1 else []
        if not names or not all(each in base for each in names):
            names = _ancestors(key, value, base)
            if not names and leaf == "weight":
                return {}
            owners = [each.rpartition(".")[0] for each in names]
        if names and _joined(names, base, value).shape == value.shape:
            found[key] = names
    return found


def _ancestors(key: str, value: Tensor, base: Weights) -> list[str]:
    named = [key] if key in base and _resized(base[key], value).shape == value.shape else []
    if named and (value.ndim <= 1 or not key.endswith("weight") or is_related(_resized(base[key], value), value)):
        return named
    for parts in ([value], value.chunk(3) if value.ndim == 2 else []) if value.numel() >= _MIN_VALUES else ():
        names = [_nearest(part, base) for part in parts]
        if names and all(names):
            return names
    # However far the layer has moved: the model and its retrained successor must start from the same weights.
    return named


def _nearest(value: Tensor, base: Weights) -> str:
    alike = {key: fitted for key, each in base.items() if (fitted := _resized(each, value)).shape == value.shape}
    key = min(alike, key=lambda each: float((alike[each] - value).norm()), default="")
    return key if key and is_related(alike[key], value) else ""


def _joined(names: list[str], base: Weights, ours: Tensor) -> Tensor:
    return torch.cat([base[name] for name in names]) if len(names) > 1 else _resized(base[names[0]], ours)


def _resized(theirs: Tensor, ours: Tensor) -> Tensor:
    """As timm fits a first convolution to grey pictures, and position embeddings to another image size."""
    if theirs.ndim == ours.ndim == 4 and (theirs.shape[1], ours.shape[1]) == (3, 1):
        return adapt_input_conv(1, theirs)
    if not (theirs.ndim == ours.ndim == 3 and theirs.shape[::2] == ours.shape[::2] and len(ours) == 1):
        return theirs
    for prefix in range(3):
        patches = [each.shape[1] - prefix for each in (theirs, ours)]
        if all(count > 1 and math.isqrt(count) ** 2 == count for count in patches):
            return resample_abs_pos_embed(theirs, [math.isqrt(patches[1])] * 2, num_prefix_tokens=prefix)
    return theirs
