"""Building what a method is given, for a class and for single images."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from unshortcut.algorithms.registry import Method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.images import ImageGoal
from unshortcut.engine.goals.tasks import forget_goal
from unshortcut.engine.job import Job, Limits
from unshortcut.engine.network import FrozenModel
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.inputs import lacking_rows, train_and_val
from unshortcut.pipeline.recipes import recorded_recipe, required_base, retrainer
from unshortcut.pipeline.requests import Removal
from unshortcut.session import BoundModel, Session


@dataclass(frozen=True)
class Settings:
    """What the caller of `forget` chose. Without a `method`, the default is chosen from what there is."""

    method: Method | None
    options: Mapping[str, Any] | None
    base: BaseFinder
    limits: Limits


def class_job(session: Session, bound: BoundModel, removal: Removal, settings: Settings) -> Job:
    generator = torch.Generator().manual_seed(session.seed)
    targets, forgotten = removal.classes, removal.forgotten
    relabelled = bound.images - removal.kept - bound.images.of_classes(forgotten)
    train, val, held_out = train_and_val(bound.images - relabelled, [], generator)
    original = FrozenModel.copy_of(bound.model)
    return _job(session, bound, removal.kept, settings)(
        original=original,
        goal=forget_goal(bound.model, original, train, val, forgotten, held_out, generator, settings.limits.max_loss),
        train=train,
        val=val,
        to_forget=train.of_classes(targets),
        retain=train - train.of_classes(forgotten),
        classes=targets,
        forgotten=forgotten,
    )


def image_job(
    session: Session, bound: BoundModel, removal: Removal, learned: Images, settings: Settings, *, is_retrained: bool
) -> Job:
    """`learned` are the removed rows that trained the model. With `is_retrained`, the method keeps nothing of them."""
    kept = removal.kept
    generator, retain, val = torch.Generator().manual_seed(session.seed), kept.in_split("train"), kept.in_split("val")
    original, unseen = FrozenModel.copy_of(bound.model), val[:0] if bound.record.fitted_on_val else val
    max_loss = settings.limits.max_loss
    return _job(session, bound, kept, settings)(
        original=original,
        goal=ImageGoal(
            original.predict, learned, retain, val, unseen, generator, is_exact=is_retrained, max_loss=max_loss
        ),
        train=retain + learned,
        val=val,
        to_forget=learned,
        retain=retain,
        forgotten=bound.forgotten_earlier,
    )


def _job(session: Session, bound: BoundModel, kept: Images, settings: Settings) -> partial[Job]:
    base = settings.base
    return partial(
        Job,
        kind="forget",
        model=bound.model,
        seed=session.seed,
        notes=session.notes,
        retrain=retrainer(session, bound, kept, base),
        kept=session.data.in_content_order(kept),
        base=partial(required_base, base),
        new_parameters=lambda: base.new_parameters,
        recipe=recorded_recipe(bound.record),
        # The weights alone cannot tell a frozen backbone from a run that stopped after fitting the head.
        frozen=(bound.record.provenance.plan or {}).get("frozen"),
        lacking_rows=lacking_rows(bound),
        limits=settings.limits,
        checkpoints=session.checkpoints,
    )
