from dataclasses import dataclass

import torch

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel
from unshortcut.engine.selection import FITTED_IMAGES, best_of, given_or, grid
from unshortcut.numerics.linear_models import worst_group_logistic
from unshortcut.options import bounded
from unshortcut.progress import track


@dataclass(frozen=True)
class ReweightOptions:
    # Whether the layers below the head go back to the base's weights. By default they do where the base is known.
    rewind: bool = True
    # As for `rebalance`.
    penalty: float | None = bounded(None)
    caution: float | None = bounded(None)


@method("reweight", "debias", needs=("attributes", "head-bias", "every-class"))
def reweight(job: Job, options: ReweightOptions) -> Outcome:
    """Go back to the base's features, which never learned the shortcut, and fit a head on balanced train groups."""
    base = job.base() if options.rewind else None
    if base:
        job.model.restore(base.snapshot())
    body = FrozenModel(base, fast=True) if base else job.original
    head = job.model.linear_head
    images = job.train.sample_evenly(group_ids(job.train, job.attributes), FITTED_IMAGES, job.generator)
    features, groups = body.outputs(images).features, group_ids(images, job.attributes)

    @torch.no_grad()
    def predict(scored: Images) -> torch.Tensor:
        return head(body.outputs(scored).features)

    settings = grid(penalty=given_or(options.penalty, 0.003, 0.03, 0.3), caution=given_or(options.caution, 0, 2))
    heads, checks = [], []
    for setting in track(settings, "Trying settings"):
        heads.append(worst_group_logistic(features, images.labels, groups, job.model.class_count, **setting))
        head.assign(*heads[-1])
        checks.append(job.goal.check(predict))
    outcome = best_of(settings, checks)
    head.assign(*heads[settings.index(outcome.chosen)])
    outcome.details = {"rewound": base is not None}
    return outcome
