"""The teacher of `debias --unlabelled`: a frozen network, of which only the features are used."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut import records
from unshortcut.caveats import Notes
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.feature_maps import PATCH_DEPTHS, FeatureMaps, as_grid
from unshortcut.models.formats.transformers import as_stored, from_pretrained
from unshortcut.models.hardware import has_bfloat16
from unshortcut.models.hub import HUB_ID, Address, without_scheme
from unshortcut.models.loading import ModelHints, ModelSource, load_model
from unshortcut.preprocessing import Preprocessing

DEFAULT_TEACHER = "facebook/dinov2-small"
# As --teacher: the base stands in.
NO_TEACHER = "none"
# DINOv2's patches would be too coarse on a smaller picture.
LEAST_SIDE = 112


@dataclass(frozen=True)
class Backbone:
    # A path, or a hub id at its commit. None for a module.
    name: str | None
    preprocessing: Preprocessing
    # From a batch of inputs.
    features: Callable[[Tensor], Tensor]
    maps: Callable[[Tensor], list[Tensor]]
    # Whether it was pretrained for other work. One with the student's classes may have learned DATA.
    is_generic: bool


def load_teacher(
    source: ModelSource, student: Preprocessing, class_count: int, device: torch.device, notes: Notes
) -> Backbone:
    """Any MODEL, or a transformers model without a head. One that says nothing of its inputs gets the student's."""
    address, config = _config_of(source)
    if "model_type" not in config:
        stored = load_model(source, ModelHints(), notes)
        preprocessing = stored.preprocessing or student
        example = torch.randn(2, *preprocessing.input_size, generator=torch.Generator().manual_seed(0))
        model = Classifier(stored.module, example.to(device))
        readers = partial(_before_head, model), FeatureMaps(model, PATCH_DEPTHS)
        return Backbone(address, preprocessing, *readers, model.class_count != class_count)
    assert address
    module, missing = from_pretrained("AutoModel", address)
    if lacking := [key for key in missing if "pooler" not in key]:
        raise InputError(f"The teacher {address} has no weights for {lacking[0]}. Name a pretrained model.")
    preprocessing = as_stored(module, notes, address).preprocessing or student
    if config["model_type"].startswith("dinov2"):
        # It takes any size, so it sees the student's crop at about the student's size.
        side = module.config.patch_size * round(max(*student.input_size[1:], LEAST_SIDE) / module.config.patch_size)
        preprocessing = replace(student, input_size=(3, side, side), mean=preprocessing.mean, std=preprocessing.std)
    module = getattr(module, "vision_model", module).float().to(device).eval()
    is_generic = len(config.get("id2label", ())) != class_count
    return Backbone(address, preprocessing, partial(_pooled, module), partial(_last_map, module), is_generic)


def _config_of(source: ModelSource) -> tuple[str | None, dict[str, Any]]:
    if not isinstance(source, str | os.PathLike):
        return None, {}
    if (path := Path(source).expanduser()).exists():
        return str(path.absolute()), records.read_json(file) if (file := path / "config.json").is_file() else {}
    if not HUB_ID.fullmatch(name := without_scheme(str(source))):
        raise InputError(f"The teacher {source} does not exist. Name a model folder, a hub id, or none.")
    try:
        address = Address.parse(name).pinned("config.json")
        return str(address), records.read_json(address.file("config.json") or Path())
    except InputError as error:
        raise InputError(f"Cannot open the teacher {source}: {error}.") from error


def _before_head(model: Classifier, inputs: Tensor) -> Tensor:
    outputs = model(inputs, fast=True)
    return outputs.features if model.head else outputs.logits


def _pooled(module: nn.Module, inputs: Tensor) -> Tensor:
    """The first token beside the mean of the others, or the mean of the last feature map."""
    hidden = _hidden(module, inputs)
    return hidden.mean((2, 3)) if hidden.ndim == 4 else torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)


def _last_map(module: nn.Module, inputs: Tensor) -> list[Tensor]:
    hidden = _hidden(module, inputs)
    grid = hidden if hidden.ndim == 4 else as_grid(module, hidden, inputs)
    return [] if grid is None else [grid]


@torch.no_grad()
def _hidden(module: nn.Module, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=has_bfloat16(inputs.device)):
        return module(pixel_values=inputs).last_hidden_state.float()
