"""Groups for `debias` where nobody named any: clusters of early features, and the choice among candidates."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.groups import balancing_weights, conflicts, deal, group_ids
from unshortcut.datasets.images import Images
from unshortcut.discovery.scene import Scene
from unshortcut.engine.goals.groups import is_telling, lags
from unshortcut.engine.selection import FITTED_IMAGES, first_near_best
from unshortcut.numerics.clusters import k_means
from unshortcut.numerics.linear_models import balanced_logistic, standardised

CLUSTERS = 4


@dataclass(frozen=True)
class Trial:
    """One candidate's columns, and what speaks for them. Accuracies are percentages on its conflicting images."""

    columns: list[str]
    conflicting: int
    # The original's, on the val images alone. None if there are none.
    original_accuracy: float | None
    # A head's, cross-validated. None if the original does as well on these images as on the others.
    without_groups: float | None = None
    with_groups: float | None = None

    @property
    def described(self) -> dict[str, Any]:
        return asdict(self)


def clusters(scene: Scene, images: Images) -> Tensor:
    """A number for each image, from the statistics of its early features: its colours, contrast and texture."""
    return k_means(standardised(scene.textures(images)[:, 0]), CLUSTERS, scene.generator)


def fails_on(scene: Scene, columns: Sequence[str]) -> bool:
    """Whether the model is wrong on enough of these columns' conflicting val images for a repair to show on them."""
    rare = scene.val[conflicts(scene.train, scene.val, columns)]
    return bool(len(rare)) and is_telling(scene.logits(rare).argmax(1) == rare.labels)


def choose_groups(scene: Scene, candidates: Sequence[list[str]]) -> tuple[list[str] | None, list[Trial]]:
    """The columns to balance over, or None if a head does clearly better without. Earlier candidates win ties.

    A candidate counts only if the model lags on its conflicting val images: most classes are rare in some cluster.
    """
    train, val = scene.train.sample_evenly(scene.train.labels, FITTED_IMAGES, scene.generator), scene.val
    images, right = train + val, scene.logits(val).argmax(1) == val.labels
    folds = torch.cat([deal(train, train.labels, scene.generator)[0] % 3, torch.full((len(val),), -1)])
    # Without a base, the features have learned the train images, and so only val can score.
    is_scored = (folds < 0) | (scene.onlooker is not scene.model)
    trials, lagging, hits = [], dict[tuple[str, ...], Tensor](), dict[tuple[str, ...], Tensor]()

    def accuracy(columns: Sequence[str], among: Tensor) -> float:
        if tuple(columns) not in hits:
            hits[tuple(columns)] = _held_out_hits(scene, images, group_ids(images, columns), folds)
        return 100 * (hits[tuple(columns)] @ among.double() / among.sum()).item()

    for columns in candidates:
        rare = conflicts(scene.train, images, columns) & is_scored
        in_val = rare[len(train) :]
        trial = Trial(columns, int(rare.sum()), 100 * right[in_val].double().mean().item() if in_val.any() else None)
        if lags(right, in_val):
            trial = replace(trial, without_groups=accuracy([], rare), with_groups=accuracy(columns, rare))
            lagging[tuple(columns)] = rare
        trials.append(trial)
    if not lagging:
        return None, trials
    # Each candidate flatters its own conflicting images, so all share one score: the mean of their balanced accuracies.
    weights = torch.stack([balancing_weights(2 * images.labels + each) for each in lagging.values()]).sum(0) * is_scored
    order = [*lagging, ()]
    return list(first_near_best(order, [accuracy(columns, weights) for columns in order])) or None, trials


def _held_out_hits(scene: Scene, images: Images, groups: Tensor, folds: Tensor) -> Tensor:
    """Whether a head that is balanced over `groups` is right on each image, unseen. Fold -1 is never learned."""
    features, labels, hits = scene.features(images), images.labels, torch.zeros(len(images), dtype=torch.float64)
    for fold in folds.unique():
        taken, scored = (folds != fold) & (folds >= 0), folds == fold
        head = balanced_logistic(features[taken], labels[taken], groups[taken], scene.model.class_count)
        hits[scored] = (F.linear(features[scored], *head).argmax(1) == labels[scored]).double()
    return hits
