"""Switching off the feature units that specialise in a class.

Training only turns such a unit down. It then fires faintly, and for little but the class, which is all
that a probe on standardised features needs.
"""

import torch
from torch import Tensor, nn

from unshortcut.engine.network import Network
from unshortcut.models.head import Head

# With few classes, a class's share of the units would be most of them.
MAX_SHARE = 0.25
# Biases to try for a unit that is off, in largest features. One must outweigh the skip connection,
# which at a single position can be many times the pooled feature.
OFF_BIASES = (-2.0, -8.0, -32.0, -128.0)


def specialists(features: Tensor, others: Tensor, share: float) -> Tensor:
    """A mask of the units, at most `share` of all, where `features` stand out most above `others`."""
    excess = (features.mean(0) - others.mean(0)) / (others.std(0, correction=0) + 1e-6)
    return (excess > excess.quantile(1 - min(share, MAX_SHARE))) & (excess > 0)


@torch.no_grad()
def prune(network: Network, units: Tensor, activations: Tensor, features: Tensor) -> bool:
    """Switch off `units`, keep the logits of `features` as far as possible, and say whether it worked.

    That takes a ReLU after a layer with one bias per unit. `activations` serve to find out if there is one.
    """
    head = network.model.linear_head
    layers = [layer for layer in network.cut.later_modules() if layer not in head.layers and _feeds(layer, units)]
    if not layers or not units.any() or features.min() < 0:
        return False
    weight, bias = layers[-1].get_parameter("weight"), layers[-1].get_parameter("bias")
    before, saved = network.cut.after(activations).features, [weight.clone(), bias.clone()]
    largest, expected = torch.cat([features, before]).max(), before * ~units
    weight[units] = 0
    for off_bias in OFF_BIASES:
        bias[units] = off_bias * largest
        if torch.allclose(network.cut.after(activations).features, expected, atol=1e-4):
            hand_over(head, units, features)
            return True
    torch._foreach_copy_([weight, bias], saved)
    return False


def _feeds(layer: nn.Module, units: Tensor) -> bool:
    own = dict(layer.named_parameters(recurse=False))
    return {"weight", "bias"} <= own.keys() and own["bias"].shape == units.shape


def hand_over(head: Head, units: Tensor, features: Tensor) -> None:
    """Let the other units give what `units` gave to the logits, by ridge regression on `features`."""
    kept, lost = features * ~units, (features * units) @ head.weight.T
    kept_mean, lost_mean = (each.mean(0) * head.has_bias for each in (kept, lost))
    centred = kept - kept_mean
    # The dual form, since there are fewer images than units.
    kernel = centred @ centred.T
    kernel.diagonal().add_(kernel.trace() / (~units).sum() + 1e-12)
    change = (centred.T @ torch.linalg.solve(kernel, lost - lost_mean)).T
    head.assign(head.weight * ~units + change, head.bias + lost_mean - change @ kept_mean)
