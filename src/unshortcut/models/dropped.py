"""Taking outputs out of a model, and putting them back as outputs that are never predicted.

Every verb works on the whole model, so a Dataset's numbered labels keep their meaning after a drop.
"""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut.errors import InputError
from unshortcut.models import computed
from unshortcut.models.classifier import Classifier
from unshortcut.models.formats.checkpoint import CheckpointFormat
from unshortcut.models.formats.timm import TimmFormat
from unshortcut.models.formats.transformers import TransformersFormat
from unshortcut.models.stored import Format, StoredModel

# How far the logit of an output that was put back trails the mean of the others.
TRAILS_BY = 20.0


def require_droppable(stored: StoredModel, model: Classifier, outputs: Collection[int]) -> None:
    if model.class_count - len(outputs) < 2:
        raise InputError("--drop-output would leave the model fewer than two outputs. Leave the flag out.")
    is_known = type(stored.format) in (Format, TimmFormat, TransformersFormat, CheckpointFormat)
    if not (is_known and model.head) or any(map(computed.is_computed, model.linear_head.layers)):
        raise InputError("--drop-output needs a model that ends in a plain linear layer. Leave the flag out.")
    trial = model.copy()
    _change_rows(trial, lambda rows, _: rows[len(outputs) :])
    try:
        Classifier(trial.module, trial.example)
    except InputError as error:
        raise InputError("--drop-output cannot be used: the model's code fixes its number of outputs.") from error


def without_outputs(stored: StoredModel, model: Classifier, names: list[str], outputs: Collection[int]) -> StoredModel:
    """Changes the module in place. The later outputs move up."""
    kept = [index for index in range(len(names)) if index not in outputs]
    _change_rows(model, lambda rows, _: rows[kept])
    if isinstance(form := stored.format, CheckpointFormat):
        stored = replace(stored, format=replace(form, outputs=[form.outputs[index] for index in kept]))
    return _named(stored, [names[index] for index in kept], kept)


def with_outputs(stored: StoredModel, model: Classifier, names: list[str], outputs: Collection[int]) -> StoredModel:
    """Changes the module in place. `names` and `outputs` are those of the whole model."""
    kept = [index for index in range(len(names)) if index not in outputs]

    def fill(rows: Tensor, is_bias: bool) -> Tensor:
        # A mean never beats the largest, so this serves a head without a bias too.
        whole = (rows.mean(0) - TRAILS_BY * is_bias).expand(len(names), *rows.shape[1:]).clone()
        whole[kept] = rows
        return whole

    _change_rows(model, fill)
    if isinstance(form := stored.format, CheckpointFormat):
        places = dict(zip(kept, form.outputs, strict=True))
        stored = replace(stored, format=replace(form, outputs=[places.get(index) for index in range(len(names))]))
    return _named(stored, names, None)


@torch.no_grad()
def _change_rows(model: Classifier, change: Callable[[Tensor, bool], Tensor]) -> None:
    for layer in model.linear_head.layers:
        layer.weight = nn.Parameter(change(layer.weight, False).clone())
        if layer.bias is not None:
            layer.bias = nn.Parameter(change(layer.bias, True).clone())
        layer.out_features = len(layer.weight)


def _named(stored: StoredModel, names: list[str], kept: list[int] | None) -> StoredModel:
    """Tell the module, its config and its format of the outputs that it now has."""
    module: Any = stored.module
    for count in {"num_classes", "num_labels"} & vars(module).keys():
        setattr(module, count, len(names))
    if hasattr(getattr(module, "config", None), "id2label"):
        module.config.id2label = dict(enumerate(names))
        module.config.label2id = {name: index for index, name in enumerate(names)}
    for settings in {"pretrained_cfg", "default_cfg"} & vars(module).keys():
        setattr(module, settings, _timm_settings(getattr(module, settings), names, kept))
    form = stored.format
    if isinstance(form, TimmFormat):
        form = copy(form)
        form.config = _timm_settings(form.config | {"label_names": names}, names, kept)
    elif isinstance(form, CheckpointFormat):
        form = replace(form, names=names)
    return replace(stored, format=form, names=names)


def _timm_settings(settings: dict[str, Any], names: list[str], kept: list[int] | None) -> dict[str, Any]:
    changes: dict[str, Any] = {"num_classes": len(names), "label_names": names}
    for nested in ("pretrained_cfg", "model_args"):
        changes[nested] = settings.get(nested) and _timm_settings(settings[nested], names, kept)
    descriptions = settings.get("label_descriptions")
    if isinstance(descriptions, dict):
        changes["label_descriptions"] = {name: text for name, text in descriptions.items() if name in names}
    elif descriptions:
        changes["label_descriptions"] = [descriptions[index] for index in kept] if kept else None
    return {key: changes.get(key, value) for key, value in settings.items()}
