"""Starting again, and following the recipe on the rows that stay until accuracy is back. See docs/methods.md."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unshortcut.engine.goals.accuracy import MAX_LOSS
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Network
from unshortcut.engine.recipe import Plan, Recipe, Stage, unfitted
from unshortcut.engine.starting_weights import (
    KEPT,
    distillation,
    frozen_tensors,
    shrink_and_perturb,
    start_without_base,
    trains_only_head,
    unfrozen_share,
)
from unshortcut.engine.steps import Diverged
from unshortcut.engine.training import Learner, apply_temperature, rows_to_hold_out, seeded
from unshortcut.engine.verdict import check_removal, judge_of, weighed
from unshortcut.errors import InputError
from unshortcut.models.initialisation import untrained
from unshortcut.numerics.linear_models import fitted_temperature
from unshortcut.options import bounded

# Where no recipe is recorded, the default one is made at least this long.
LEAST_STEPS = 100
# Reading an image costs about this share of training on it.
FORWARD_COST = 1 / 3
LEAST_TO_CALIBRATE = 20


@dataclass(frozen=True)
class RestartOptions:
    # Changes to the recipe.
    lr: float | None = bounded(None)
    batch_size: int | None = bounded(None, least=2)
    # The share of the layers that train.
    layers: float = bounded(1.0, above=0, most=1)
    # A round is this share of the recipe's steps. Accuracy is checked after each.
    share: float = bounded(0.2, above=0)
    # The schedule's length. By default it is the recipe's, or as long as --budget allows.
    rounds: int | None = bounded(None, least=1)
    # Without a base, the share of each weight that is kept. By default 0 for a class, and 0.5 for images.
    keep: float | None = bounded(None, most=1)


@dataclass(frozen=True)
class _Evaluation:
    check: Check
    # On the judge's images.
    logits: Tensor
    accuracy: float
    # In points behind the original.
    lag: float
    is_back: bool


class Restart:
    """From a known start, the weights depend on the original only through the choices that the plan lists."""

    def __init__(self, job: Job, options: RestartOptions) -> None:
        self._job, self._options, self._predict = job, options, Network(job.model).predict
        base, train = job.base(), job.kept.in_split("train")
        self._has_base, self._is_exact = base is not None, base is not None or not job.recipe.pretrained
        is_recorded = job.recipe.lr is not None and job.recipe.pretrained == self._has_base
        self._is_own = is_recorded and (options.lr, options.batch_size, options.layers) == (None, None, 1)
        self._frozen: list[str] = []
        if base and not is_recorded:
            self._frozen = frozen_tensors(job.model, base) if job.frozen is None else job.frozen
        self._keep = 0.0 if self._is_exact else KEPT * (not job.classes) if options.keep is None else options.keep
        if self._is_exact:
            with seeded(job.seed, job.model.device):
                job.model.start_from(base or untrained(job.model))
        else:
            start_without_base(job, self._keep)
        # The schedule's length, as a share of the recipe's. More than the model's own recipe is of no use.
        wanted = job.limits.budget, options.rounds and options.rounds * options.share, 1 if self._is_own else None
        self._length = min(filter(None, wanted), default=1)
        # With neither a base nor a recipe, no length is known, so the schedule is doubled for as long as it gains.
        self._is_open_ended = not (any(wanted) or self._has_base)
        self._is_full = self._is_own and self._length == 1 and job.lacking_rows == 0
        # Any other run needs unseen rows to bound its loss. To weights that are partly kept, none is unseen.
        needs_none = len(job.kept.in_split("val")) or self._is_full or self._keep
        self._holds_out = False if needs_none else rows_to_hold_out(train, job.seed)
        self._learner = Learner(job.model, train, job.seed, job.checkpoints, self._frozen, holds_out=self._holds_out)
        self._judge = judge_of(job, self._learner.held_out, is_retrained=True)
        self._search: list[dict[str, Any]] = []

    def run(self) -> Outcome:
        job, recipe = self._job, self._recipe()
        evaluation = self._train(recipe)
        temperature = self._temperature(evaluation.logits)
        apply_temperature(job.model, temperature)
        start = "base" if self._has_base else "original" if self._keep else "noise"
        # Kept weights may keep the class, and only an audit can say.
        outcome = Outcome(evaluation.check, {"lr": recipe.lr, "batch_size": recipe.batch_size}, self._search)
        outcome = replace(outcome, details={"start": start}, access="outputs" if self._keep else "weights")
        if self._is_exact:
            origin = Plan("base" if self._has_base else "noise", self._learner.stages, self._frozen, self._holds_out)
            consulted = {"When to stop training.": self._search, "Which layers to keep frozen.": self._frozen}
            outcome.plan = replace(origin, temperature=temperature).described
            outcome.consulted = tuple(choice for choice, was_made in consulted.items() if was_made)
            outcome.full_run = "recipe" if self._is_full else None
        fixes = {
            "name the model's --base": not self._is_exact,
            f"train longer with --budget {1 if self._is_own else 2 * max(self._length, 0.5):g}": (
                not (self._is_own and self._length == 1) and self._options.rounds is None
            ),
        }
        advice = tuple(fix for fix, applies in fixes.items() if applies)
        return weighed(
            job, outcome, self._judge, self._predict, evaluation.logits, temperature=temperature, fixes=advice
        )

    def _recipe(self) -> Recipe:
        job, train = self._job, self._learner.train
        changes: dict[str, Any] = {"lr": self._options.lr, "batch_size": self._options.batch_size}
        recipe = replace(job.recipe, **{key: value for key, value in changes.items() if value is not None})
        if job.recipe.lr is None:
            per_epoch = max(len(train) // recipe.batch_size, 1)
            recipe = replace(recipe, epochs=max(recipe.epochs, math.ceil(LEAST_STEPS / per_epoch)))
        return replace(recipe, pretrained=self._has_base).settled(job.model, train)

    def _stages(self, recipe: Recipe) -> tuple[Stage | None, Stage | None]:
        """Fitting the head, and fine-tuning."""
        job, rows, budget = self._job, len(self._learner.train), self._job.limits.budget
        if self._has_base and trains_only_head(job.model, self._frozen):
            return Stage(head_images=rows), None
        *head, whole = recipe.stages(rows, job.model.class_count, 1, unfitted(job.model, job.new_parameters()))
        length = self._length
        if budget and not (self._is_own and length == 1):
            # The original, the fitted head, each round and the result are scored.
            read = sum(each.head_images for each in head) + (3 + length / self._options.share) * len(self._judge.images)
            length = min(length, budget - FORWARD_COST * read / (whole.steps * whole.batch_size))
        if length <= 0 and not head:
            raise InputError(f"--budget {budget:g} leaves no time to train. Raise it.")
        layers = min(self._options.layers, unfrozen_share(job.model, self._frozen))
        training = recipe.stages(rows, job.model.class_count, length, whole.from_noise)[-1]
        fitting = replace(head[0], layers=layers) if head else None
        return fitting, replace(training, layers=layers) if length > 0 else None

    def _train(self, recipe: Recipe) -> _Evaluation:
        job, learner, (head, training) = self._job, self._learner, self._stages(recipe)
        evaluations: list[_Evaluation] = []
        if head:
            learner.run(head)
            evaluations.append(self._evaluate(0))
        if not training or (evaluations and evaluations[0].is_back):
            return evaluations[0]
        fitted, stage = job.model.snapshot(), training
        round_epochs = max(round(self._options.share * recipe.epochs), 1)

        def is_back(epochs: int, steps: int) -> bool:
            if epochs % round_epochs or not len(self._judge.images):
                return False
            evaluations.append(self._evaluate(steps))
            # Kept weights still show the images. They shrink again while the rate is high enough to recover.
            if self._keep and not job.classes and not evaluations[-1].check.finished and 2 * steps <= stage.steps:
                with seeded(job.seed + steps, job.model.device):
                    shrink_and_perturb(job.model, self._keep)
                return False
            return evaluations[-1].is_back

        loss, before = distillation(job) if job.classes and not self._is_exact else None, -math.inf
        while True:
            try:
                learner.run(stage, loss, until=is_back)
            except Diverged:
                diverged = Check(-1e9, {}, ["The steps diverged. Lower lr."], collapsed=True)
                return replace(self._evaluate(stage.steps), check=diverged)
            last = evaluations[-1] if learner.stages[-1].stops_after else self._evaluate(stage.steps)
            if not (self._is_open_ended and last.lag > MAX_LOSS / 2 and last.accuracy >= before + MAX_LOSS / 2):
                break
            stage, before = replace(stage, steps=2 * stage.steps), last.accuracy
        # As in `train`, the fitted head stays where fine-tuning does worse.
        if head and not last.is_back and evaluations[0].accuracy > last.accuracy:
            learner.go_back(fitted, 1)
            return evaluations[0]
        return last

    def _evaluate(self, steps: int) -> _Evaluation:
        """It leaves no trace in training."""
        check, logits = check_removal(self._job), self._predict(self._judge.images)
        if not len(logits):
            return _Evaluation(check, logits, 0, 0, is_back=False)
        # A wide --max-loss accepts a loss, and is no reason to cause one.
        is_back = check.met and self._judge.is_back(logits, min(self._job.limits.own_max_loss, MAX_LOSS))
        original, accuracy = self._judge.hits(logits).accuracies
        self._search.append({"steps": steps, **check.figures, "accuracy": accuracy, "is_back": is_back})
        return _Evaluation(check, logits, accuracy, original - accuracy, is_back)

    def _temperature(self, logits: Tensor) -> float:
        images, remaining = self._judge.images, self._job.remaining
        if not self._job.model.head or len(images) < LEAST_TO_CALIBRATE or len(remaining) < 2:
            return 1.0
        truth = (
            images.truth[:, remaining] if images.task.is_multi_label else torch.searchsorted(remaining, images.labels)
        )
        return fitted_temperature(logits[:, remaining], truth) if logits.isfinite().all() else 1.0
