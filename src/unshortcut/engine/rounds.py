"""The rounds of training after a restart: how long each is, what it trains and at what rate. See docs/rewind.md."""

import math
from dataclasses import dataclass

from unshortcut.engine.recipe import USUAL_BATCH, Recipe, Stage
from unshortcut.options import bounded

# A round has at least this many steps, and the default budget allows this many in all, however small DATA is.
LEAST_STEPS, LEAST_BUDGET = 30, 210
# A first round on fewer images than this gains more from small batches. Batches grow beyond the usual size, up to the
# recipe's, as far as that leaves enough steps.
FEW_IMAGES, SMALL_BATCH, ENOUGH_STEPS = 3200, 32, 300
# A round of at most this many epochs has no time to gain from augmentation.
SHORT_EPOCHS = 3
# The base's first layers suffer from a high rate. They are left alone in short rounds, and in the early ones.
EARLY_ROUNDS, LATER_LAYERS = 2, 0.75
# The rate is at most this many times the recipe's, and this share of the base's weights' usual size.
MOST_SPEED_UP, MOST_STEP = 2.0, 0.025
# An early round on few images cannot relearn what it disturbs. So it keeps the base's BatchNorm statistics, and takes
# steps no larger than this.
MOST_GENTLE_STEP = 0.004
HEAD_IMAGES, HEAD_IMAGES_PER_CLASS = 1500, 40
# Reading an image costs about this share of training on it.
FORWARD_COST = 1 / 3
# Small batches cost more for each image than the recipe's, so only this share of a given budget is planned for.
BUDGET_USED = 0.75


@dataclass(frozen=True)
class RestartOptions:
    # The first round's. By default the recipe's, raised as far as the round is shorter than training.
    lr: float | None = bounded(None)
    # The first round's images, as a share of those that the recipe goes through. Each round is twice the last.
    share: float = bounded(0.2, above=0)
    batch_size: int | None = bounded(None, least=2)
    # The share of the layers that train. By default 0.75 in a short or early round from a base, and otherwise all.
    layers: float | None = bounded(None, above=0, most=1)
    # Without a base, the share of each weight that is kept. By default 0 for a class, and 0.5 for images.
    keep: float | None = bounded(None, most=1)
    # By default as many as --budget allows.
    rounds: int | None = bounded(None, least=1)


@dataclass(frozen=True)
class Rounds:
    """Work is counted in images that pass through the whole network, forwards and backwards."""

    # Settled, and pretrained if there is a base.
    recipe: Recipe
    options: RestartOptions
    is_recipe_known: bool
    budget: float | None
    # The work of retraining, and the rows that the rounds train on.
    retraining: int
    rows: int
    usual_weight: float
    unfrozen_share: float
    from_noise: list[str]

    @property
    def batch_size(self) -> int:
        is_few = min(self._first_images, (self.budget or math.inf) * self.retraining) < FEW_IMAGES
        size = SMALL_BATCH if is_few else USUAL_BATCH * max(int(self._first_images / USUAL_BATCH / ENOUGH_STEPS), 1)
        return min(self.options.batch_size or min(size, self.recipe.batch_size), self.rows)

    @property
    def first_steps(self) -> int:
        return max(round(self._first_images / self.batch_size), LEAST_STEPS)

    def allowance(self, look: float) -> float:
        """The most work, where one look at the result takes `look`."""
        if self.budget is None:
            return max(self.retraining, LEAST_BUDGET * self.batch_size + 4 * look)
        return BUDGET_USED * self.budget * self.retraining

    def step_cost(self, number: int, steps: int) -> float:
        return self.batch_size * (FORWARD_COST + (1 - FORWARD_COST) * self.stage(number, steps).layers)

    def head(self, class_count: int) -> Stage:
        count = max(min(HEAD_IMAGES_PER_CLASS * class_count, HEAD_IMAGES), round(self._first_images / 10))
        return Stage(head_images=min(count, self.rows), layers=self.stage(0, self.first_steps).layers)

    def stage(self, number: int, steps: int) -> Stage:
        """The round that follows `number` others."""
        recipe, options, size, has_base = self.recipe, self.options, self.batch_size, self.recipe.pretrained
        assert recipe.lr is not None and recipe.depth_decay is not None
        is_early, is_short = number < EARLY_ROUNDS, steps * size <= SHORT_EPOCHS * self.rows
        is_gentle = has_base and is_early and steps * size < FEW_IMAGES * 2**number
        layers = options.layers or (LATER_LAYERS if has_base and (is_early or is_short) else 1.0)
        # The same distance in fewer steps takes larger ones, and a smaller batch calls for smaller ones.
        speed_up = min(max(math.sqrt(self.retraining / (steps * size)), 1), MOST_SPEED_UP)
        speed_up = speed_up if has_base or self.is_recipe_known else MOST_SPEED_UP
        most = (MOST_GENTLE_STEP if is_gentle else MOST_STEP) * self.usual_weight if has_base else math.inf
        rate = min(recipe.lr * speed_up * math.sqrt(size / recipe.batch_size), most)
        # A budget may leave too few steps to recover from Adam's first ones.
        rate *= min(steps / LEAST_STEPS, 1) ** 2
        return Stage(
            steps=steps,
            layers=min(layers, self.unfrozen_share),
            lr=rate if options.lr is None else options.lr / math.sqrt(2) ** number,
            batch_size=size,
            weight_decay=recipe.weight_decay,
            schedule="trapezoid",
            depth_decay=recipe.depth_decay,
            from_noise=self.from_noise,
            augment=bool(recipe.augment) and (is_gentle or not is_short),
            mirror=bool(recipe.mirror),
            adopts_statistics=has_base and not is_gentle,
            keeps_statistics=is_gentle,
        )

    @property
    def _first_images(self) -> float:
        return self.options.share * self.retraining
