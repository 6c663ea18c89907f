"""Our method for weights that ship, under its name for a class and its name for images."""

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.restart import Restart
from unshortcut.engine.rounds import RestartOptions


@method("rewind", "forget", needs=("retain", "every-class"), multi_label=True, fresh=True, strict=True)
def rewind(job: Job, options: RestartOptions) -> Outcome:
    """The default for a class: go back to the base, and relearn the other classes until accuracy is back."""
    return Restart(job, options).run()


@method("refit", needs=("retain", "every-class"), images=True, fresh=True, strict=True)
def refit(job: Job, options: RestartOptions) -> Outcome:
    """The default for images: go back to the base, and relearn the other images until accuracy is back."""
    return Restart(job, options).run()
