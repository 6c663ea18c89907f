"""A convolution's input as the patches that its kernel sees."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

Size = int | Sequence[int]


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
