from dataclasses import dataclass

import torch

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import attribute_ids, balancing_weights, group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import cross_fit, given_or, grid
from unshortcut.numerics.projections import fit_eraser
from unshortcut.options import bounded


@dataclass(frozen=True)
class LeaceOptions:
    # How far the covariance is moved towards a sphere.
    shrinkage: float | None = bounded(None, most=1)


@method("leace", "debias", needs=("attributes", "head-bias"))
def leace(job: Job, options: LeaceOptions) -> Outcome:
    """Erase the attribute from the features, and fold the eraser into the head (Belrose et al., 2023)."""
    head = job.model.linear_head

    @torch.no_grad()
    def fit(images: Images, shrinkage: float) -> None:
        concepts = [attribute_ids(images, [column]) for column in job.attributes]
        # Where the attribute tracks the label, erasing it unweighted would erase the label too.
        weights = balancing_weights(group_ids(images, job.attributes))
        eraser = fit_eraser(job.original.outputs(images).features, concepts, weights, shrinkage)
        head.assign(*eraser.fold_into(head.weight.cpu().double(), head.bias.cpu().double()))

    return cross_fit(
        job, job.predict_by_head, grid(shrinkage=given_or(options.shrinkage, 0.01, 0.1, 0.5)), fit, folds=2
    )
