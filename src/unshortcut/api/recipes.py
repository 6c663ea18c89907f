"""Training a model's architecture again, as its record says that it was trained."""

from dataclasses import asdict, fields, replace
from typing import Any

from torch import nn

from unshortcut.engine.training import Recipe
from unshortcut.models.classifier import Classifier
from unshortcut.models.stored import StoredModel
from unshortcut.options import build_options
from unshortcut.progress import Notes


def recipe_like(stored: StoredModel, changes: dict[str, Any], notes: Notes) -> Recipe:
    recorded = stored.record.get("recipe")
    if not recorded:
        notes.add("The model's record has no training recipe, so train's defaults were used.")
    known = {field.name for field in fields(Recipe)}
    recipe = build_options(Recipe, {k: v for k, v in (recorded or {}).items() if k in known} | changes, "train")
    if recipe.pretrained and stored.format.pretrained_name is None:
        notes.add("The weights that this model started from are unknown, so training starts from random ones.")
        return replace(recipe, pretrained=False)
    return recipe


def untrained_like(stored: StoredModel, class_count: int, recipe: Recipe) -> nn.Module:
    return stored.format.untrained(stored.module, class_count, recipe.pretrained)


def describe(recipe: Recipe, model: Classifier, without: list[str]) -> dict[str, Any]:
    return asdict(recipe) | {"lr": recipe.rate_for(model), "without": without}
