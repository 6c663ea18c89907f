"""Training a model's architecture again: as its record says that it was trained, or as a plan says."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.network import Network
from unshortcut.engine.recipe import Plan, Recipe, Trained, unfitted
from unshortcut.engine.removable import RemovableHead, backbone_hash, is_still_frozen
from unshortcut.engine.steps import Diverged
from unshortcut.engine.training import Curves, Learner, follow, seeded
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.initialisation import untrained
from unshortcut.options import build_options
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.removable import (
    RemovableOptions,
    core_of,
    entries_for,
    fitted_head,
    recorded_entries,
    stored_head,
)
from unshortcut.records import Record
from unshortcut.session import BoundModel, Session
from unshortcut.session.data import Data

NO_RECIPE = caveat("recipe-unknown")
FROM_NOISE = caveat("trained-from-noise")
KEPT_FROZEN = caveat("backbone-kept-frozen")

# Arguments of `train` that learn the embedded images in seconds, with no download.
TINY_RECIPE: dict[str, Any] = {"arch": "test_resnet", "size": 32, "epochs": 6, "lr": 3e-3, "batch_size": 32}
TINY_RECIPE |= {"pretrained": False, "augment": False}


def recorded_recipe(record: Record, changes: dict[str, Any] | None = None) -> Recipe:
    """train's defaults stand in where the record has no recipe."""
    known = {field.name for field in fields(Recipe)}
    settings = {key: value for key, value in (record.recipe or {}).items() if key in known}
    return build_options(Recipe, settings | (changes or {}), "train")


def required_base(base: BaseFinder) -> Classifier | None:
    """The base, or None. Random weights never replace a base that the model names."""
    if base.problem:
        raise InputError(base.problem)
    return base()


def rebuild(
    data: Data, bound: BoundModel, base: Classifier | None, kept: Images, plan: dict[str, Any], seed: int
) -> Classifier:
    """The weights that `plan` gives from the base and the rows that stay. `bound` gives none of its own."""
    chosen, train = Plan.from_json(plan), kept.in_split("train")
    if chosen.start == "base" and base is None:
        raise InputError("The model started from a base, which cannot be had. Name it with --base.")
    seed = seed if chosen.backbone_seed is None else chosen.backbone_seed
    model = starting_model(bound, base if chosen.start == "base" else None, seed)
    if chosen.backbone_seed is None:
        follow(chosen, model, train, seed)
    else:
        entries = recorded_entries(data, train, bound.history.removable_head)
        if chosen.stages:
            follow(chosen, model, train[entries["is_core"].to_numpy()], seed)
        RemovableHead.of(model, train, entries).assign_head(model)
    return model


def train_like(
    session: Session,
    bound: BoundModel,
    base: BaseFinder,
    kept: Images,
    seed: int,
    changes: dict[str, Any],
    removable: RemovableOptions | None,
    *,
    share: float = 1.0,
    curves_by: Sequence[str] | None = None,
) -> Trained:
    """A new model of `bound`'s architecture, by its recipe with `changes`, from the train and val rows of `kept`.

    `share` cuts the training short. With `curves_by`, each epoch is scored by class and by those columns.
    """
    bound.history.require()
    kept = session.data.in_content_order(kept - bound.removed)
    train, val = kept.in_split("train"), kept.in_split("val")
    if not bound.record.recipe:
        session.notes.add(NO_RECIPE, "The model's record has no training recipe, so train's defaults were used.")

    def tuned(train: Images, val: Images) -> Trained:
        model, recipe = _start(session, bound, base, seed, changes)
        if removable and not len(train):
            return Trained(model, asdict(recipe), Plan(recipe.start))
        return _fine_tuned(session, base, model, recipe, train, val, seed, share, curves_by)

    if removable:
        is_same = recorded_recipe(bound.record, changes) == recorded_recipe(bound.record)
        trained = _removable(session.data, bound, train, removable, seed, tuned, is_same_recipe=is_same)
        trained = replace(trained, val_accuracy=accuracy_on(trained.model, val))
    else:
        trained = tuned(train, val)
    return replace(trained, recipe=trained.recipe | {"without": bound.record.filters})


def _start(
    session: Session, bound: BoundModel, base: BaseFinder, seed: int, changes: dict[str, Any]
) -> tuple[Classifier, Recipe]:
    recipe = recorded_recipe(bound.record, changes)
    start = required_base(base) if recipe.pretrained else None
    if start is None and changes.get("pretrained"):
        raise InputError("The model descends from no known pretrained weights. Name them with --base.")
    if recipe.pretrained and start is None:
        text = "The weights that this model started from are unknown, so training starts from random ones."
        session.notes.add(FROM_NOISE, f"{text} If it was fine-tuned, name its base with --base.")
    return starting_model(bound, start, seed), replace(recipe, pretrained=start is not None)


