"""Making a head's outputs silent without leaving a mark on them."""

from collections.abc import Sequence

import torch

from unshortcut.models.head import Head


@torch.no_grad()
def retire(head: Head, classes: Sequence[int]) -> None:
    """Give each class the mean of the other rows. A mean of logits never beats their maximum."""
    weight, bias, gone = head.weight.clone(), head.bias.clone(), list(classes)
    remaining = [index for index in range(len(weight)) if index not in gone]
    weight[gone], bias[gone] = weight[remaining].mean(0), bias[remaining].mean() - 1
    head.assign(weight, bias)
