from dataclasses import dataclass, replace

import torch

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.removable import RemovableHead


@dataclass(frozen=True)
class SubtractOptions:
    """The result is retraining's, so there is nothing to choose."""


@method("subtract", "forget", needs=("sums",), images=True, retrains=True)
def subtract(job: Job, options: SubtractOptions) -> Outcome:
    """The default for a model from train --removable: take images or classes out of its head, exactly."""
    head, rows = job.removable_head, job.head_rows
    assert head is not None and rows is not None
    leaves = torch.isin(rows, job.to_forget.rows)
    images, staying = replace(job.to_forget, rows=rows[leaves]), rows[~leaves]
    left = head.minus(job.model, images, leaves.nonzero()[:, 0].numpy())
    if len(staying) < len(left.statistics.products) and (staying >= 0).all():
        # So few images are quickly read again, which leaves no rounding of the subtraction at all.
        left = RemovableHead.of(job.model, replace(images, rows=staying), left.entries)
    left.assign_head(job.model)
    details = {"subtracted": len(images), "remaining": len(staying)}
    return Outcome(Check(0, {}), details=details, removable_head=left, full_run="recipe")
