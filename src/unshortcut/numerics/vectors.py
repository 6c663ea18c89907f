"""Lists of tensors, one per parameter, treated as one long vector."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    return torch.stack([(a * b).sum().double() for a, b in zip(left, right, strict=True)]).sum()


def top_share(scores: Sequence[Tensor], share: float) -> list[Tensor]:
    """Mark the ceil(share * n) highest of all n scores. Ties go to the earlier entry."""
    flat = torch.cat([score.flatten() for score in scores])
    count = math.ceil(share * len(flat))
    threshold = flat.cpu().kthvalue(len(flat) - count + 1).values.item() if count else math.inf
    chosen = flat > threshold
    chosen[(flat == threshold).nonzero()[: count - int(chosen.sum()), 0]] = True
    parts = chosen.split([score.numel() for score in scores])
    # In the scores' memory layout, so that masking a gradient is one linear pass.
    return [
        torch.empty_like(score, dtype=torch.bool).copy_(part.view(score.shape))
        for score, part in zip(scores, parts, strict=True)
    ]
