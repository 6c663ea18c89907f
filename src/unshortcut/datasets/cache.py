"""A bounded store of one tensor per image: activations or outputs."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

CACHE_BYTES = 2**30


class RowCache:
    """Keeps what it computes until it is full, and recomputes the rest on demand.

    Nothing is evicted: passes over the data are cyclic, so eviction would turn every hit into a miss.
    """

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self._free = limit
        self._kept: dict[Hashable, Tensor] = {}

    def fetch(self, keys: Sequence[Hashable], compute: Callable[[list[int]], Sequence[Tensor] | Tensor]) -> Tensor:
        """Stack the tensors for `keys`. `compute` gets the positions of those that are not kept."""
        missing = {key: position for position, key in enumerate(keys) if key not in self._kept}
        fresh = dict(zip(missing, compute(list(missing.values())), strict=True)) if missing else {}
        for key, tensor in fresh.items():
            if tensor.nbytes <= self._free:
                self._free -= tensor.nbytes
                # A view would keep its whole batch alive, beyond the limit.
                self._kept[key] = tensor.clone()
        return torch.stack([fresh[key] if key in fresh else self._kept[key] for key in keys])
