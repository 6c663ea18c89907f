from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.cues import Shuffler
from unshortcut.datasets.groups import balancing_weights, deal, group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.groups import GroupGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import Predict
from unshortcut.engine.selection import FITTED_IMAGES, Setting, best_of, cross_validate, first_near_best, given_or, grid
from unshortcut.numerics.linear_models import invariant_logistic, worst_group_logistic
from unshortcut.options import bounded
from unshortcut.progress import track

COPIED_IMAGES = 2000
# The copies' share of the loss.
COPY_WEIGHT = 0.3
FOLDS = 3


@dataclass(frozen=True)
class ReweightOptions:
    # Whether the layers below the head go back to the base's weights. By default they do where the base is known.
    rewind: bool = True
    # The strength of the L2 penalty.
    penalty: float | None = bounded(None)
    # As for `rebalance`. Unless it is given, groups keep equal weights where validation is too small to choose it.
    caution: float | None = bounded(None)
    # Whether the head also learns from copies that contradict the cues, where any are known.
    copies: bool | None = None


class _Lessons(NamedTuple):
    """The first images have a copy each."""

    features: Tensor
    labels: Tensor
    groups: Tensor
    copied: Tensor

    def fit(self, taken: Tensor, class_count: int, penalty: float, copies: bool) -> tuple[Tensor, Tensor]:
        features, labels, weights = self.features[taken], self.labels[taken], balancing_weights(self.groups[taken])
        paired = taken[: len(self.copied)].nonzero()[:, 0] if copies else torch.zeros(0, dtype=torch.long)
        if len(paired):
            features, labels = torch.cat([features, self.copied[paired]]), torch.cat([labels, self.labels[paired]])
            weights = torch.cat([(1 - COPY_WEIGHT) * weights, COPY_WEIGHT * balancing_weights(self.labels[paired])])
        return invariant_logistic(
            features, labels, weights, self.features[paired] - self.copied[paired], class_count, penalty
        )


@method("reweight", "debias", needs=("attributes", "head-bias", "every-class"))
def reweight(job: Job, options: ReweightOptions) -> Outcome:
    """Go back to the base's features, which never learned the shortcut, and fit a head on balanced train groups."""
    assert isinstance(job.goal, GroupGoal)
    base = job.frozen_base() if options.rewind else None
    if base:
        job.model.restore(base.model.snapshot())
    body, head = base or job.original, job.model.linear_head
    images = job.train.sample_evenly(group_ids(job.train, job.attributes), FITTED_IMAGES, job.generator)
    features, groups = body.outputs(images).features, group_ids(images, job.attributes)
    copied, has_copies = features[:0], bool(job.cues) and options.copies is not False
    if has_copies:
        shuffler = Shuffler(job.cues, job.train)
        copies = replace(images, edit=lambda inputs, rows: shuffler.contradicted(inputs, replace(images, rows=rows)))
        copied = body.outputs(copies[:COPIED_IMAGES]).features
    lessons = _Lessons(features, images.labels, groups, copied)

    @torch.no_grad()
    def predict(scored: Images) -> Tensor:
        return head(body.outputs(scored).features)

    penalties, class_count = given_or(options.penalty, 0.3, 0.03, 0.003), job.model.class_count
    if options.caution is not None or not (job.goal.wanted or has_copies):
        settings, heads, checks = grid(penalty=penalties, caution=given_or(options.caution, 0, 2)), [], []
        for setting in track(settings, "Trying settings"):
            heads.append(worst_group_logistic(features, images.labels, groups, class_count, **setting))
            head.assign(*heads[-1])
            checks.append(job.goal.check(predict))
        outcome = best_of(settings, checks)
        head.assign(*heads[settings.index(outcome.chosen)])
    else:
        # The few conflicting validation images are an unbiased test only if they choose nothing.
        settings = grid(penalty=penalties, copies=given_or(options.copies, True, False) if has_copies else [False])
        chosen = _cross_validated(lessons, settings, deal(images, groups, job.generator)[0] % FOLDS, class_count)

        def fit(train: Images, columns: list[str]) -> Predict:
            grouped, taken = lessons._replace(groups=group_ids(images, columns)), torch.isin(images.rows, train.rows)
            head.assign(*grouped.fit(taken, class_count, chosen["penalty"], chosen["copies"] and bool(columns)))
            return predict

        outcome = Outcome(cross_validate(job, fit, is_unseen=base is not None), chosen)
    outcome.details = {"rewound": base is not None}
    return outcome


def _cross_validated(lessons: _Lessons, settings: list[Setting], folds: Tensor, class_count: int) -> Setting:
    """The first setting whose mean accuracy over the train groups is about the best."""
    if len(settings) == 1 or not folds.any():
        return settings[0]
    # A group of one or two images says little.
    weights, scores = balancing_weights(lessons.groups) * lessons.groups.bincount()[lessons.groups].clamp(max=5), []
    for setting in track(settings, "Trying settings"):
        hits = torch.zeros_like(weights)
        for fold in folds.unique():
            weight, bias = lessons.fit(folds != fold, class_count, **setting)
            hits += (folds == fold) & ((lessons.features @ weight.T + bias).argmax(1) == lessons.labels)
        scores.append(100 * (hits @ weights / weights.sum()).item())
    return first_near_best(settings, scores)
