"""Searching for a gradient method's learning rate and number of steps on validation data."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from unshortcut.caveats import caveat
from unshortcut.engine import ranks
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, Network
from unshortcut.engine.steps import Diverged, Schedule, Stepper
from unshortcut.errors import InputError
from unshortcut.models.batch_norm import batch_statistics
from unshortcut.options import bounded
from unshortcut.progress import track

Descent = Callable[[], Iterator[Gradient]]

DIVERGED = caveat("steps-diverged", "missed")
RATE_FACTOR = 3.0
# A run this short overshoots its stopping point.
FEW_STEPS = 8


@dataclass(frozen=True)
class StepOptions:
    """The options of every gradient method. The defaults give each the same search budget."""

    lr: float | None = bounded(None)
    steps: int | None = bounded(None, least=1)
    # Passes over the forget set: another way to give `steps`.
    epochs: float | None = bounded(None, above=0)
    batch_size: int = bounded(32, least=1)
    optimizer: Literal["adamw", "sgd", "plain"] = "adamw"
    weight_decay: float = bounded(0.0)
    # "train" normalises by each batch and lets it into the stored statistics, as most reference code does.
    batch_norm: Literal["frozen", "train"] = "frozen"
    # The share of the layers that train, counted from the output.
    layers: float = bounded(1.0, above=0, most=1)
    # How many depths `forget` may try while other classes suffer, each a quarter of the one before.
    depths: int = bounded(3, least=1)
    trials: int = bounded(3, least=1)
    max_steps: int = bounded(40, least=1)


@dataclass
class _Candidate:
    check: Check
    lr: float
    steps: int
    weights: dict[str, Tensor]


def search_depths(run: Callable[[Job, Any], Outcome], job: Job, options: StepOptions) -> Outcome:
    """Run a method as given, then on fewer and fewer layers, until it forgets without damage.

    All classes share the early layers, so that is where most damage is done.
    """
    is_pinned = options.lr is not None or options.steps or options.epochs
    if job.kind != "forget" or is_pinned:
        return run(job, options)
    search, results = [], []
    for depth in range(options.depths):
        layers = options.layers / 4**depth
        job.reset()
        outcome = run(job, replace(options, layers=layers))
        outcome.chosen["layers"] = layers
        search += [{"layers": layers} | trial for trial in outcome.search]
        results.append((outcome, job.model.snapshot()))
        if outcome.check.finished and outcome.check.clean:
            break
    outcome, weights = max(results, key=lambda result: result[0].check.rank)
    job.model.restore(weights)
    return replace(outcome, search=search)


def tune(
    job: Job,
    network: Network,
    descent: Descent,
    options: StepOptions,
    *,
    mask: Sequence[Tensor] | None = None,
    repairs: bool = False,
    schedule: Schedule = "constant",
    rate_scale: float = 1.0,
) -> Outcome:
    """Run `descent` at a few learning rates, and leave the best checkpoint in the model.

    A method that `repairs` trains on retain images too, so it goes on after damage shows.
    """
    start, random_state = job.model.snapshot(), job.generator.get_state()
    if options.batch_norm == "train":
        descent = partial(_in_train_mode, network, descent)
    fixed_steps = options.steps
    if options.epochs:
        fixed_steps = math.ceil(options.epochs * math.ceil(len(job.to_forget) / options.batch_size))
    rate = options.lr if options.lr is not None else rate_scale * _first_rate(job, options)
    too_low = too_high = 0.0
    best: _Candidate | None = None
    search: list[dict[str, Any]] = []
    for _ in range(options.trials if options.lr is None else 1):
        job.model.restore(start)
        job.generator.set_state(random_state)
        stepper = Stepper(rate, fixed_steps or options.max_steps, options.optimizer, options.weight_decay, schedule)
        found, last = _trial(job, network, stepper, descent, mask, repairs, stops_early=not fixed_steps)
        search.append({"lr": rate, "diverged": last is None} | _summary(found))
        if found and (best is None or found.check.rank > best.check.rank):
            best = found
        # If forgetting already takes several steps, a lower learning rate does the same damage more slowly.
        if found and last and job.kind == "forget" and not fixed_steps:
            is_done = last.finished or last.collapsed or last.met
            if (last.finished and last.clean) or (is_done and found.steps >= FEW_STEPS):
                break
        peaked_early = found and found.check.met and found.steps <= stepper.steps / 4
        if last is None or last.finished or last.collapsed or peaked_early:
            too_high = rate
        else:
            too_low = rate
        rate = math.sqrt((too_low or too_high / RATE_FACTOR**2) * (too_high or too_low * RATE_FACTOR**2))
    job.model.restore(best.weights if best else start)
    if best is None:
        job.notes.add(DIVERGED, "The steps diverged, so the weights were rolled back to the original's. Lower lr.")
        return Outcome(job.goal.check(network.predict), {"steps": 0}, search)
    return Outcome(best.check, {"lr": best.lr, "steps": best.steps}, search)


def _in_train_mode(network: Network, descent: Descent) -> Iterator[Gradient]:
    """Train mode for the steps only. The checks between them run in eval mode."""
    gradients = descent()
    while True:
        shared = ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext()
        try:
            with batch_statistics(network.cut.later_modules()), shared:
                gradient = next(gradients, None)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError("batch_norm=train needs at least 2 images in a batch. Use batch_norm=frozen.") from error
        if gradient is None:
            return
        yield gradient


def _first_rate(job: Job, options: StepOptions) -> float:
    if options.optimizer != "adamw":
        return 1e-3
    # Training fewer layers takes a higher learning rate.
    return (1e-5 if job.model.is_transformer else 1e-4) / options.layers**0.85


def _trial(
    job: Job,
    network: Network,
    stepper: Stepper,
    descent: Descent,
    mask: Sequence[Tensor] | None,
    repairs: bool,
    stops_early: bool,
) -> tuple[_Candidate | None, Check | None]:
    """One run at one learning rate: its best checkpoint, and its last check unless it diverged."""
    best, check = None, None
    steps = stepper.descend(network.parameters, descent(), mask)
    # Repairs take many steps, and each full check costs about as much as one.
    interval = max(job.goal.check_every, 4 if repairs else 1)
    try:
        for step in track(steps, f"Trying lr {stepper.lr:.2g}", stepper.steps):
            is_due = stops_early and step % interval == 0
            if step < stepper.steps and not (is_due and job.goal.is_promising(network.predict)):
                continue
            check = job.goal.check(network.predict)
            if not check.figures:
                raise Diverged
            if best is None or check.rank > best.check.rank:
                best = _Candidate(check, stepper.lr, step, job.model.snapshot())
            if (check.finished and check.clean) or (not repairs and (check.finished or check.collapsed)):
                break
    except Diverged:
        return best, None
    return best, check


def _summary(found: _Candidate | None) -> dict[str, Any]:
    return {"steps": found.steps, "goal_met": found.check.met, **found.check.figures} if found else {}
