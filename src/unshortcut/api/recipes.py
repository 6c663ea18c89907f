"""Training a model's architecture again, as its record says that it was trained."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import nn

from unshortcut.api.history import removed_filters
from unshortcut.api.session import BoundModel, Session
from unshortcut.caveats import Notes
from unshortcut.datasets.images import Images
from unshortcut.engine.removable import backbone_hash, fit_removable, is_still_frozen
from unshortcut.engine.training import Recipe, fit
from unshortcut.models.base import find_base
from unshortcut.models.classifier import Classifier
from unshortcut.models.computed import deep_copy
from unshortcut.models.stored import StoredModel
from unshortcut.options import build_options

# Arguments of `train` that learn the embedded images in seconds, with no download.
TINY_RECIPE: dict[str, Any] = {"arch": "test_resnet", "size": 32, "lr": 3e-3, "batch_size": 32, "pretrained": False}


def recorded_recipe(stored: StoredModel, changes: dict[str, Any] | None = None) -> Recipe:
    """train's defaults stand in for what the record does not say."""
    known = {field.name for field in fields(Recipe)}
    recorded = {key: value for key, value in (stored.record.get("recipe") or {}).items() if key in known}
    return build_options(Recipe, recorded | (changes or {}), "train")


def recipe_like(stored: StoredModel, changes: dict[str, Any], notes: Notes) -> Recipe:
    if not stored.record.get("recipe"):
        notes.add("The model's record has no training recipe, so train's defaults were used.")
    recipe = recorded_recipe(stored, changes)
    is_known = stored.format.pretrained_name or stored.record.get("base") is not None or is_removable(stored)
    if recipe.pretrained and not is_known:
        notes.add("The weights that this model started from are unknown, so training starts from random ones.")
        return replace(recipe, pretrained=False)
    return recipe


def untrained_like(stored: StoredModel, class_count: int, recipe: Recipe) -> nn.Module:
    if recipe.pretrained and (named := stored.record.get("base")) is not None:
        base = find_base(stored, named, Notes())
        assert base is not None
        return base
    return stored.format.untrained(stored.module, class_count, recipe.pretrained)


def is_removable(stored: StoredModel) -> bool:
    return bool((stored.record.get("recipe") or {}).get("removable"))


def frozen_like(bound: BoundModel, recipe: Recipe) -> nn.Module:
    """A backbone that never saw the user's data: a removable model's own, or else a fresh one."""
    if is_still_frozen(bound.model, bound.stored.record):
        return deep_copy(bound.model.module, bound.model.module)
    return untrained_like(bound.stored, bound.model.class_count, recipe)


def describe(recipe: Recipe, model: Classifier, without: list[str], *, removable: bool = False) -> dict[str, Any]:
    frozen = {"removable": True, "backbone": backbone_hash(model)} if removable else {}
    return asdict(recipe) | {"lr": recipe.rate_for(model), "without": without} | frozen


def retrainer(
    session: Session, bound: BoundModel, kept: Images, seed: int
) -> Callable[[dict[str, Any]], tuple[Classifier, dict[str, Any]]]:
    """Trains on every kept train row, those held out for validation included, as the original was."""

    def retrain(changes: dict[str, Any]) -> tuple[Classifier, dict[str, Any]]:
        recipe, filters = recipe_like(bound.stored, changes, session.notes), removed_filters(bound.stored.record)
        train = (kept - bound.removed).in_split("train")
        torch.manual_seed(seed)
        if is_removable(bound.stored):
            model = Classifier(frozen_like(bound, recipe), bound.model.example)
            fit_removable(model, train)
            return model, describe(recipe, model, filters, removable=True)
        model = Classifier(untrained_like(bound.stored, bound.model.class_count, recipe), bound.model.example)
        if fit(model, train, kept[:0], recipe, seed).diverged:
            session.notes.add("Training diverged, so the last finite epoch's weights were kept. Lower lr.")
        return model, describe(recipe, model, filters)

    return retrain
