"""`forget`, once the model is open: from what is named to the stored result."""

from dataclasses import dataclass, replace

from unshortcut.algorithms.registry import METHODS
from unshortcut.datasets.image_lists import some_of
from unshortcut.datasets.named_images import ImageNames
from unshortcut.errors import InputError
from unshortcut.models.dropped import require_droppable
from unshortcut.pipeline.finish import Finished, finish
from unshortcut.pipeline.fit import require_fit
from unshortcut.pipeline.requests import removal_of
from unshortcut.progress import log
from unshortcut.removal import subtraction
from unshortcut.removal.access import Access
from unshortcut.removal.classes import forget_classes, outputs_to_forget
from unshortcut.removal.images import forget_images
from unshortcut.removal.jobs import Settings
from unshortcut.session import BoundModel, Session


@dataclass(frozen=True)
class Asked:
    """Either `classes`, or rows by `images` and `filter`."""

    classes: list[str]
    images: ImageNames
    filter: str | None
    ticket: str | None
    access: Access | None
    drop_output: bool


def remove(session: Session, bound: BoundModel, asked: Asked, settings: Settings) -> Finished:
    if not (head := subtraction.removable_head_for(bound, settings)):
        session.data.listing.verify()
        require_fit(session, bound)
    targets = outputs_to_forget(session, bound, asked.classes) if asked.classes else []
    if asked.drop_output:
        require_droppable(bound.stored, bound.model, {*bound.dropped, *targets})
    filters = [] if asked.filter is None else [asked.filter]
    removal = removal_of(session, bound, targets, asked.images, filters, asked.ticket)
    tests = [each.name or "" for each in removal.request.test_files]
    is_idle = not (len(removal.rows) or removal.request.hashes & bound.record.provenance.unlabelled)
    if removal.named and is_idle and not tests:
        raise InputError("Those images were removed already, and DATA no longer holds them. See audit --replay.")
    if head and subtraction.covers_core(head, removal):
        if settings.method:
            raise InputError("The request covers core rows, which trained the backbone. Use --method retrain.")
        log.info("The request covers core rows, which trained the backbone, so the model is trained again.")
        head, settings = None, replace(settings, method=METHODS["retrain"])
    if head:
        made = subtraction.subtract(session, bound, head, removal, settings)
    elif removal.named and is_idle:
        raise InputError(
            f"{some_of(tests)}: these are test rows, which the model never learned from. Name training images."
        )
    elif removal.named:
        made = forget_images(session, bound, removal, settings)
    else:
        made = forget_classes(session, bound, removal, asked.access, settings)
    return finish(session, bound, made, targets if asked.drop_output else ())
