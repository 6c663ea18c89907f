"""Starting again, and training on the images that stay until accuracy is back. docs/rewind.md gives the reasons."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unshortcut.engine.frozen import frozen_tensors, trains_only_head, unfrozen_share
from unshortcut.engine.goals.accuracy import Comparison
from unshortcut.engine.goals.classes import ForgetGoal
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.goals.images import ImageGoal
from unshortcut.engine.job import Job
from unshortcut.engine.recipe import Plan, Stage, unfitted, usual_weight
from unshortcut.engine.rounds import FORWARD_COST, HEAD_IMAGES, RestartOptions, Rounds
from unshortcut.engine.steps import Diverged
from unshortcut.engine.training import Learner, apply_temperature, seeded
from unshortcut.engine.verdict import judge_of, report
from unshortcut.engine.without_base import KEPT, distillation, shrink_and_perturb, start_without_base
from unshortcut.errors import InputError
from unshortcut.numerics.linear_models import fitted_temperature

# Points that a round must gain for the next to run beyond the budget, and the most rounds then.
LEAST_GAIN, MOST_ROUNDS = 2.0, 7
HELD_OUT_EPOCHS = 2
LEAST_TO_CALIBRATE = 20


@dataclass(frozen=True)
class _Result:
    """The model after some stages."""

    check: Check
    comparison: Comparison | None
    weights: dict[str, Tensor]
    stages: int


class Restart:
    """From a base, the weights depend on the original only through the choices that the plan lists."""

    def __init__(self, job: Job, options: RestartOptions) -> None:
        assert job.kept is not None
        self._job, self._options, self._model = job, options, job.model
        self._max_loss = job.limits.own_max_loss
        base, train, val = job.base(), job.kept.in_split("train"), job.kept.in_split("val")
        self._has_base, self._frozen = base is not None, frozen_tensors(job.model, base) if base else []
        self._keep = 0.0 if base else (0.0 if job.classes else KEPT) if options.keep is None else options.keep
        if base:
            job.model.restore(base.snapshot())
        else:
            start_without_base(job, self._keep)
        # Weights that are partly kept have learned from every row, so holding some out would show nothing.
        holds_out = not len(val) and not self._keep
        learner = self._learner = Learner(
            job.model, train, job.seed, job.checkpoints, self._frozen, holds_out=holds_out
        )
        self._holds_out = holds_out
        recipe = replace(job.recipe, pretrained=self._has_base).settled(job.model, train)
        self._rounds = Rounds(
            recipe,
            options,
            is_recipe_known=job.recipe.lr is not None,
            budget=job.limits.budget,
            retraining=recipe.epochs * len(train),
            rows=len(learner.train),
            usual_weight=usual_weight(job.model),
            unfrozen_share=unfrozen_share(job.model, self._frozen),
            from_noise=unfitted(job.model, job.fresh()),
        )
        self._judge = (
            judge_of(job, val, learner.train, "val rows")
            or judge_of(job, learner.held_out, learner.train, "held-out training rows")
            or judge_of(job, learner.train.sample(HEAD_IMAGES, job.generator), learner.train, "training rows")
        )
        self._loss = distillation(job) if job.classes and not base else None
        self._search: list[dict[str, Any]] = []

    def run(self) -> Outcome:
        job, learner = self._job, self._learner
        is_frozen = self._has_base and trains_only_head(job.model, self._frozen)
        best = self._fit_frozen() if is_frozen else self._train_rounds()
        learner.go_back(best.weights, best.stages)
        if len(learner.held_out) and not best.check.collapsed:
            self._learn_held_out(best)
        temperature = self._temperature(best.comparison)
        apply_temperature(job.model, temperature)
        first = next((stage for stage in learner.stages if stage.steps), None)
        chosen = {"rounds": len(self._search)} | ({"lr": first.lr, "batch_size": first.batch_size} if first else {})
        details = {"start": "base" if self._has_base else "original" if self._keep else "noise"}
        outcome = Outcome(best.check, chosen, self._search, details)
        if self._judge and best.comparison:
            outcome.accuracy = report(job, self._judge, best.comparison, self._max_loss, temperature)
        if not self._has_base:
            # Kept weights may keep the class, and only an audit can say.
            return replace(outcome, access="outputs" if self._keep else "weights")
        plan = Plan("base", learner.stages, self._frozen, self._holds_out, temperature)
        consulted = ("when to stop", "which layers to leave as the base's")
        return replace(outcome, exact=True, access="weights", plan=plan.described, consulted=consulted)

    def _fit_frozen(self) -> _Result:
        self._learner.run(Stage(head_images=len(self._learner.train)))
        return self._look({"steps": 0}, "Name the --base that the model was trained on")

    def _train_rounds(self) -> _Result:
        rounds, learner, budget = self._rounds, self._learner, self._job.limits.budget
        steps, look = rounds.first_steps, FORWARD_COST * len(self._judge.images if self._judge else ())
        left = rounds.allowance(look) - look - 2 * HELD_OUT_EPOCHS * len(learner.held_out)
        if self._has_base:
            learner.run(head := rounds.head(len(self._job.remaining)))
            left -= FORWARD_COST * head.head_images
        allowed = left
        best: _Result | None = None
        # Without a recorded recipe, what retraining costs is a guess, which must not stop a model that still gains.
        is_open_ended, is_climbing = budget is None and not rounds.is_recipe_known, False
        while len(self._search) < (self._options.rounds or math.inf):
            cost = rounds.step_cost(len(self._search), steps)
            afforded = steps if is_climbing else min(steps, int((left - look) / cost))
            if afforded < (steps / 4 if best else 1):
                break
            stage, left = rounds.stage(len(self._search), afforded), left - look - afforded * cost
            if self._keep and (best is None or not self._job.classes):
                with seeded(self._job.seed + len(self._search), self._model.device):
                    shrink_and_perturb(self._model, self._keep)
            try:
                learner.run(stage, self._loss)
            except Diverged:
                diverged = Check(-1e9, {}, ["The steps diverged. Lower lr."], collapsed=True)
                return best or _Result(diverged, None, self._model.snapshot(), len(learner.stages))
            result = self._look({"lr": stage.lr, "steps": stage.steps}, self._fix(allowed - min(left, 0)))
            has_levelled = best is not None and best.check.met and result.check.rank <= best.check.rank
            gain = result.check.score - best.check.score if best else math.inf
            is_climbing = (
                is_open_ended and not result.check.met and gain >= LEAST_GAIN and len(self._search) < MOST_ROUNDS
            )
            best = result if best is None or result.check.rank > best.check.rank else best
            if has_levelled or (result.check.met and result.check.clean):
                break
            steps *= 2
        if best is None and not self._has_base:
            raise InputError(f"--budget {budget:g} leaves no time to train. Raise it.")
        return best or self._look({"steps": 0}, self._fix(allowed))

    def _fix(self, images: float) -> str:
        """Advice to give twice the work of this many images, or of the budget."""
        budget = max(math.floor(2 * images / self._rounds.retraining), 2 * (self._job.limits.budget or 1))
        return f"Train longer with --budget {budget:g}" + ("" if self._has_base else ", name the --base")

    def _look(self, tried: dict[str, Any], fix: str) -> _Result:
        """Judging keeps a cache of its own, so it leaves no trace in training."""
        goal, predict = self._job.goal, self._job.network().predict
        assert isinstance(goal, ForgetGoal | ImageGoal)
        check, comparison = goal.check_removal(predict), None
        if self._judge and not check.collapsed:
            comparison = self._judge.compare(predict, self._max_loss, fix)
            before, after = comparison.hits.accuracies
            figures = check.figures | {goal.accuracy_key: after, f"original_{goal.accuracy_key}": before}
            # The aim is half the allowed loss, since the estimate errs in both directions.
            is_back = comparison.shortfall <= self._max_loss / 2
            check = Check(check.score + after, figures, check.missed + comparison.missed, clean=is_back)
        self._search.append(tried | {"goal_met": check.met, **check.figures})
        return _Result(check, comparison, self._model.snapshot(), len(self._learner.stages))

    def _learn_held_out(self, best: _Result) -> None:
        """Once the choices are made, the rows that served them are worth more in training."""
        learner, last = self._learner, self._learner.stages[-1]
        if not last.steps:
            learner.run(replace(last, head_images=last.head_images + len(learner.held_out), adds_held_out=True))
            return
        steps = math.ceil(2 * HELD_OUT_EPOCHS * len(learner.held_out) / last.batch_size)
        stage = replace(last, steps=steps, lr=last.lr / 4, augment=False, adopts_statistics=False, adds_held_out=True)
        try:
            learner.run(stage, self._loss)
        except Diverged:
            learner.go_back(best.weights, best.stages)
        if self._judge and best.comparison:
            images = self._judge.images
            right = images.task.correct(self._job.network().predict(images), images.truth)
            if right.sum() < best.comparison.hits.after.sum():
                learner.go_back(best.weights, best.stages)

    def _temperature(self, comparison: Comparison | None) -> float:
        if not (self._judge and comparison and self._model.head) or comparison.judged_on == "training rows":
            return 1.0
        images, remaining = self._judge.images, self._job.remaining
        if len(images) < LEAST_TO_CALIBRATE or len(remaining) < 2 or not comparison.logits.isfinite().all():
            return 1.0
        truth = (
            images.truth[:, remaining] if images.task.is_multi_label else torch.searchsorted(remaining, images.labels)
        )
        return fitted_temperature(comparison.logits[:, remaining], truth)
