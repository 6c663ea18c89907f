"""Our method for weights that ship. By default it is called `rewind` for a class, and `refit` for images.

Fine-tuning spreads a class or an image through every layer, so no edit of the last layers can remove it.
"""

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.restart import Restart, RestartOptions

NAMES = ("rewind", "refit")


def rewind(job: Job, options: RestartOptions) -> Outcome:
    """The default, as rewind or refit: go back to the base, and relearn what stays until accuracy is back."""
    return Restart(job, options).run()


for name in NAMES:
    method(name, "forget", needs=("retain", "every-class"), multi_label=True, images=True, retrains=True, strict=True)(
        rewind
    )
