"""Choosing among a method's settings on validation data, for methods that do not step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from unshortcut.datasets.groups import deal, group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.goals.groups import GroupGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import Predict
from unshortcut.progress import track

Setting = dict[str, Any]

FITTED_IMAGES = 8000
FILL_IN_IMAGES = 8


def grid(**choices: Sequence[Any]) -> list[Setting]:
    settings: list[Setting] = [{}]
    for name, values in choices.items():
        settings = [setting | {name: value} for setting in settings for value in values]
    return settings


def given_or(value: Any, *choices: Any) -> Sequence[Any]:
    """The user's value for an option, or else the values to search."""
    return choices if value is None else (value,)


def choose(job: Job, predict: Predict, settings: list[Setting], edit: Callable[..., object]) -> Outcome:
    """Apply `edit(**setting)` to the original weights for each setting, and keep the best."""
    checks = []
    for setting in track(settings, "Trying settings"):
        job.reset()
        edit(**setting)
        checks.append(job.goal.check(predict))
    outcome = best_of(settings, checks)
    if len(settings) > 1:
        job.reset()
        edit(**outcome.chosen)
    return outcome


def cross_fit(
    job: Job, predict: Predict, settings: list[Setting], fit: Callable[..., object], folds: int = 4
) -> Outcome:
    """Like `choose`, for `fit(images, **setting)`, which learns from validation images.

    Every image is scored by a fit that saw neither it nor a counterfactual of it. The best setting is then fitted
    on them all.
    """
    goal = job.goal
    assert isinstance(goal, GroupGoal)
    generator = torch.Generator().manual_seed(job.seed)
    fold_of = torch.zeros(job.val.total_rows, dtype=torch.long)
    fold_of[job.val.rows] = deal(job.val, group_ids(job.val, job.attributes), generator)[0] % folds
    scored_folds = torch.cat([fold_of[part.rows] for part in goal.parts])
    val = job.val.sample_evenly(group_ids(job.val, job.attributes), FITTED_IMAGES, generator)

    def refit(images: Images, setting: Setting) -> None:
        job.reset()
        # A head fitted without a class would never predict it, so training images fill in.
        absent = job.train - job.train.of_classes(images.labels.unique().tolist())
        fit(images + absent.sample_each(absent.labels, FILL_IN_IMAGES, job.generator), **setting)

    checks = []
    for setting in track(settings, "Trying settings"):
        logits = torch.empty(len(scored_folds), job.model.class_count)
        for fold in scored_folds.unique():
            refit(val[fold_of[val.rows] != fold], setting)
            parts = (part[fold_of[part.rows] == fold] for part in goal.parts)
            logits[scored_folds == fold] = torch.cat([predict(part) for part in parts if len(part)])
        checks.append(goal.judge(logits))
    outcome = best_of(settings, checks)
    refit(val, outcome.chosen)
    outcome.fitted_on_val = True
    return outcome


def best_of(settings: list[Setting], checks: list[Check]) -> Outcome:
    tried = list(zip(settings, checks, strict=True))
    setting, check = max(tried, key=lambda pair: pair[1].rank)
    return Outcome(check, setting, [each | {"goal_met": result.met} | result.figures for each, result in tried])
