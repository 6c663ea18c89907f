from dataclasses import dataclass, replace

from unshortcut.algorithms.registry import method
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.short_training import Rounds, capped_rate, shrink_and_perturb, start_from
from unshortcut.options import bounded

LEAST_STEPS, RATE_FACTOR = 30, 4.0
# A run of few steps gains more from twice as many small ones.
FEW_STEPS, SMALL_BATCH, LARGE_BATCH = 80, 32, 64
# A head that is solved on few images is too sure of itself.
HEAD_SCALE = 0.5


@dataclass(frozen=True)
class RefitOptions:
    # By default a multiple of the recipe's rate, since a short run needs a high one.
    lr: float | None = bounded(None)
    # The first round's length, as a share of the recipe's.
    share: float = bounded(0.18, above=0)
    batch_size: int | None = bounded(None, least=2)
    # A round that misses the goal is followed by one twice as long.
    rounds: int = bounded(3, least=1)


@method("refit", needs=("retain", "every-class"), images=True, fresh=True)
def refit(job: Job, options: RefitOptions) -> Outcome:
    """The default for images: go back to the base, solve a head, and train briefly on the images that stay."""
    base = job.base()
    seen = options.share * job.recipe.epochs * len(job.retain)
    is_few = seen < FEW_STEPS * job.recipe.batch_size
    size = min(
        options.batch_size or min(job.recipe.batch_size, SMALL_BATCH if is_few else LARGE_BATCH), len(job.retain)
    )
    steps = max(round(seen / size), LEAST_STEPS)
    # A high rate wrecks a transformer's pretrained features, and a convolutional network needs it.
    pace = 1 if job.model.is_transformer else RATE_FACTOR * min(size / LARGE_BATCH, 1) ** 0.5
    network = start_from(base, job, 0.25 if job.model.is_transformer else 0.75, HEAD_SCALE) if base else job.network()
    usual = pace * job.recipe.rate_for(job.model)
    rate = (capped_rate(usual, network) if base else usual) if options.lr is None else options.lr
    rounds = Rounds(job, network, size, job.goal.check)
    for _ in range(options.rounds):
        if not base:
            shrink_and_perturb(job.model)
        check = rounds.run(rate, steps)
        if check.met and check.clean:
            break
        # Where the images are gone and only accuracy is lacking, a high rate is what stands in the way.
        rate, steps = rate / (2 if base or check.collapsed else 1), 2 * steps
    return replace(rounds.finish(), exact=base is not None)
