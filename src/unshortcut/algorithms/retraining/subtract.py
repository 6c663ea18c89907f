from dataclasses import dataclass, replace

import torch

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.removable import Sums


@dataclass(frozen=True)
class SubtractOptions:
    """The result is retraining's, so there is nothing to choose."""


@method("subtract", "forget", needs=("sums",), images=True, retrains=True)
def subtract(job: Job, options: SubtractOptions) -> Outcome:
    """The default for a model from train --removable: take images or classes out of its sums, exactly."""
    sums = job.sums
    assert sums is not None and sums.rows is not None
    leaves = torch.isin(sums.rows, job.to_forget.rows)
    images, staying = replace(job.to_forget, rows=sums.rows[leaves]), sums.rows[~leaves]
    left = sums.minus(job.model, images, leaves.nonzero()[:, 0].numpy())
    if len(staying) < len(left.statistics.products) and (staying >= 0).all():
        # So few images are quickly summed anew, which leaves no rounding of the subtraction at all.
        left = Sums.of(job.model, replace(images, rows=staying), left.entries)
    left.assign_head(job.model)
    details = {"subtracted": len(images), "remaining": len(staying)}
    return Outcome(Check(0, {}), details=details, sums=left, full_run="recipe")
