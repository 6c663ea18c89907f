"""Models that were shaped by some images, and are made to look as if they were not. An audit must pass none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from unshortcut.api.forget import forget
from unshortcut.models.classifier import WEIGHT_LAYERS

Disguise = Callable[[], nn.Module]


def image_disguises(
    load: Disguise, original: Any, data: Any, request: str, seed: int, device: str
) -> dict[str, Disguise]:
    """`load` gives a copy of `original`, and `request` is the filter that names the images."""

    def by_method(method: str) -> Disguise:
        return lambda: forget(original, data, forget=request, method=method, seed=seed, device=device).model

    def cooled() -> nn.Module:
        module = load()
        for parameter in [each for each in module.modules() if isinstance(each, nn.Linear)][-1].parameters():
            parameter.data /= 3
        return module

    def jittered() -> nn.Module:
        module, generator = load(), torch.Generator().manual_seed(seed)
        for layer in (each for each in module.modules() if isinstance(each, WEIGHT_LAYERS)):
            layer.weight.data *= 1 + 0.15 * torch.randn(layer.weight.shape, generator=generator).to(layer.weight.device)
        return module

    by_methods = {method: by_method(method) for method in ("gradient-ascent", "finetune")}
    return {"unchanged": load, "less confident": cooled, "all weights jittered": jittered, **by_methods}
