"""Random starting weights that depend on a module's architecture alone, and not on the file that it came in."""

from typing import Any

import timm
from torch import nn

from unshortcut.models.classifier import Classifier, load_weights
from unshortcut.models.fresh import reinitialise
from unshortcut.models.pruning import prune_like


def untrained(model: Classifier) -> Classifier:
    """From torch's global generator. A library's own initialisation is used where it builds these very layers."""
    twin, fresh = _twin(model.module, model.output_count), reinitialise(model.module)
    if twin is not None and _shapes(twin) == _shapes(fresh):
        load_weights(fresh, twin.state_dict())
        prune_like(fresh, model.module)
    return Classifier(fresh, model.example)


def _twin(module: Any, outputs: int) -> nn.Module | None:
    library = type(module).__module__.partition(".")[0]
    if library == "timm" and (name := getattr(module, "pretrained_cfg", {}).get("architecture")):
        return timm.create_model(name, num_classes=outputs)
    return type(module)(module.config) if library == "transformers" else None


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
