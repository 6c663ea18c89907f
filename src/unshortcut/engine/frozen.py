"""The tensors that fine-tuning kept frozen. Retraining keeps them frozen too."""

from collections.abc import Collection

import torch

from unshortcut.engine.training import layer_depths
from unshortcut.models.classifier import Classifier


def frozen_tensors(original: Classifier, base: Classifier) -> list[str]:
    """The tensors below the head that training left as the base's, but for rounding to 16 bits."""
    ours, theirs = original.module.state_dict(keep_vars=True), base.module.state_dict()
    head = {id(each) for layer in original.output_layers for each in layer.parameters()}
    floats = {name: each for name, each in ours.items() if each.is_floating_point() and id(each) not in head}
    return [name for name, each in floats.items() if torch.allclose(each, theirs[name], rtol=2**-8, atol=1e-7)]


def unfrozen_share(model: Classifier, frozen: Collection[str]) -> float:
    """The share of the layers from the first that may train to the output."""
    depths = layer_depths(model)
    return 1 - min((depths[each] for each in _trainable(model, frozen)), default=1)


def trains_only_head(model: Classifier, frozen: Collection[str]) -> bool:
    if not model.head:
        return False
    return _trainable(model, frozen) <= {id(each) for layer in model.head.layers for each in layer.parameters()}


def _trainable(model: Classifier, frozen: Collection[str]) -> set[int]:
    return {id(each) for name, each in model.module.named_parameters() if name not in frozen and each.requires_grad}
