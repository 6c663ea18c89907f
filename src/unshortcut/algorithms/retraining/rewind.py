"""Our method for weights that ship. docs/rewind.md gives its reasons and limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.fresh_start import FreshStartJudge, matched_rate
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Network, divergence
from unshortcut.engine.short_training import Rounds, capped_rate, shrink_and_perturb, start_from
from unshortcut.models.classifier import reinitialise
from unshortcut.models.retiring import retire
from unshortcut.options import bounded

LEAST_STEPS, ENOUGH_STEPS = 30, 56
# The first round sees at most this many images, or pixels if that is more, so its time levels off as DATA grows.
MOST_IMAGES, MOST_PIXELS = 1800, 5e6
# Retraining keeps none of it, and makes up for that with its many steps. With more, the result is more accurate than a
# retrained model, and attacks also find more of the class than in that one.
KEPT_FUNCTION = 0.25
# Under a head that is already sure, few images pull at the features. Under a faint one all do, as in retraining.
HEAD_SCALE = 0.1
LAYERS_FROM_BASE = 0.75
NOISE_SPEED_UP = 1.5
TEMPERATURE, TEACHER_WEIGHT = 2.0, 0.7
# Points of accuracy below the original's at which no further round is worth its time.
CLOSE_FROM_BASE, CLOSE_FROM_NOISE = 8.0, 3.0


@dataclass(frozen=True)
class RewindOptions:
    # By default the recipe's rate, raised as far as the run is shorter than training was.
    lr: float | None = bounded(None)
    # The first round's images, as a share of those that the recipe goes through.
    share: float = bounded(0.16, above=0)
    batch_size: int | None = bounded(None, least=2)
    # The share of the layers that train. By default 0.75 from a base, and 1 without one.
    layers: float | None = bounded(None, above=0, most=1)
    # Without a base, the share of each weight that is kept. The rest is noise.
    keep: float = bounded(0.0, most=1)
    # A round that leaves the other classes behind is followed by one twice as long.
    rounds: int = bounded(3, least=1)


@method("rewind", "forget", needs=("retain", "every-class"), fresh=True)
def rewind(job: Job, options: RewindOptions) -> Outcome:
    """The default for weights: go back to the base, and briefly relearn the classes that stay."""
    judge, base = FreshStartJudge(job), job.base()
    recipe = replace(job.recipe, pretrained=base is not None)
    if base:
        network = start_from(base, job, options.layers or LAYERS_FROM_BASE, HEAD_SCALE, KEPT_FUNCTION)
    else:
        _disturb(job, options.keep)
        network = Network(job.model, options.layers or 1.0)
    size, steps = _first_round(job, options)
    usual = NOISE_SPEED_UP * recipe.rate_for(job.model)
    usual = capped_rate(matched_rate(job, recipe, steps), network) if base else usual
    rate = usual if options.lr is None else options.lr
    loss = network.cross_entropy if base else _distillation(job, network)
    rounds = Rounds(job, network, size, judge.check, loss)
    for _ in range(options.rounds):
        check = rounds.run(rate, steps)
        if check.met and judge.shortfall(check) <= (CLOSE_FROM_BASE if base else CLOSE_FROM_NOISE):
            break
        rate, steps = rate / 2, 2 * steps
    if base:
        job.notes.add("The base may know the class from its own training. So would a model retrained without it.")
    else:
        job.notes.add(
            "No base is known, so the weights started from noise and the original taught the classes that stay. "
            "If the model was fine-tuned, name its base with --base: that is faster, more accurate and exact."
        )
    details = {"start": "base" if base else "noise", "judged_on": judge.judged_on}
    # Kept weights may keep the class, and only an audit can say.
    access: Literal["outputs", "weights"] = "weights" if base or not options.keep else "outputs"
    return replace(rounds.finish(), details=details, exact=base is not None, access=access)


def _first_round(job: Job, options: RewindOptions) -> tuple[int, int]:
    """The batch size and the number of steps."""
    most = max(MOST_IMAGES, MOST_PIXELS / job.model.example[0, 0].numel()) if job.model.example.ndim == 4 else torch.inf
    images = min(options.share * job.recipe.epochs * len(job.retain), most * options.share / RewindOptions.share)
    # Large batches waste less time on the optimizer, if there are still enough of them.
    size = options.batch_size or job.recipe.batch_size // (1 if images >= ENOUGH_STEPS * job.recipe.batch_size else 2)
    size = max(min(size, len(job.retain)), 2)
    return size, max(round(images / size), LEAST_STEPS)


def _disturb(job: Job, keep: float) -> None:
    if keep:
        shrink_and_perturb(job.model, keep)
    else:
        job.model.restore(reinitialise(job.model.module).state_dict())
        if job.model.head and job.model.head.has_bias:
            # A short run may not push a random row below the others.
            retire(job.model.linear_head, job.gone)


def _distillation(job: Job, network: Network) -> Callable[[Images], Tensor]:
    """The teacher sees no image of the class, and its output for the class is not read."""

    def loss(batch: Images) -> Tensor:
        logits = network.logits(batch)
        teacher, student = (each[:, job.remaining] / TEMPERATURE for each in (job.original(batch).logits, logits))
        taught = TEMPERATURE**2 * divergence(teacher, student)
        return TEACHER_WEIGHT * taught + (1 - TEACHER_WEIGHT) * F.cross_entropy(logits, batch.targets, reduction="none")

    return loss
