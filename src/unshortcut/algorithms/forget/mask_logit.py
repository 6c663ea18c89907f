from dataclasses import dataclass

from unshortcut.algorithms.registry import method
from unshortcut.caveats import caveat
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import choose
from unshortcut.options import bounded

ONLY_HIDES = caveat("control-only-hides")


@dataclass(frozen=True)
class MaskOptions:
    amount: float = bounded(100.0)


@method("mask-logit", "forget", needs=("head-bias",), multi_label=True)
def mask_logit(job: Job, options: MaskOptions) -> Outcome:
    """The control: lower the class's bias. It hides the class and removes nothing."""
    job.notes.add(ONLY_HIDES, "mask-logit is a control: the model stops naming the class, and still knows it.")
    return choose(job, job.predict_by_head, [{}], lambda: job.model.linear_head.lower(job.classes, options.amount))
