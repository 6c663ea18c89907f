"""A teacher for unlabelled images: frozen features under a head that is balanced over the groups."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.validation import ENOUGH_IMAGES
from unshortcut.numerics.linear_models import balanced_logistic

# The head is fitted on this many train images, or on `ENOUGH_IMAGES` for each group if that is more.
HEAD_IMAGES = 1000


@dataclass(frozen=True)
class Teacher:
    # Their rows follow DATA's, so a selection of them can hold train rows too. Their labels mean nothing.
    unlabelled: Images
    # For any rows, on the CPU, each computed once.
    features: Callable[[Images], Tensor]
    # Whether its features owe nothing to DATA's labels.
    is_generic: bool
    # None where the base stands in.
    name: str | None

    def logits(self, train: Images, among: Images, columns: list[str], class_count: int) -> Tensor:
        """For the unlabelled images, from a head on `among`, which is `train` or a part of it."""
        groups = group_ids(train, columns)
        count = max(HEAD_IMAGES, ENOUGH_IMAGES * len(groups.unique()))
        # One sample for every part, so that cross-validation needs no more features.
        images = train.sample_evenly(groups, count, torch.Generator().manual_seed(0))
        images = images[torch.isin(images.rows, among.rows)]
        head = balanced_logistic(self.features(images), images.labels, group_ids(images, columns), class_count)
        return F.linear(self.features(self.unlabelled), *head)
