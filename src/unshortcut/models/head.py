"""A model's last linear map, seen as one weight matrix even where two heads are averaged."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Head:
    """logits = features @ weight.T + bias, with the layers' inputs side by side as the features."""

    layers: tuple[nn.Linear, ...]

    @property
    def has_bias(self) -> bool:
        return all(layer.bias is not None for layer in self.layers)

    @property
    def weight(self) -> Tensor:
        return torch.cat([layer.weight for layer in self.layers], dim=1) / len(self.layers)

    @property
    def bias(self) -> Tensor:
        if not self.has_bias:
            return self.layers[0].weight.new_zeros(self.layers[0].out_features)
        return torch.stack([layer.bias for layer in self.layers]).mean(0)

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.to(features).T + self.bias.to(features)

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        """Write the map back. A head without a bias takes only the weight."""
        parts = weight.split([layer.in_features for layer in self.layers], dim=1)
        for layer, part in zip(self.layers, parts, strict=True):
            layer.weight.copy_(part * len(self.layers))
            if layer.bias is not None:
                layer.bias.copy_(bias)

    def lower(self, classes: list[int], amount: float) -> None:
        bias = self.bias.detach().clone()
        bias[classes] -= amount
        self.assign(self.weight, bias)
