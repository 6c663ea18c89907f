import math
import time
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from unshortcut.api.history import Removal, hashed_kind, removed_filters
from unshortcut.api.recipes import describe, frozen_like, is_removable, recipe_like, untrained_like
from unshortcut.api.result import Result, finish
from unshortcut.api.session import BoundModel, DataSource, Names, Session, as_names
from unshortcut.api.shared import Shared, takes_shared
from unshortcut.datasets.copies import hashes_of
from unshortcut.datasets.filters import format_filter, matching, parse_filter, split_by_filter
from unshortcut.datasets.images import Images
from unshortcut.datasets.named_images import ImageNames, name_images
from unshortcut.engine.network import Network
from unshortcut.engine.removable import fit_removable
from unshortcut.engine.training import Recipe, Training, fit
from unshortcut.errors import InputError
from unshortcut.models.formats.timm import new_timm
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.options import build_options

DEFAULT_ARCH = "resnet18.a1_in1k"


@takes_shared
def train(
    data: DataSource,
    *,
    out: PathLike | None = None,
    private: PathLike | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    weight_decay: float | None = None,
    pretrained: bool | None = None,
    augment: bool | None = None,
    like: ModelSource | None = None,
    without: Names = None,
    without_images: ImageNames = None,
    removable: bool | None = None,
    attributes: Names = None,
    **shared: Unpack[Shared],
) -> Result:
    """Train a timm classifier, or with `like`, another model's architecture by its recipe.

    `without` leaves out classes or filtered rows. A class that is left out keeps its output.
    `removable` fits only the head, in closed form, so that `forget` can take images out of it exactly.
    """
    session = Session(
        data,
        shared,
        out=out,
        private=private,
        other_inputs=[like, without_images],
        multi_label=True,
    )
    given = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "weight_decay": weight_decay}
    given |= {"pretrained": pretrained, "augment": augment}
    changes = {key: value for key, value in given.items() if value is not None}
    recipe = build_options(Recipe, changes, "train")
    arch, size = session.hints.arch, session.hints.size
    if size is not None and size < 1:
        raise InputError(f"--size must be at least 1, but got {size}.")
    if attributes is None:
        columns = [c for c in session.listing.likely_attributes() if (session.listing.table[c] != "").all()]
    else:
        columns = session.listing.attribute_columns(as_names(attributes))
    with repeatable(session.seed, session.device):
        if like is None:
            names = sorted(
                {session.label_map.get(label, label) for label in session.listing.label_names()},
                key=_natural,
            )
            if len(names) < 2:
                raise InputError(f"Training needs two classes or more, and DATA has only {names[0]!r}.")
            bound = session.join(
                new_timm(arch or DEFAULT_ARCH, names, size, recipe.pretrained, session.listing.multi_label)
            )
        else:
            template = session.open(like)
            recipe = recipe_like(template.stored, changes, session.notes)
            torch.manual_seed(session.seed)
            removable = is_removable(template.stored) if removable is None else removable
            count = template.model.class_count
            module = frozen_like(template, recipe) if removable else untrained_like(template.stored, count, recipe)
            bound = session.join(replace(template.stored, module=module))
        classes, filters = _exclusions(bound, as_names(without))
        data_hash = session.listing.verify()
        gone, filtered = list(dict.fromkeys(bound.forgotten_earlier + classes)), _matched(bound.images, filters)
        rows, hashes = bound.images - bound.images.of_classes(gone) - filtered, hashes_of(filtered)
        if without_images is not None:
            named = name_images(bound.every_row, without_images, None, session.notes)
            rows, hashes = rows - named.rows, hashes + named.hashes
        names = [bound.classes.name(index) for index in classes]
        removal = Removal(names, filters, hashes, hashed_kind(filtered))
        start = time.perf_counter()
        ledger, val = None, rows.in_split("val")
        if removable:
            _require_no_steps(changes)
            ledger, training = fit_removable(bound.model, rows.in_split("train")), Training([])
        else:
            training = fit(bound.model, rows.in_split("train"), val, recipe, session.seed, columns)
        seconds = time.perf_counter() - start
        validation = _validation(session, bound, training, val)
    described = describe(
        recipe,
        bound.model,
        list(dict.fromkeys(removed_filters(bound.stored.record) + filters)),
        removable=bool(removable),
    )
    missed = _missed(training, bound.model.class_count)
    fields = {"job": "train", "method": "train", "options": described, "seed": session.seed, "seconds": seconds}
    fields |= {"goal_met": not missed, "missed": missed, "recipe": described, "curves": training.curves}
    fields |= {"forgotten_classes": [bound.classes.name(index) for index in gone], "exact": True, "access": "weights"}
    fields |= {"validation": validation, "fitted_on_val": False, "selected_on_val": False}
    fields |= {"base": bound.stored.record["base"]} if "base" in bound.stored.record else {}
    return finish(session, bound, fields | {"hashes": {"weights": None, "data": data_hash}}, removal, ledger=ledger)


def _require_no_steps(changes: dict[str, Any]) -> None:
    if idle := sorted(changes.keys() - {"pretrained"}):
        raise InputError(f"--removable solves the head without steps, so --{idle[0].replace('_', '-')} does not apply.")


def _validation(session: Session, bound: BoundModel, training: Training, val: Images) -> dict[str, float]:
    if not len(val):
        session.notes.add("DATA has no val rows and nothing was held out, so accuracy on unseen images is not known.")
        return {}
    last = [p for p in training.curves if p["split"] == "val" and p["epoch"] == training.curves[-1]["epoch"]]
    if last:
        return {"accuracy": sum(p["accuracy"] * p["count"] for p in last) / sum(p["count"] for p in last)}
    return {"accuracy": 100 * val.task.correct(Network(bound.model).predict(val), val.truth).double().mean().item()}


def _matched(images: Images, filters: list[str]) -> Images:
    hits = [matching(images.table, parse_filter(text)) for text in filters]
    return images[np.any(hits, axis=0)] if hits else images[:0]


def _missed(training: Training, class_count: int) -> list[str]:
    if training.diverged:
        return ["Training diverged, so the last finite epoch's weights were kept. Lower --lr."]
    if not training.curves:
        return []
    last = [p for p in training.curves if p["split"] == "train" and p["epoch"] == training.curves[-1]["epoch"]]
    loss = sum(point["loss"] * point["count"] for point in last) / sum(point["count"] for point in last)
    if loss > 3 * math.log(class_count):
        return [f"The last epoch's loss, {loss:.3g}, is far worse than guessing. Lower --lr."]
    return []


def _exclusions(bound: BoundModel, without: list[str]) -> tuple[list[int], list[str]]:
    """Sort `without` into classes and filters."""
    table = bound.every_row.in_split("train").table
    known = {*table["label"], *bound.classes.names}
    filters = [text for text in without if "=" in text and text not in known]
    classes = bound.outputs_named(text for text in without if text not in filters)
    for text in filters:
        split_by_filter(table, parse_filter(text))
    return classes, [format_filter(parse_filter(text)) for text in filters]


def _natural(name: str) -> tuple[bool, int, str]:
    """Puts 2 before 10, so that numbered classes keep their numbers as outputs."""
    digits = name.removeprefix("#")
    return (False, int(digits), name) if digits.isdecimal() else (True, 0, name)
