"""Sharpness over many images, for CUPID's partition and for the audit's diagnosis."""

from functools import partial

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.network import map_images
from unshortcut.models.classifier import Classifier
from unshortcut.numerics.sharpness import exact_sharpness, fast_sharpness

RADIUS = 1e-3
# Small batches keep each layer's patches in the processor's cache.
_CPU_BATCH = 8


def sharpness(model: Classifier, images: Images, radius: float = RADIUS, *, exact: bool = False) -> Tensor:
    """One float64 value per image, computed in float32 without autocast."""

    def measure(batch: Images, exact: bool) -> Tensor:
        form = exact_sharpness if exact else fast_sharpness
        parts = batch.chunks(_CPU_BATCH) if model.device.type == "cpu" and not exact else [batch]
        values = [
            form(lambda inputs: model(inputs).logits, model.parameters(), part.inputs(), part.targets, radius)
            for part in parts
        ]
        return torch.cat(values)

    if not exact:
        # The fast form misses layers that it does not know. Where those matter, the exact form is used.
        ours, true = measure(images[:2], exact=False)[0], measure(images[:1], exact=True)[0]
        exact = not torch.isclose(ours, true, rtol=0.25, atol=0)
    return map_images(images, partial(measure, exact=exact), "Measuring sharpness")
