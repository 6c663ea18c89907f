from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method, offered_by
from unshortcut.datasets.cues import Shuffler, sent
from unshortcut.datasets.groups import group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.fine_tuning import restart
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, batch_mean
from unshortcut.engine.search import StepOptions, tune
from unshortcut.options import bounded

# By default it goes through train this many times, within these numbers of steps.
EPOCHS, LEAST_STEPS, MOST_STEPS = 2, 150, 1000
# A model that had an exact cue to go by may have to learn its class from nothing.
LEAST_STEPS_IF_EXACT = 300
# As multiples of the usual first rate. Each is tried only if the one before was not shown to work.
RATE_SCALES = (3.0, 15.0, 0.5)


@dataclass(frozen=True)
class TransplantOptions(StepOptions):
    trials: int = bounded(2, least=1, most=len(RATE_SCALES))
    # The weight of the true label beside the original's output.
    label_weight: float = bounded(0.5)


@method("transplant", "debias", needs=("cue",))
def transplant(job: Job, options: TransplantOptions) -> Outcome:
    """Deal the cues out anew among the images of every class, and train on those."""
    # Concepts are large and cut out roughly. A model learns them better from its base, and beside unedited images.
    has_concepts, train = any(cue.name == "concept" for cue in job.cues), job.train
    base = job.frozen_base() if has_concepts and {"head-bias", "every-class"} <= offered_by(job) else None
    if base:
        restart(job, base, train, [])
    network, start = job.network(options.layers), job.model.snapshot()
    shuffler, draws = Shuffler(job.cues, train), torch.zeros(train.total_rows, dtype=torch.long)
    # What the original says of an image rests on its style and its surroundings, whichever they are.
    has_teacher = all(cue.is_exact for cue in job.cues)

    def loss(batch: Images) -> Tensor:
        inputs = shuffler.shuffled(batch, draws[batch.rows])
        if has_concepts:
            inputs = inputs.where(sent(draws[batch.rows] % 3 > 0, inputs).view(-1, 1, 1, 1), batch.inputs())
        logits = job.model(inputs, fast=True).logits
        fit = F.cross_entropy(logits, batch.targets, reduction="none")
        if not has_teacher:
            return fit
        taught = batch.task.divergence(job.original(batch).logits, logits) + options.label_weight * fit
        return taught.where(sent(~shuffler.has_cue(batch), fit), (1 + options.label_weight) * fit)

    def descent() -> Iterator[Gradient]:
        # The few images that conflict with the bias by nature are the best lessons, but too few to be half of them.
        groups, sizes = group_ids(train, job.attributes), train.labels.bincount()[train.labels]
        odds = (sizes / groups.bincount()[groups]).sqrt().clamp(max=4)
        odds /= train.labels.bincount(odds)[train.labels]
        while True:
            batch = train[torch.multinomial(odds, min(options.batch_size, len(train)), generator=job.generator)]
            draws[batch.rows] = torch.randint(2**30, (len(batch),), generator=job.generator)
            yield network.gradient(batch_mean(batch, loss))

    least = LEAST_STEPS_IF_EXACT if any(cue.is_exact for cue in job.cues) else LEAST_STEPS
    steps = options.steps or min(max(EPOCHS * len(train) // options.batch_size, least), MOST_STEPS)
    tried, search = [], []
    for scale in RATE_SCALES[: options.trials if options.lr is None else 1]:
        job.model.restore(start)
        once = replace(options, steps=steps, trials=1)
        outcome = tune(job, network, descent, once, repairs=True, schedule="cosine", rate_scale=scale)
        tried.append((outcome, job.model.snapshot()))
        search += outcome.search
        if outcome.check.finished:
            break
    outcome, weights = max(tried, key=lambda each: each[0].check.rank)
    job.model.restore(weights)
    return replace(outcome, search=search, details={"cues": [cue.described for cue in job.cues], "rewound": bool(base)})
