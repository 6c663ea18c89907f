"""How well a score tells two sets of images apart."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MIN_STANDARD_ERRORS = 4.0


class Split(NamedTuple):
    """The shares of the two sets whose score is above the threshold."""

    threshold: float
    inside: float
    outside: float
    # The standard error of their difference, if the sets were alike.
    error: float

    def is_wider_than(self, gap: float) -> bool:
        return self.inside - self.outside >= max(gap, MIN_STANDARD_ERRORS * self.error)


def split_at(threshold: float, inside: Tensor, outside: Tensor) -> Split:
    hits = [(scores > threshold).float() for scores in (inside, outside)]
    share = torch.cat(hits).mean().item()
    error = math.sqrt(share * (1 - share) * (1 / len(inside) + 1 / len(outside)))
    return Split(threshold, hits[0].mean().item(), hits[1].mean().item(), error)


def best_split(inside: Tensor, outside: Tensor, caution: float = 1.0) -> Split:
    """The threshold that finds most of `inside`, where each share of `outside` costs `caution` times as much."""
    values = torch.cat([inside, outside]).double().unique()
    cuts = (values[1:] + values[:-1]) / 2 if len(values) > 1 else values
    above = [
        1 - torch.searchsorted(each.double().sort()[0], cuts, right=True) / len(each) for each in (inside, outside)
    ]
    merit = above[0] - caution * above[1]
    # The middle of the nearly best cuts is steadier than the very best.
    near = cuts[merit >= merit.max() - 0.01]
    return split_at(near[(near - (near[0] + near[-1]) / 2).abs().argmin()].item(), inside, outside)


def spread(scores: Tensor) -> float:
    """A standard deviation that outliers do not move."""
    return 1.4826 * (scores - scores.median()).abs().median().item()
