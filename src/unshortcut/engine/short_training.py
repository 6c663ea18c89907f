"""Starting again, and training on the images that stay until accuracy is back. docs/rewind.md gives the reasons."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.accuracy import MAX_LOSS, Comparison
from unshortcut.engine.goals.classes import ForgetGoal
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.goals.images import ImageGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel
from unshortcut.engine.recipe import Plan, Stage, unfitted, usual_weight
from unshortcut.engine.steps import Diverged
from unshortcut.engine.training import Learner, Loss, apply_temperature, layer_depths, seeded
from unshortcut.engine.verdict import judge_of, report
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.fresh import reinitialise
from unshortcut.models.retiring import retire
from unshortcut.numerics.linear_models import fitted_temperature
from unshortcut.options import bounded

NO_BASE = caveat("started-without-base")

# A round has at least this many steps, and the default budget allows this many in all, however small DATA is.
LEAST_STEPS, LEAST_BUDGET = 30, 210
# Points that a round must gain for the next to run beyond that budget, and the most rounds then.
LEAST_GAIN, MOST_ROUNDS = 2.0, 7
# A round of fewer steps than this gains more from twice as many small ones.
FEW_STEPS, SMALL_BATCH, LARGE_BATCH = 80, 32, 64
# A round of at most this many epochs has no time to gain from augmentation or from the first layers.
SHORT_EPOCHS, SHORT_LAYERS = 3, 0.75
# The rate is at most this many times the recipe's, and this share of the base's weights' usual size.
MOST_SPEED_UP, MOST_STEP = 2.0, 0.025
# A round of few steps cannot relearn what it disturbs. So up to this many of them keep the base's BatchNorm
# statistics and take steps no larger than this.
GENTLE_ROUNDS, MOST_GENTLE_STEP = 2, 0.004
HEAD_IMAGES, HEAD_IMAGES_PER_CLASS = 1500, 40
# Reading an image costs about this share of training on it.
FORWARD_COST = 1 / 3
# Small batches cost more for each image than the recipe's, so only this share of a given budget is planned for.
BUDGET_USED = 0.75
HELD_OUT_EPOCHS = 2
LEAST_TO_CALIBRATE = 20
# Without a base, the share of each weight that stays at the start of a round that forgets images.
KEPT = 0.5
TEACHER_TEMPERATURE, TEACHER_WEIGHT = 2.0, 0.7


@dataclass(frozen=True)
class RestartOptions:
    # The first round's. By default the recipe's, raised as far as the round is shorter than training.
    lr: float | None = bounded(None)
    # The first round's images, as a share of those that the recipe goes through. Each round is twice the last.
    share: float = bounded(0.2, above=0)
    batch_size: int | None = bounded(None, least=2)
    # The share of the layers that train. By default 0.75 in a short round from a base, and otherwise all.
    layers: float | None = bounded(None, above=0, most=1)
    # Without a base, the share of each weight that is kept. By default 0 for a class, and 0.5 for images.
    keep: float | None = bounded(None, most=1)
    # By default as many as --budget allows.
    rounds: int | None = bounded(None, least=1)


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
        self._max_loss = MAX_LOSS if job.limits.max_loss is None else job.limits.max_loss
        base, train, val = job.base(), job.kept.in_split("train"), job.kept.in_split("val")
        self._has_base, self._frozen = base is not None, frozen_tensors(job.model, base) if base else []
        self._keep = 0.0 if base else (0.0 if job.classes else KEPT) if options.keep is None else options.keep
        self._start(base)
        # Weights that are partly kept have learned from every row, so holding some out would show nothing.
        holds_out = not len(val) and not self._keep
        learner = self._learner = Learner(
            job.model, train, job.seed, job.checkpoints, self._frozen, holds_out=holds_out
        )
        self._holds_out = holds_out
        self._recipe = replace(job.recipe, pretrained=self._has_base).settled(job.model, train)
        self._retraining = self._recipe.epochs * len(train)
        self._usual_weight = usual_weight(job.model) if base else math.inf
        self._judge = (
            judge_of(job, val, learner.train, "val rows")
            or judge_of(job, learner.held_out, learner.train, "held-out training rows")
            or judge_of(job, learner.train.sample(HEAD_IMAGES, job.generator), learner.train, "training rows")
        )
        self._loss = _distillation(job) if job.classes and not base else None
        self._search: list[dict[str, Any]] = []

    def run(self) -> Outcome:
        job, learner = self._job, self._learner
        best = self._fit_frozen() if self._trains_only_head else self._train_rounds()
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

    def _start(self, base: Classifier | None) -> None:
        job = self._job
        if base:
            job.model.restore(base.snapshot())
            return
        if job.classes:
            job.notes.add(
                NO_BASE,
                "No base is known, so the weights started from noise and the original taught the classes that stay. "
                "If the model was fine-tuned, name its base with --base: that is faster, more accurate and exact.",
            )
        if not self._keep:
            with seeded(job.seed, job.model.device):
                job.model.restore(reinitialise(job.model.module).state_dict())
            if job.gone and job.model.head and job.model.head.has_bias and not job.train.task.is_multi_label:
                # A short run may not push a random row below the others.
                retire(job.model.linear_head, job.gone)

    @property
    def _unfrozen_share(self) -> float:
        """The share of the layers from the first that may train to the output."""
        depths, frozen = layer_depths(self._model), set(self._frozen)
        named = self._model.module.named_parameters()
        return 1 - min(
            (depths[id(each)] for name, each in named if name not in frozen and each.requires_grad), default=1
        )

    @property
    def _trains_only_head(self) -> bool:
        if not (self._has_base and self._model.head):
            return False
        head = {id(each) for layer in self._model.head.layers for each in layer.parameters()}
        named = self._model.module.named_parameters()
        return all(id(each) in head or name in self._frozen or not each.requires_grad for name, each in named)

    def _fit_frozen(self) -> _Result:
        self._learner.run(Stage(head_images=len(self._learner.train)))
        return self._look({"steps": 0}, "Name the --base that the model was trained on")

    def _train_rounds(self) -> _Result:
        options, learner, budget = self._options, self._learner, self._job.limits.budget
        images = options.share * self._retraining
        size = SMALL_BATCH if images < FEW_STEPS * LARGE_BATCH else LARGE_BATCH
        size = min(options.batch_size or min(size, self._recipe.batch_size), len(learner.train))
        steps, look = (
            max(round(images / size), LEAST_STEPS),
            FORWARD_COST * len(self._judge.images if self._judge else ()),
        )
        # In images that pass through the whole network, forwards and backwards.
        left = (
            max(self._retraining, LEAST_BUDGET * size + 4 * look)
            if budget is None
            else BUDGET_USED * budget * self._retraining
        )
        left -= look + 2 * HELD_OUT_EPOCHS * len(learner.held_out)
        if self._has_base:
            classes = len(self._job.remaining)
            count = min(max(min(HEAD_IMAGES_PER_CLASS * classes, HEAD_IMAGES), round(images / 10)), len(learner.train))
            learner.run(Stage(head_images=count, layers=self._round(steps, size).layers))
            left -= FORWARD_COST * count
        allowed = left
        best: _Result | None = None
        # Without a recorded recipe, what retraining costs is a guess, which must not stop a model that still gains.
        is_open_ended, is_climbing = budget is None and self._job.recipe.lr is None, False
        while options.rounds is None or len(self._search) < options.rounds:
            cost = size * (FORWARD_COST + (1 - FORWARD_COST) * self._round(steps, size).layers)
            afforded = steps if is_climbing else min(steps, int((left - look) / cost))
            if afforded < (steps / 4 if best else 1):
                break
            stage, left = self._round(afforded, size), left - look - afforded * cost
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
        budget = max(math.floor(2 * images / self._retraining), 2 * (self._job.limits.budget or 1))
        return f"Train longer with --budget {budget:g}" + ("" if self._has_base else ", name the --base")

    def _round(self, steps: int, size: int) -> Stage:
        recipe, options = self._recipe, self._options
        assert recipe.lr is not None and recipe.depth_decay is not None
        is_gentle = self._has_base and steps * size < FEW_STEPS * LARGE_BATCH and len(self._search) < GENTLE_ROUNDS
        is_short = steps * size <= SHORT_EPOCHS * len(self._learner.train)
        layers = options.layers or (SHORT_LAYERS if is_gentle or (is_short and self._has_base) else 1.0)
        # The same distance in fewer steps takes larger ones, and a smaller batch calls for smaller ones.
        speed_up = min(max(math.sqrt(self._retraining / (steps * size)), 1), MOST_SPEED_UP)
        speed_up = speed_up if self._has_base or self._job.recipe.lr else MOST_SPEED_UP
        most = (MOST_GENTLE_STEP if is_gentle else MOST_STEP) * self._usual_weight
        rate = min(recipe.lr * speed_up * math.sqrt(size / recipe.batch_size), most)
        # A budget may leave too few steps to recover from Adam's first ones.
        rate *= min(steps / LEAST_STEPS, 1) ** 2
        if options.lr is not None:
            rate = options.lr / math.sqrt(2) ** len(self._search)
        return Stage(
            steps=steps,
            layers=min(layers, self._unfrozen_share),
            lr=rate,
            batch_size=size,
            weight_decay=recipe.weight_decay,
            schedule="trapezoid",
            depth_decay=recipe.depth_decay,
            from_noise=unfitted(self._model, self._job.fresh()),
            augment=bool(recipe.augment) and (is_gentle or not is_short),
            mirror=bool(recipe.mirror),
            adopts_statistics=self._has_base and not is_gentle,
            keeps_statistics=is_gentle,
        )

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


def frozen_tensors(original: Classifier, base: Classifier) -> list[str]:
    """The tensors below the head that training left as the base's, but for rounding to 16 bits."""
    ours, theirs = original.module.state_dict(keep_vars=True), base.module.state_dict()
    head = {id(each) for layer in original.output_layers for each in layer.parameters()}
    floats = {name: each for name, each in ours.items() if each.is_floating_point() and id(each) not in head}
    return [name for name, each in floats.items() if torch.allclose(each, theirs[name], rtol=2**-8, atol=1e-7)]


@torch.no_grad()
def shrink_and_perturb(model: Classifier, kept: float = KEPT) -> None:
    """Shrink and perturb (Ash and Adams, 2020): what was learned by heart goes first."""
    for weight, fresh in zip(model.module.parameters(), reinitialise(model.module).parameters(), strict=True):
        if weight.ndim > 1 and weight.requires_grad and fresh.any():
            weight.lerp_(fresh * weight.norm() / fresh.norm(), 1 - kept)


def _distillation(job: Job) -> Loss:
    """The teacher sees no image of the class, and its output for the class is not read."""
    assert job.kept is not None
    teacher, remaining = FrozenModel(job.original.model, fast=True), job.remaining.to(job.model.device)
    # Read in one fixed order, so that a resumed run is taught the same to the last bit.
    teacher.predict(job.kept.in_split("train"))

    def loss(batch: Images, logits: Tensor) -> Tensor:
        aim, student = (each[:, remaining] / TEACHER_TEMPERATURE for each in (teacher(batch).logits, logits))
        taught = TEACHER_TEMPERATURE**2 * batch.task.divergence(aim, student)
        return TEACHER_WEIGHT * taught + (1 - TEACHER_WEIGHT) * batch.task.loss(logits, batch.targets)

    return loss
