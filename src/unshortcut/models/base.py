"""The base: the weights that a model was fine-tuned from."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download, metadata_load
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from unshortcut import records
from unshortcut.caveats import Notes
from unshortcut.errors import InputError, first_line
from unshortcut.models.classifier import load_weights, reinitialise
from unshortcut.models.formats.checkpoint_file import read_checkpoint
from unshortcut.models.loading import ModelSource
from unshortcut.models.stored import StoredModel

Weights = Mapping[str, Tensor]

# The cosine of a weight matrix with its ancestor is near 1, and with a stranger near 0.
RELATED = 0.3
# The share of a model's matrix entries that must have an ancestor in the base.
INHERITED = 0.6


def find_base(stored: StoredModel, given: ModelSource | None, notes: Notes) -> nn.Module | None:
    """The model's architecture with the base's weights, and fresh ones in layers that the base lacks.

    It holds no value of the model's own. A `given` base that will not do is an error, a guessed one a note.
    """
    source = given if given is not None else base_name(stored)
    if source is None:
        return None
    try:
        weights, names = _read(source, stored)
        if stored.names and names and set(stored.names) <= set(names):
            raise InputError("it was trained on the model's own classes, so it knows whatever the model knows")
        return _filled(stored.module, weights)
    except InputError as error:
        named = source if isinstance(source, str | os.PathLike) else "given"
        problem = f"The base {named} cannot be used: {str(error).rstrip('.')}."
        if given is not None:
            raise InputError(f"{problem} Name the weights that MODEL was fine-tuned from.") from error
        notes.add(f"{problem} If the model was fine-tuned from other weights, name them with --base.")
        return None


def base_name(stored: StoredModel) -> str | None:
    """The base that the model's record or config names."""
    if not (stored.record.get("recipe") or {}).get("pretrained", True):
        return None
    settings = getattr(stored.module, "pretrained_cfg", None) or {}
    of_module = f"{settings['architecture']}.{settings['tag']}" if {"architecture", "tag"} <= settings.keys() else None
    return stored.record.get("base") or stored.format.pretrained_name or of_module or _named_on_card(stored.module)


def _named_on_card(module: nn.Module) -> str | None:
    """transformers' Trainer names the base in the README that it saves beside the weights."""
    card = Path(getattr(module, "name_or_path", None) or "", "README.md")
    if not hasattr(module, "name_or_path") or not card.with_name("config.json").is_file() or not card.is_file():
        return None
    named = (metadata_load(card) or {}).get("base_model")
    return named if isinstance(named, str) else None


def _read(source: ModelSource, stored: StoredModel) -> tuple[Weights, list[str]]:
    """The base's tensors, and its class names if it states any."""
    if isinstance(source, nn.Module):
        return source.state_dict(), []
    path = Path(source).expanduser()
    if path.is_file():
        return read_checkpoint(path).weights, []
    if path.is_dir():
        files = [
            file for suffix in ("safetensors", "bin", "pt", "pth") for file in sorted(path.glob(f"[!.]*.{suffix}"))
        ]
        if not files:
            raise InputError("the folder holds no weights")
        config = records.read_json(path / "config.json") if (path / "config.json").exists() else {}
        names = config.get("label_names") or config.get("id2label") or []
        return read_checkpoint(files[0]).weights, list(names.values() if isinstance(names, dict) else names)
    name = str(source).removeprefix("hf-hub:")
    try:
        if timm.is_model(name):
            arguments: dict[str, Any] = getattr(stored.format, "config", {}).get("model_args") or {}
            return timm.create_model(name, pretrained=True, **arguments).state_dict(), []
        file = hf_hub_download(name, "model.safetensors")
    except Exception as error:  # The hub client's errors share no base class.
        raise InputError(f"it is no path here, and the hub did not serve it ({first_line(error)})") from error
    return read_checkpoint(Path(file)).weights, []


def _filled(module: nn.Module, base: Weights) -> nn.Module:
    ours = {key: value.cpu() for key, value in module.state_dict().items()}
    base = {key: value.cpu().float() for key, value in base.items()}
    found: dict[str, Tensor] = {}
    for owner in dict.fromkeys(key.rpartition(".")[0] for key in ours):
        found |= _inherited({key: value for key, value in ours.items() if key.rpartition(".")[0] == owner}, base)
    sizes = {key: value.numel() for key, value in ours.items() if value.ndim > 1}
    if sum(size for key, size in sizes.items() if key in found) < INHERITED * sum(sizes.values()):
        raise InputError("the model's weights do not descend from it")
    if all(key in found and torch.equal(found[key], ours[key].float()) for key in sizes):
        raise InputError("it is the model itself")
    filled = reinitialise(module)
    load_weights(filled, found)
    return filled


def _inherited(layer: Weights, base: Weights) -> dict[str, Tensor]:
    """The ancestors of one layer's tensors: by name, or else by value, since libraries name layers differently."""
    found: dict[str, Tensor] = {}
    owners: list[str] = []
    for key, value in layer.items():
        leaf = key.rpartition(".")[2]
        # A bias or a running mean may have moved far, so it follows its layer's weight.
        keys = [f"{owner}.{leaf}" for owner in owners] if value.ndim <= 1 and owners else []
        if not keys or not all(each in base for each in keys):
            keys = _ancestors(key, value.float(), base)
            if not keys and leaf == "weight":
                return {}
            owners = [each.rpartition(".")[0] for each in keys]
        if keys:
            tensor = torch.cat([base[each] for each in keys]) if len(keys) > 1 else _resized(base[keys[0]], value)
            found |= {key: tensor} if tensor.shape == value.shape else {}
    return found


def _ancestors(key: str, value: Tensor, base: Weights) -> list[str]:
    """The base's key for a tensor, or three where one library fuses the query, key and value."""
    if key in base and _resized(base[key], value).shape == value.shape:
        is_matrix = value.ndim > 1 and key.endswith("weight")
        return [key] if not is_matrix or _is_related(base[key], value) else []
    for parts in ([value], value.chunk(3) if value.ndim == 2 else []):
        keys = [_nearest(part, base) for part in parts]
        if keys and all(keys):
            return keys
    return []


def _nearest(value: Tensor, base: Weights) -> str:
    alike = {key: fitted for key, each in base.items() if (fitted := _resized(each, value)).shape == value.shape}
    key = min(alike, key=lambda each: float((alike[each] - value).norm()), default="")
    return key if key and _is_related(alike[key], value) else ""


def _is_related(theirs: Tensor, ours: Tensor) -> bool:
    # Small tensors agree by chance more often.
    least = max(RELATED, min(4 / math.sqrt(ours.numel()), 0.9))
    return bool(F.cosine_similarity(theirs.flatten(), ours.flatten(), dim=0) > least)


def _resized(theirs: Tensor, ours: Tensor) -> Tensor:
    """Position embeddings, fitted to another image size as timm fits them. Other tensors stay as they are."""
    if not (theirs.ndim == ours.ndim == 3 and theirs.shape[::2] == ours.shape[::2] and len(ours) == 1):
        return theirs
    for prefix in range(3):
        patches = [each.shape[1] - prefix for each in (theirs, ours)]
        if all(count > 1 and math.isqrt(count) ** 2 == count for count in patches):
            return resample_abs_pos_embed(theirs, [math.isqrt(patches[1])] * 2, num_prefix_tokens=prefix)
    return theirs
