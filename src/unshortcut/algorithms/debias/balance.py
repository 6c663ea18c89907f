from dataclasses import dataclass, replace

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import attribute_ids, attribute_values
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel, Predict
from unshortcut.engine.removable import RemovableHead, assign_head
from unshortcut.engine.selection import cross_validate
from unshortcut.numerics.discriminant import SufficientStatistics


@dataclass(frozen=True)
class BalanceOptions:
    """The result is that of train --removable --balance, so there is nothing to choose."""


@method("balance", "debias", needs=("attributes", "sums"))
def balance(job: Job, options: BalanceOptions) -> Outcome:
    """For a removable model: sum each group apart and weigh all alike, so that no removal undoes it."""
    head, count = job.removable_head, job.model.class_count
    assert head is not None and job.head_rows is not None
    # In float32, as a subtraction reads them. The folds and the result share one pass.
    cached = FrozenModel(job.original.model, fast=False)

    def fit(train: Images, columns: list[str]) -> Predict:
        values, features = attribute_ids(train, columns), cached.outputs(train).features.cpu()
        groups = SufficientStatistics.of(features, values * count + train.labels, (int(values.max()) + 1) * count)
        assign_head(job.model, groups, balanced=True)
        return job.predict_by_head

    check = cross_validate(job, fit, is_unseen=not head.entries["is_core"].any())
    # Rows that were held out to judge it are in the head too.
    images = replace(job.train, rows=job.head_rows)
    head = RemovableHead.of(
        job.model, images, head.entries.assign(value=attribute_values(images, job.attributes)), cached
    )
    head.assign_head(job.model)
    return Outcome(check, removable_head=head, selected_on_val=True)
