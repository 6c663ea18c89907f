"""The part of `forget` that is particular to single images."""

from typing import Any

from unshortcut.algorithms.registry import METHODS
from unshortcut.algorithms.retraining import rewind
from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.job import Job
from unshortcut.errors import InputError
from unshortcut.options import build_options
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.recipes import recorded_recipe
from unshortcut.pipeline.requests import Removal
from unshortcut.pipeline.unlearning import Run
from unshortcut.records import Json
from unshortcut.removal.jobs import Settings, image_job
from unshortcut.session import BoundModel, Session

FROM_BASE, BY_RECIPE = "refit", "retrain"

CLASS_EMPTIED = caveat("class-emptied")
APPROXIMATE = caveat("approximate")
BASE_UNKNOWN = caveat("base-unknown")


def forget_images(session: Session, bound: BoundModel, removal: Removal, settings: Settings) -> Made:
    method = settings.method or METHODS[_default(session, bound, settings)]
    options: Any = build_options(method.options, settings.options, method.name)
    learned = _learned(session, bound, removal.rows, removal.kept.in_split("train"))
    is_retrained = method.retrains and (
        method.name not in rewind.NAMES or settings.base() is not None or not recorded_recipe(bound.record).pretrained
    )
    if not is_retrained and removal.request.hashes & bound.record.provenance.unlabelled:
        raise InputError(
            "Some of those images went in by debias --unlabelled, and only a method that retrains can remove "
            "them. Name the base with --base and leave --method out, or debias the original again without them."
        )
    run = Run(session, bound, removal, method, options, settings.base)
    job = image_job(session, bound, removal, learned, settings, is_retrained=is_retrained)
    made = run.made(job, run.outcome(job), report(removal, job))
    if not is_retrained:
        session.notes.add(
            APPROXIMATE,
            "This result is approximate, and was checked only against val images. Audit it with --retrain 1 "
            "before reporting the images as removed.",
        )
    return made


def report(removal: Removal, job: Job) -> Json:
    named = removal.named
    assert named
    copies = len({*named.copies} & {*removal.rows.table["file_name"]})
    counts = {"count": len(removal.rows), "copies": copies, "matches": named.matches}
    return {"forget": next(iter(named.filters), None), "images": counts, "retain_checked": bool(len(job.val))}


def _learned(session: Session, bound: BoundModel, named: Images, retain: Images) -> Images:
    """The named rows that may have shaped the model. A val row may, unless the record rules it out."""
    record = bound.record
    learned = named if record.fitted_on_val or not len(named.in_split("train")) else named.in_split("train")
    is_same_data = record.hashes.data == session.data.listing.digest
    if (
        is_same_data
        and len(named)
        and not (len(named.in_split("train")) or record.fitted_on_val or record.selected_on_val)
    ):
        raise InputError("Those images are all val rows, which the model never learned from. Name training images.")
    if len(retain) == 1:
        raise InputError("That would leave one train image. Add the images that stay to DATA.")
    if len(retain) and (emptied := set(learned.present) - {*retain.present, *bound.forgotten_earlier}):
        name = bound.classes.name(min(emptied))
        session.notes.add(CLASS_EMPTIED, f"No train image of {name!r} is left, so the model may no longer predict it.")
    return learned


def _default(session: Session, bound: BoundModel, settings: Settings) -> str:
    if bound.record.is_removable or settings.base.is_from_scratch:
        return BY_RECIPE
    if settings.base() is None and not settings.base.problem:
        session.notes.add(
            BASE_UNKNOWN, "The model's base is unknown, so the result cannot be exact. Name it with --base."
        )
    return FROM_BASE
