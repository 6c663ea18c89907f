from dataclasses import dataclass

from unshortcut.algorithms.registry import method
from unshortcut.caveats import caveat
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import choose
from unshortcut.options import bounded

# The method runs only where outputs alone are to be protected.
HEAD_ROW_CLEARED = caveat("head-row-cleared")


@dataclass(frozen=True)
class SilenceOptions:
    # How far under the threshold the label's logit then lies.
    margin: float = bounded(12.0, above=0)


@method("silence", "forget", needs=("head-bias",), multi_label=True, strict=True)
def silence(job: Job, options: SilenceOptions) -> Outcome:
    """For multi-label models: clear the label's row of the head, so that its output ignores the image."""
    head = job.model.linear_head

    def clear() -> None:
        weight, bias = head.weight.detach().clone(), head.bias.detach().clone()
        weight[job.forgotten], bias[job.forgotten] = 0, -options.margin
        head.assign(weight, bias)

    job.notes.add(
        HEAD_ROW_CLEARED,
        "Only the head was changed. Someone who holds the weights can fit the label again on the features.",
    )
    return choose(job, job.predict_by_head, [{}], clear)
