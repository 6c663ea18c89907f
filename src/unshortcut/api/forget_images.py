"""The part of `forget` that is particular to single images."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from unshortcut.algorithms.registry import find_method
from unshortcut.api.bases import BaseFinder
from unshortcut.api.history import Removal, hashed_kind
from unshortcut.api.jobs import image_job
from unshortcut.api.result import Result
from unshortcut.api.session import BoundModel, Session
from unshortcut.api.unlearning import run_method
from unshortcut.datasets.named_images import NamedImages
from unshortcut.engine.job import Job, Limits
from unshortcut.engine.removable import Ledger
from unshortcut.errors import InputError
from unshortcut.options import build_options


def forget_images(
    session: Session,
    bound: BoundModel,
    named: NamedImages,
    method: str | None,
    options: Mapping[str, Any] | None,
    *,
    base: BaseFinder,
    ledger: Ledger | None,
    seed: int,
) -> Result:
    record = bound.stored.record
    learned = named.rows if record.get("fitted_on_val") else named.rows.in_split("train")
    if not len(learned):
        raise InputError("Those images are all val rows, which the model never learned from. Name training images.")
    chosen = find_method(method or _default(session, bound, base, ledger), "forget", for_images=True)
    settings: Any = build_options(chosen.options, options, chosen.name)
    kept = bound.images - named.rows - bound.images.of_classes(bound.forgotten_earlier)
    retain, val = kept.in_split("train"), kept.in_split("val")
    if chosen.name == "subtract":
        learned = learned - bound.removed
        if not len(retain):
            session.notes.add("DATA holds only these images, so the training data was not searched for copies of them.")
    elif len(retain) == 1:
        raise InputError("That would leave one train image. Add the images that stay to DATA.")
    elif len(retain) and (emptied := set(learned.present) - {*retain.present, *bound.forgotten_earlier}):
        name = bound.classes.name(min(emptied))
        session.notes.add(f"No train image of {name!r} is left, so the model may no longer predict that class.")

    is_exact = chosen.name in ("retrain", "subtract") or (chosen.name == "refit" and base() is not None)

    make_job = partial(image_job, session, bound, learned, kept, base, ledger, Limits(), is_fresh=is_exact)

    def describe_job(job: Job) -> dict[str, Any]:
        if not is_exact:
            session.notes.add(
                "This result is approximate, and was checked only against val images. Audit it with --retrain 1 "
                "before reporting the images as removed."
            )
        if not len(val) and chosen.name != "subtract":
            session.notes.add("DATA has no val rows, so accuracy on unseen images was not measured.")
        counts = {"count": len(named.rows), "copies": named.copies}
        return {"classes": [], "forget": named.filter, "images": counts, "retain_checked": bool(len(val))}

    removal = Removal((), [named.filter] if named.filter else [], named.hashes, hashed_kind(named.rows))
    return run_method(session, bound, make_job, chosen, settings, describe_job, removal)


def _default(session: Session, bound: BoundModel, base: BaseFinder, ledger: Ledger | None) -> str:
    recipe = bound.stored.record.get("recipe") or {}
    if ledger:
        return "subtract"
    if recipe.get("removable") or recipe.get("pretrained") is False:
        session.notes.add("The model has neither a base nor sums to go back to, so it was trained again by its recipe.")
        return "retrain"
    if base() is None:
        session.notes.add("The model's base is unknown, so the result cannot be exact. Name it with --base.")
    return "refit"
