from dataclasses import dataclass

import torch

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images, rank_within
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import cross_fit, given_or, grid
from unshortcut.numerics.linear_models import lasso_logistic, standardiser
from unshortcut.options import bounded

# Subsampling to a group of one or two images would leave nothing to fit.
MIN_SUBSAMPLE = 8


@dataclass(frozen=True)
class DfrOptions:
    # The inverse strength of the L1 penalty.
    c: float | None = bounded(None, above=0)
    fits: int = bounded(10, least=1)


@method("dfr", "debias", needs=("attributes", "head-bias", "every-class"))
def dfr(job: Job, options: DfrOptions) -> Outcome:
    """Refit the head on group-balanced validation images (Kirichenko et al., 2023)."""

    def fit(images: Images, c: float) -> None:
        features, groups = job.original.outputs(images).features, group_ids(images, job.attributes)
        mean, spread = standardiser(features)
        size = max(int(groups.bincount().min()), MIN_SUBSAMPLE)
        subsets = torch.stack(
            [(rank_within(groups, job.generator) < size).nonzero()[:, 0] for _ in range(options.fits)]
        )
        scaled = ((features - mean) / spread)[subsets]
        weights, biases = lasso_logistic(scaled, images.labels[subsets], job.model.class_count, c)
        weight = weights.mean(0) / spread
        job.model.linear_head.assign(weight, biases.mean(0) - weight @ mean)

    return cross_fit(job, job.predict_by_head, grid(c=given_or(options.c, 1.0, 0.3, 0.1, 0.03, 0.01)), fit, folds=2)
