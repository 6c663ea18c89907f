"""Grad-CAM: where in an image a logit finds its evidence.

    map = ReLU(sum_k mean(d logit / d A_k) * A_k)

A is the last spatial activation that the logits depend on, found by running the model. In a ViT with a
class token the last block's patch outputs have no gradient, so that is the input of its last attention.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut.models.classifier import Classifier

# A class token, a distillation token and registers.
MAX_PREFIX_TOKENS = 8
_BATCH = 8

# A module and which of its calls, since hand-written models reuse one activation or pooling layer.
Site = tuple[nn.Module, int]


@torch.enable_grad()
def grad_cam(model: Classifier, inputs: Tensor, targets: Tensor) -> Tensor | None:
    """One (h, w) map per image for its target logit, on the CPU, or None if the model has no spatial map.

    Maps are not rescaled per image, which would make a near-zero map look like strong evidence.
    """
    site = _last_spatial_site(model, inputs[:1]) if inputs.ndim == 4 else None
    if site is None:
        return None
    maps = []
    for batch, wanted in zip(inputs.split(_BATCH), targets.to(inputs.device).split(_BATCH), strict=True):
        logits, outputs = _run(model, batch, [site[0]])
        (gradient,) = torch.autograd.grad(logits.gather(1, wanted[:, None]).sum(), outputs[site])
        activation, slope = (_as_map(each, model, batch) for each in (outputs[site].detach(), gradient))
        assert activation is not None and slope is not None
        maps.append((slope.mean((2, 3), keepdim=True) * activation).sum(1).relu())
    return torch.cat(maps).cpu()


def _last_spatial_site(model: Classifier, image: Tensor) -> Site | None:
    # Attention holds tensors that only look like maps, such as (images, heads, tokens, tokens).
    attention = (module for module in model.module.modules() if "Attention" in type(module).__name__)
    inner = {part for module in attention for child in module.children() for part in child.modules()}
    logits, outputs = _run(model, image, (module for module in model.calls if module not in inner))
    for site, output in reversed(outputs.items()):
        if _as_map(output, model, image) is None:
            continue
        (gradient,) = torch.autograd.grad(logits.square().sum(), output, retain_graph=True, materialize_grads=True)
        slope = _as_map(gradient, model, image)
        if slope is not None and slope.any():
            return site
    return None


def _run(model: Classifier, inputs: Tensor, modules: Iterable[nn.Module]) -> tuple[Tensor, dict[Site, Tensor]]:
    """The logits, and what `modules` returned, in the order in which they finished."""
    outputs: dict[Site, Tensor] = {}
    calls: dict[nn.Module, int] = defaultdict(int)

    def keep(module: nn.Module, _: Any, output: Any) -> None:
        calls[module] += 1
        if isinstance(output, Tensor) and output.requires_grad and output.shape[:1] == inputs.shape[:1]:
            outputs[module, calls[module]] = output

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(keep))
        return model(inputs).logits, outputs


def _as_map(tensor: Tensor, model: Classifier, inputs: Tensor) -> Tensor | None:
    """`tensor` as (images, channels, h, w), if it is a grid of the image's proportions in any usual layout."""
    height, width = inputs.shape[-2:]
    layouts = [tensor, tensor.permute(0, 3, 1, 2)] if tensor.ndim == 4 else []
    if tensor.ndim == 3 and tensor.shape[2] > 1:
        tokens = tensor.shape[1] - getattr(model.module, "num_prefix_tokens", 0)
        rows = math.isqrt(max(tokens, 0) * height // width)
        columns = round(rows * width / height)
        if rows * columns and 0 <= tokens - rows * columns <= MAX_PREFIX_TOKENS:
            layouts = [tensor[:, -rows * columns :].mT.unflatten(2, (rows, columns))]
    for layout in layouts:
        rows, columns = layout.shape[2:]
        # Strides round each side by less than one cell.
        if min(rows, columns) > 1 and abs(rows * width - columns * height) < max(height, width):
            return layout
    return None
