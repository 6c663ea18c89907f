from dataclasses import dataclass

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import cross_fit, given_or, grid
from unshortcut.numerics.linear_models import worst_group_logistic
from unshortcut.options import bounded


@dataclass(frozen=True)
class RebalanceOptions:
    # The strength of the L2 penalty.
    penalty: float | None = bounded(None)
    # A group of n images counts as having a loss higher by caution / sqrt(n), since small groups overfit.
    caution: float | None = bounded(None)


@method("rebalance", "debias", needs=("head-bias", "every-class"))
def rebalance(job: Job, options: RebalanceOptions) -> Outcome:
    """Refit the head on all validation images, with more weight on whichever groups do worst."""

    def fit(images: Images, penalty: float, caution: float) -> None:
        features, groups = job.original.outputs(images).features, group_ids(images, job.attributes)
        weight, bias = worst_group_logistic(features, images.labels, groups, job.model.class_count, penalty, caution)
        job.model.linear_head.assign(weight, bias)

    settings = grid(
        penalty=given_or(options.penalty, 0.003, 0.03, 0.1, 0.3), caution=given_or(options.caution, 0, 2, 4)
    )
    return cross_fit(job, job.predict_by_head, settings, fit)
