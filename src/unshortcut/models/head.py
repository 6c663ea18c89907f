"""A model's last linear map, seen as one weight matrix with a row for each class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unshortcut.models import computed
from unshortcut.models.pruning import mask_like


@dataclass(frozen=True)
class Head:
    """logits = features @ weight.T + bias, with the layers' inputs side by side as the features.

    Two layers are averaged. A single output z stands for two classes with the logits [0, z].
    """

    layers: tuple[nn.Linear, ...]
    # What the module multiplies the layers' result by: one over its temperature.
    scale: float = 1.0
    # Whether it was pruned without a mask, and so must keep its number of zeros.
    is_sparse: bool = False

    @property
    def has_bias(self) -> bool:
        return all(layer.bias is not None for layer in self.layers)

    @property
    def weight(self) -> Tensor:
        return self._by_class(torch.cat([computed.read(layer) for layer in self.layers], dim=1) / len(self.layers))

    @property
    def bias(self) -> Tensor:
        if not self.has_bias:
            return self.weight.new_zeros(len(self.weight))
        return self._by_class(torch.stack([computed.read(layer, "bias") for layer in self.layers]).mean(0))

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.to(features).T + self.bias.to(features)

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        """Write the map back. A head without a bias takes only the weight."""
        parts = self._by_output(weight).split([layer.in_features for layer in self.layers], dim=1)
        for layer, part in zip(self.layers, parts, strict=True):
            kept = mask_like((layer.weight != 0).to(part), part) if self.is_sparse else 1
            factor = computed.write(layer, kept * part * len(self.layers))
            if layer.bias is not None:
                computed.write(layer, factor * self._by_output(bias), "bias")

    def lower(self, classes: list[int], amount: float) -> None:
        bias = self.bias.detach().clone()
        bias[classes] -= amount
        self.assign(self.weight, bias)

    def _by_class(self, rows: Tensor) -> Tensor:
        return self.scale * (torch.cat([torch.zeros_like(rows), rows]) if len(rows) == 1 else rows)

    def _by_output(self, rows: Tensor) -> Tensor:
        return (rows[1:] - rows[:1] if self.layers[0].out_features == 1 else rows) / self.scale


@torch.no_grad()
def retire(head: Head, classes: Sequence[int]) -> None:
    """Silence classes by giving each the mean of the other rows. A mean of logits never beats their maximum."""
    weight, bias, forgotten = head.weight.clone(), head.bias.clone(), list(classes)
    remaining = [index for index in range(len(weight)) if index not in forgotten]
    weight[forgotten], bias[forgotten] = weight[remaining].mean(0), bias[remaining].mean() - 1
    head.assign(weight, bias)
