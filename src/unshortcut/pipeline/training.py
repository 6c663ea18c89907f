"""Retraining a model on the retained rows, by its recipe or by the user's trainer."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from unshortcut.caveats import Caveat, caveat
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier, is_close
from unshortcut.models.stored import Format
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.recipes import accuracy_on, train_like
from unshortcut.pipeline.removable import RemovableOptions
from unshortcut.pipeline.requests import Removal
from unshortcut.records import Json, Record
from unshortcut.records.provenance import BasePin
from unshortcut.records.record import Hashes
from unshortcut.session import BoundModel, Session

TRAINER_IN_DOUBT = caveat("trainer-in-doubt", "missed")
TRAINERS_BASE = caveat("trainers-base")


class ByTrainer(NamedTuple):
    model: Classifier
    plan: Json
    doubts: list[Caveat]


def by_trainer(session: Session, bound: BoundModel, rows: Images, seed: int, base: BaseFinder) -> ByTrainer:
    """The trainer's model, after control runs that test where it starts and what it reads."""
    trainer = session.trainer
    assert trainer
    model, doubts, assumptions = trainer.checked(bound.model, rows, bound.every_row, seed, base.weights)
    session.notes.extend(map(TRAINERS_BASE.says, assumptions))
    plan = {"start": "trainer", "trainer": trainer.code.name, "code": trainer.code.digest, "checked": True}
    return ByTrainer(model, plan, [TRAINER_IN_DOUBT.says(f"The result is not exact. {doubt}") for doubt in doubts])


@torch.no_grad()
def adopted(bound: BoundModel, model: Classifier, name: str) -> Classifier:
    """A module is handed back as it is. A file's format is kept, so the new weights must fit MODEL's layers."""
    if type(bound.stored.format) is Format:
        return model
    ours = bound.model
    shapes = [{key: tensor.shape for key, tensor in each.module.state_dict().items()} for each in (ours, model)]
    if shapes[0] == shapes[1]:
        ours.restore(model.snapshot())
    if shapes[0] != shapes[1] or not is_close(ours(model.example).logits, model(model.example).logits):
        raise InputError(
            f"{name} returned another architecture than MODEL's, so it cannot be saved in MODEL's format. "
            "Return the same layers, or pass MODEL as an nn.Module."
        )
    return ours


def trained_by_recipe(
    session: Session,
    bound: BoundModel,
    removal: Removal,
    base: BaseFinder,
    seed: int,
    changes: dict[str, Any] | None = None,
    *,
    removable: RemovableOptions | None,
    curves_by: Sequence[str] | None = None,
) -> Made:
    start = time.perf_counter()
    trained = train_like(session, bound, base, removal.kept, seed, changes or {}, removable, curves_by=curves_by)
    recipe = trained.recipe | {"without": list(dict.fromkeys(trained.recipe["without"] + removal.request.filters))}
    report: Json = {"options": recipe, "curves": trained.curves, "validation": _validation(trained.val_accuracy)}
    fields = {"recipe": recipe, "missed": trained.missed, "selected_on_val": trained.selected_on_val}
    if removable:
        report |= {"rows_read": trained.rows_read, "attributes": removable.balance}
    is_from_base = trained.plan.start == "base"
    return Made(
        model=trained.model,
        record=_record(session, seed, start, report=report, debiased=bool(removable and removable.balance), **fields),
        removal=removal,
        rows=removal.kept,
        plan=trained.plan.described,
        seed=seed,
        removable_head=trained.removable_head,
        started_from=base if is_from_base and base() else None,
        base=base.pin if is_from_base else BasePin(),
        consulted=base.consulted,
    )


def trained_by_trainer(session: Session, bound: BoundModel, removal: Removal, base: BaseFinder, seed: int) -> Made:
    start, rows = time.perf_counter(), session.data.in_content_order(removal.kept)
    model, plan, doubts = by_trainer(session, bound, rows, seed, base)
    report = {"options": {}, "curves": [], "validation": _validation(accuracy_on(model, rows.in_split("val")))}
    record = _record(session, seed, start, report=report, recipe=bound.record.recipe)
    return Made(
        model=model, record=record, removal=removal, rows=rows, plan=plan, seed=seed, base=base.pin, doubts=doubts
    )


def _record(session: Session, seed: int, start: float, **fields: Any) -> Record:
    seconds, hashes = time.perf_counter() - start, Hashes(data=session.data.listing.digest)
    return Record(job="train", method="train", seed=seed, seconds=seconds, access="weights", hashes=hashes, **fields)


def _validation(accuracy: float | None) -> Json:
    return {} if accuracy is None else {"accuracy": accuracy}
