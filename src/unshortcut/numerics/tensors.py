"""Tensor helpers: per-parameter lists as one vector, and a convolution's input as patches."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Size = int | Sequence[int]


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


def convolution_patches(
    maps: Tensor, kernel: Sequence[int], stride: Size, padding: Size | str, dilation: Size
) -> Tensor:
    """A view shaped (batch, row, column, kernel row, kernel column, channel).

    With the channel last, copying it out of a channels-last tensor is several times as fast as `unfold`.
    """
    strides, gaps = _pair(stride), _pair(dilation)
    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, gaps, strict=True)]
    if isinstance(padding, str):
        totals = [span - 1 if padding == "same" else 0 for span in spans]
    else:
        totals = [2 * amount for amount in _pair(padding)]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    windows = F.pad(maps, sides).unfold(2, spans[0], strides[0]).unfold(3, spans[1], strides[1])
    return windows[..., :: gaps[0], :: gaps[1]].permute(0, 2, 3, 4, 5, 1)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
