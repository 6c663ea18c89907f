"""CUPID's sharpness: how much an image's loss rises after a step of length `radius` up its own gradient.

    omega = l(theta + radius * g / |g|) - l(theta),   g = grad l(theta)

The loss is softplus(m), with m the log-odds against the label. m has the loss's gradient
direction, and unlike the loss it does not round to zero on confident images.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unshortcut.numerics.tensors import convolution_patches, dot

Forward = Callable[[Tensor], Tensor]


def exact_sharpness(
    forward: Forward, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor, radius: float
) -> Tensor:
    """The definition, one image at a time. The parameters get their own bits back."""
    saved = [parameter.detach().clone() for parameter in parameters]
    rises = []
    for image, label in zip(inputs.split(1), labels.split(1), strict=True):
        odds = _log_odds_against(forward(image), label)
        direction = torch.autograd.grad(odds, parameters, materialize_grads=True)
        norm = dot(direction, direction).sqrt().item()
        with torch.no_grad():
            torch._foreach_add_(list(parameters), list(direction), alpha=radius / norm if norm else 0)
            rises.append(_loss(_log_odds_against(forward(image), label)) - _loss(odds) if norm else odds * 0)
            torch._foreach_copy_(list(parameters), saved)
    return torch.cat(rises)


def fast_sharpness(
    forward: Forward, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor, radius: float
) -> Tensor:
    """One backward pass for the batch, taking m as linear over the step: m rises by radius * |grad m|.

    The norms cover linear, convolutional and normalisation layers that have the batch first.
    """
    inputs = inputs.clone().requires_grad_()
    with _GradientNorms(parameters, len(inputs)) as norms:
        logits = forward(inputs)
    odds = _log_odds_against(logits, labels)
    torch.autograd.grad(odds.sum(), inputs)
    odds = odds.detach()
    return _loss(odds + radius * norms.squares.sqrt()) - _loss(odds)


def _log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.double()
    rivals = logits.scatter(1, labels[:, None], -torch.inf)
    return rivals.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def _loss(odds: Tensor) -> Tensor:
    return torch.logaddexp(odds, torch.zeros_like(odds))


_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    F.conv2d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    F.batch_norm: ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    F.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
    F.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
}


class _GradientNorms(TorchFunctionMode):
    """Adds up each image's squared gradient norm from layers' inputs and output gradients.

    It watches functions, since libraries subclass the modules and fold activations into them.
    """

    def __init__(self, parameters: Sequence[Tensor], batch_size: int) -> None:
        super().__init__()
        self._size = batch_size
        self.squares = torch.zeros(batch_size, dtype=torch.float64, device=parameters[0].device)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _ARGUMENTS and output.requires_grad and len(output) % self._size == 0:
            call = dict(zip(_ARGUMENTS[func], args, strict=False)) | (kwargs or {})
            output.register_hook(partial(self._add_layer, func, call))
        return output

    @torch.no_grad()
    def _add_layer(self, func: Callable[..., Any], call: dict[str, Any], gradient: Tensor) -> None:
        channels_first = func not in (F.linear, F.layer_norm)

        def by_position(values: Tensor) -> Tensor:
            values = values.movedim(1, -1) if channels_first else values
            return values.reshape(self._size, -1, values.shape[-1])

        outputs = by_position(gradient)
        if call.get("bias") is not None:
            self.squares += outputs.sum(1).square().sum(1)
        if func is F.linear:
            self.squares += _outer_product_squares(by_position(call["input"]), outputs)
        elif func is F.conv2d:
            self.squares += _convolution_squares(call, outputs)
        elif call.get("weight") is not None:
            normalised = func(**call | {"weight": None, "bias": None})
            self.squares += by_position(normalised * gradient).sum(1).square().sum(1)


def _convolution_squares(call: dict[str, Any], outputs: Tensor) -> Tensor:
    patches = convolution_patches(
        call["input"],
        call["weight"].shape[2:],
        call.get("stride", 1),
        call.get("padding", 0),
        call.get("dilation", 1),
    )
    count, positions, groups = len(outputs), outputs.shape[1], call.get("groups", 1)
    patches = patches.unflatten(-1, (groups, -1)).movedim(-2, 1).reshape(count * groups, positions, -1)
    outputs = outputs.unflatten(-1, (groups, -1)).movedim(-2, 1).reshape(count * groups, positions, -1)
    return _outer_product_squares(patches, outputs).view(count, groups).sum(1)


def _outer_product_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    """|outputs^T inputs|^2 per image, directly or through Gram matrices, whichever is less work."""
    positions, width_in, width_out = inputs.shape[1], inputs.shape[2], outputs.shape[2]
    if positions * (width_in + width_out) < width_in * width_out:
        return ((inputs @ inputs.mT) * (outputs @ outputs.mT)).sum((1, 2))
    return (outputs.mT @ inputs).square().sum((1, 2))
