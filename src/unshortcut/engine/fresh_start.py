"""For methods that drop the original's weights and train anew: their rate, and a fair check of the result."""

from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.engine.goals.classes import LIMIT, ForgetGoal
from unshortcut.engine.goals.goal import Check
from unshortcut.engine.job import Job
from unshortcut.engine.network import Predict
from unshortcut.engine.training import Recipe

MOST_SPEED_UP = 5.0
ZOOM = 0.85
# A model that loses more points than this on mirrored images cannot be judged on them.
MIRROR_COST = 10.0
# The original still does about this much better on mirrored copies of its training images than on unseen ones.
MIRROR_EDGE = 5.0


def matched_rate(job: Job, recipe: Recipe, steps: int) -> float:
    """The rate at which these steps add up to the recipe's, and so wear the base's features about as far."""
    recipe_steps = recipe.epochs * (len(job.retain) + len(job.val.in_split("train"))) / recipe.batch_size
    return recipe.rate_for(job.model) * min(max(recipe_steps / steps, 1), MOST_SPEED_UP)


class FreshStartJudge:
    """Rows held out of train are new to the result, while the original may know them by heart.

    That would read as damage. So if the result fails on such rows, both models are compared on mirrored and
    cropped copies, which the original has not seen either.
    """

    def __init__(self, job: Job) -> None:
        self._job, self.judged_on = job, "validation rows"

    def check(self, predict: Predict) -> Check:
        plain = self._job.goal.check(predict)
        is_held_out = len(self._job.val.in_split("train")) == len(self._job.val) > 0
        if plain.met or not (plain.figures and is_held_out and self._job.model.example.ndim == 4):
            return plain
        mirrored = self._mirrored_goal.check(predict)
        is_fair = (
            mirrored.figures and mirrored.figures["retain_accuracy"] >= plain.figures["retain_accuracy"] - MIRROR_COST
        )
        # Copies may excuse lost accuracy, and never a class that is still recognised.
        if not is_fair or (plain.figures["forget_accuracy"] > mirrored.figures["forget_accuracy"]):
            return plain
        self.judged_on = "mirrored copies of held-out training rows"
        return replace(mirrored, figures=mirrored.figures | {"original_edge": MIRROR_EDGE})

    @staticmethod
    def shortfall(check: Check) -> float:
        figures = check.figures
        return figures["original_retain_accuracy"] - figures.get("original_edge", 0) - figures["retain_accuracy"]

    @cached_property
    def _mirrored_goal(self) -> ForgetGoal:
        job = self._job
        train, val = (replace(images, edit=_mirrored) for images in (job.train, job.val))
        generator = torch.Generator().manual_seed(job.seed)
        return ForgetGoal(job.original.predict, train, val, job.gone, LIMIT + MIRROR_EDGE, generator)


def _mirrored(inputs: Tensor, rows: Tensor) -> Tensor:
    height, width = inputs.shape[-2:]
    top, left = (round(side * (1 - ZOOM) / 2) for side in (height, width))
    cropped = inputs[..., top : height - top, left : width - left]
    return F.interpolate(cropped.flip(-1), (height, width), mode="bicubic")
