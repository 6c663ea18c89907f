"""The part of `audit` that is particular to single images."""

from typing import Any

from unshortcut.api.history import removed_hashes
from unshortcut.api.session import BoundModel, Session
from unshortcut.auditing.images.membership import audit_by_image
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.copies import hashes_of
from unshortcut.datasets.images import Images
from unshortcut.datasets.named_images import ImageNames, name_images
from unshortcut.errors import InputError
from unshortcut.models.stored import weights_hash


def is_by_image(classes: list[str], attributes: list[str], images: ImageNames, forget: str | None) -> bool:
    """Beside a class or an attribute, the filter keeps its meaning for debiasing."""
    if images is not None and classes:
        raise InputError("An audit gives one verdict, so pass --class or --images, not both.")
    return images is not None or (forget is not None and not (classes or attributes))


def images_to_audit(session: Session, audited: BoundModel, images: ImageNames, forget: str | None) -> Images:
    """The named train and val rows, with their copies."""
    rows = audited.every_row
    if rows.task.is_multi_label:
        raise InputError("The audit by image needs one class per image, and this model is multi-label.")
    if len(rows.in_split("train")) in (0, len(rows)):
        raise InputError("The audit by image compares training rows with unseen ones. Give DATA train and test splits.")
    named = name_images(rows - rows.in_split("test"), images, forget, session.notes).rows
    if not len(named.in_split("train")):
        raise InputError("Those images are all val rows, and the audit by image is about training images.")
    return named


def judge_images(
    session: Session,
    audited: BoundModel,
    named: Images,
    subjects: dict[str, Subject],
    references: list[Subject],
    access: str,
) -> dict[str, Any]:
    """audit.json's `verdict`, `reason`, `access` and `images`, with what the model's record says of the images."""
    model, record = subjects["model"], audited.stored.record
    found = audit_by_image(
        model, subjects.get("original"), references, named, audited.removed, heals=access == "weights"
    )
    for note in found.pop("notes"):
        session.notes.add(note)
    judged = audited.every_row[[each["position"] for each in found["images"]["scores"]]]
    hashes, recorded = hashes_of(judged), removed_hashes(record)
    for each, content in zip(found["images"]["scores"], hashes, strict=True):
        each |= {"sha256": content, "recorded": content in recorded}
    history = [entry | {"images": len(entry["images"])} for entry in record.get("history", [])]
    is_current = bool(history) and history[-1]["weights_after"] == (
        audited.stored_hash or weights_hash(model.model.module)
    )
    found["images"] |= {"history": history, "history_ends_here": is_current}
    return found
