"""How well a score finds a class's images among others, at few false alarms."""

import torch
from torch import Tensor

FALSE_ALARM_RATE = 0.02
# The partial AUC averages over every false-alarm rate up to this, which varies less than any one of them.
MAX_FALSE_ALARM_RATE = 0.10
RESAMPLES = 200


def found(of_class: Tensor, of_others: Tensor) -> Tensor:
    """For each image of the class, the share of tries that find it. Scores are (tries, images)."""
    thresholds = of_others.double().quantile(1 - FALSE_ALARM_RATE, dim=1, keepdim=True)
    return (of_class > thresholds).double().mean(0)


def partial_auc(of_class: Tensor, of_others: Tensor) -> Tensor:
    """In percent of the largest possible, averaged over tries: as observed, then for each resampling."""
    class_weights, other_weights = resamplings(of_class.shape[1], 0), resamplings(of_others.shape[1], 1)
    total = torch.zeros(RESAMPLES + 1, dtype=torch.float64)
    for ours, theirs in zip(of_class, of_others, strict=True):
        ranked, order = theirs.sort()
        below = torch.nn.functional.pad(other_weights[:, order].cumsum(1), (1, 0))
        # A tie is a false alarm, so a constant score finds nothing.
        false_alarms = 1 - below[:, torch.searchsorted(ranked, ours.contiguous())]
        total += ((1 - false_alarms / MAX_FALSE_ALARM_RATE).clamp(0, 1) * class_weights).sum(1)
    return 100 * total / len(of_class)


def resamplings(count: int, seed: int) -> Tensor:
    """Rows of weights that sum to 1: equal ones, then bootstrap draws. Models share them, so their figures pair up."""
    picks = torch.randint(count, (RESAMPLES, count), generator=torch.Generator().manual_seed(seed))
    drawn = torch.zeros(RESAMPLES, count, dtype=torch.float64).scatter_add_(1, picks, torch.ones_like(picks).double())
    return torch.cat([torch.ones(1, count), drawn]) / count
