"""How well a score separates two sets of images: partial AUC for classes, and membership inference."""

import math

import numpy as np
import torch
from torch import Tensor

from unshortcut.metrics.estimates import Estimate, Z, percentage

FALSE_ALARM_RATE = 0.02
# The partial AUC averages over every false-alarm rate up to this, which varies less than any one of them.
MAX_FALSE_ALARM_RATE = 0.10
RESAMPLES = 200
FOLDS = 5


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


def matching_weights(member_groups: np.ndarray, other_groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights that give both sides the members' mix of groups. Otherwise an attack would detect the group."""
    size = max(member_groups.max(initial=0), other_groups.max(initial=0)) + 1
    members, others = (np.bincount(groups, minlength=size) for groups in (member_groups, other_groups))
    return (others > 0)[member_groups].astype(float), (members / np.maximum(others, 1))[other_groups]


def auc(members: np.ndarray, others: np.ndarray, weights: tuple[np.ndarray, np.ndarray]) -> Estimate | None:
    """The chance that a member outscores a non-member, ties counting half, with Hanley and McNeil's interval."""
    from sklearn.metrics import roc_auc_score

    if not all(side.sum() for side in weights):
        return None
    scores = np.concatenate([members, others])
    area = float(roc_auc_score(np.arange(len(scores)) < len(members), scores, sample_weight=np.concatenate(weights)))
    m, n = (side.sum() ** 2 / (side**2).sum() for side in weights)
    terms = area * (1 - area) + (m - 1) * (area / (2 - area) - area**2) + (n - 1) * (2 * area**2 / (1 + area) - area**2)
    half = Z * math.sqrt(max(terms, 0) / (m * n))
    return Estimate(area, max(area - half, 0), min(area + half, 1))


def attacker_auc(members: np.ndarray, others: np.ndarray, weights: tuple[np.ndarray, np.ndarray]) -> Estimate | None:
    """The AUC of a cross-validated logistic regression on a few signals per image."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold

    members, others = members[weights[0] > 0], others[weights[1] > 0]
    weights = (weights[0][weights[0] > 0], weights[1][weights[1] > 0])
    if min(len(members), len(others)) < FOLDS:
        return None
    signals = np.concatenate([members, others])
    signals = (signals - signals.mean(0)) / (signals.std(0) + 1e-12)
    is_member = np.arange(len(signals)) < len(members)
    balanced = np.concatenate([side / side.sum() * len(signals) / 2 for side in weights])
    scores = np.empty(len(signals))
    for fitted, scored in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(signals, is_member):
        attacker = LogisticRegression().fit(signals[fitted], is_member[fitted], balanced[fitted])
        scores[scored] = attacker.decision_function(signals[scored])
    return auc(scores[is_member], scores[~is_member], weights)


def member_rate(retained: np.ndarray, unseen: np.ndarray, forgotten: np.ndarray) -> Estimate | None:
    """The share of forgotten images that an SVM on output entropy takes for members."""
    from sklearn.svm import SVC

    size = min(len(retained), len(unseen), 1000)
    if size < FOLDS or not len(forgotten):
        return None
    sides = [np.random.default_rng(0).permutation(side)[:size] for side in (retained, unseen)]
    attacker = SVC(C=3).fit(np.concatenate(sides)[:, None], np.arange(2 * size) < size)
    return percentage(attacker.predict(forgotten[:, None]))


def chance_error(weights: tuple[np.ndarray, np.ndarray]) -> float:
    """The standard error of the AUC when members and non-members do not differ."""
    if not all(side.sum() for side in weights):
        return math.inf
    m, n = (side.sum() ** 2 / (side**2).sum() for side in weights)
    return math.sqrt((m + n + 1) / (12 * m * n))


def upper_limit(others: np.ndarray, weights: np.ndarray, false_positives: float) -> float:
    """The lowest of these scores that no more than this share of them exceed."""
    order = np.argsort(-others)
    return float(others[order][np.searchsorted(np.cumsum(weights[order]) / weights.sum(), false_positives, "right")])


def chance_of_tail(found: int, members: int, above: int, others: int) -> float:
    """The chance that `found` members or more outscore all but `above` non-members, when the two do not differ."""
    from scipy.stats import hypergeom

    return float(hypergeom.sf(found - 1, members + others, members, found + above))