def _removable(
    data: Data,
    bound: BoundModel,
    train: Images,
    settings: RemovableOptions,
    seed: int,
    tuned: Callable[[Images, Images], Trained],
    *,
    is_same_recipe: bool,
) -> Trained:
    """The backbone is a function of the core rows alone, so it is kept for as long as they are the same."""
    record, earlier = bound.record, stored_head(bound)
    entries, recorded = entries_for(data, train, settings, earlier), record.recipe or {}
    core = core_of(entries)
    if core or recorded.get("core_rows"):
        is_kept = bool(earlier and is_same_recipe and core == core_of(earlier.entries))
    else:
        is_kept = is_still_frozen(bound.model, record)
    if is_kept:
        recipe, seed = recorded_recipe(record), recorded.get("backbone_seed", record.seed)
        stages = Plan.from_json(record.provenance.plan or {}).stages if core else []
        trained = Trained(bound.model.copy(), asdict(recipe), Plan(recipe.start, stages))
    else:
        # Val rows can be removed too, so they must not influence the backbone.
        trained = tuned(train[entries["is_core"].to_numpy()], train[:0])
    # An audit's reference reuses nothing of the audited model.
    head, rows_read = fitted_head(trained.model, train, entries, earlier if is_kept and not data.reads_test else None)
    head.assign_head(trained.model)
    described = {"removable": True, **asdict(settings), "core_rows": len(core)}
    described |= {"backbone": backbone_hash(trained.model), "backbone_seed": seed}
    plan = replace(trained.plan, backbone_seed=seed)
    return replace(trained, recipe=trained.recipe | described, plan=plan, removable_head=head, rows_read=rows_read)


def _fine_tuned(
    session: Session,
    base: BaseFinder,
    model: Classifier,
    recipe: Recipe,
    train: Images,
    val: Images,
    seed: int,
    share: float,
    curves_by: Sequence[str] | None,
) -> Trained:
    learner = Learner(model, train, seed, session.checkpoints)
    recipe = recipe.settled(model, train)
    *head, training = recipe.stages(
        len(train), model.class_count, share, unfitted(model, base.new_parameters if recipe.pretrained else [])
    )
    frozen = None
    for stage in head:
        learner.run(stage)
        frozen = (accuracy_on(model, val), model.snapshot()) if model.head and len(val) else None
    try:
        learner.run(training, val=None if curves_by is None else val, columns=curves_by or ())
        missed = _worse_than_guessing(learner.curves, model.class_count)
    except Diverged:
        missed = ["Training diverged, so the last finite epoch's weights were kept. Lower --lr."]
    accuracy = accuracy_on(model, val)
    if frozen and frozen[0] is not None and accuracy is not None and frozen[0] > accuracy:
        session.notes.add(
            KEPT_FROZEN,
            f"The frozen backbone scored {frozen[0]:.1f}% on the val rows and the fine-tuned one {accuracy:.1f}%, "
            "so only the head was kept.",
        )
        learner.go_back(frozen[1], len(head))
        accuracy = frozen[0]
    plan = Plan(recipe.start, learner.stages)
    return Trained(model, asdict(recipe), plan, learner.curves, missed, accuracy, selected_on_val=frozen is not None)


def retrainer(
    session: Session, bound: BoundModel, kept: Images, base: BaseFinder
) -> Callable[[dict[str, Any], float], Trained]:
    """Trains on every kept train row, those held out for validation included, as the original was."""
    removable = RemovableOptions.recorded(bound.record)
    return lambda changes, share: train_like(session, bound, base, kept, session.seed, changes, removable, share=share)


def starting_model(bound: BoundModel, base: Classifier | None, seed: int) -> Classifier:
    if base:
        return base.copy()
    if bound.model.prompts is not None:
        raise InputError(
            "An image-text model learned from its makers' data, so it cannot be trained again on DATA. "
            "Leave retraining out, or fine-tune a classifier with train."
        )
    with seeded(seed, bound.model.device):
        return untrained(bound.model)


def accuracy_on(model: Classifier, val: Images) -> float | None:
    return 100 * val.task.correct(Network(model).predict(val), val.truth).double().mean().item() if len(val) else None


def _worse_than_guessing(curves: Curves, class_count: int) -> list[str]:
    last = [point for point in curves if point["split"] == "train" and point["epoch"] == curves[-1]["epoch"]]
    loss = sum(point["loss"] * point["count"] for point in last) / max(sum(point["count"] for point in last), 1)
    if loss > 3 * math.log(class_count):
        return [f"The last epoch's loss, {loss:.3g}, is far worse than guessing. Lower --lr."]
    return []
