"""An audit's references: checking the ones that were given, and training more."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from unshortcut import records
from unshortcut.api.bases import BaseFinder
from unshortcut.api.recipes import train_like
from unshortcut.api.session import BoundModel, Session
from unshortcut.auditing.classes.verdict import REMEMBERED_ABOVE
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.models.loading import ModelSource
from unshortcut.models.stored import weights_hash
from unshortcut.progress import log

MAX_RETRAINED = 20
# Keeps these seeds apart from the small ones that users train with.
FIRST_SEED = 1000

_FIX = "Train one with `unshortcut train --like MODEL --without CLASS`, or pass --retrain 1."


def hash_of(bound: BoundModel) -> str:
    return bound.stored_hash or weights_hash(bound.model.module)


def check_references(audited: BoundModel, original: BoundModel | None, references: list[BoundModel]) -> None:
    """Refuse a reference that cannot stand for retraining, from what is known without running it."""
    # An exact result is a retraining, and may equal an honest reference bit for bit.
    is_exact = audited.stored.record.get("exact") and audited.stored.record.get("job") == "forget"
    taken = {hash_of(original): "the original"} if original else {}
    for number, reference in enumerate(references, 1):
        record, weights = reference.stored.record, hash_of(reference)
        if weights == hash_of(audited) and not (is_exact and record.get("job") == "train"):
            raise InputError(f"Reference {number} is the audited model itself. {_FIX}")
        if weights in taken:
            raise InputError(f"Reference {number} has the same weights as {taken[weights]}. {_FIX}")
        taken[weights] = f"reference {number}"
        if odd := set(reference.classes.names) ^ set(audited.classes.names):
            raise InputError(f"Reference {number} has other labels than the model, such as {min(odd)!r}. {_FIX}")
        if record.get("job") == "forget" and not record.get("exact"):
            raise InputError(f"Reference {number} was made by unlearning, so it once saw what is to go. {_FIX}")


def check_never_predicted(references: list[Subject]) -> None:
    for number, subject in enumerate(references, 1):
        for index in subject.classes:
            images = subject.test.of_classes([index])
            share = 100 * (subject.logits(images).argmax(1) == index).double().mean()
            if share > REMEMBERED_ABOVE:
                raise InputError(
                    f"Reference {number} recognises {share:.0f}% of {images.table['label'].iloc[0]!r}, and a model "
                    f"that never saw a class does not predict it. {_FIX}"
                )


def base_of(session: Session, bound: dict[str, BoundModel], given: ModelSource | None) -> BoundModel | None:
    """The base of the original if there is one, since unlearning may have moved the model far."""
    child = bound.get("original", bound["model"])
    record = child.stored.record
    if "base" in bound["model"].stored.record:
        record = record | {"base": bound["model"].stored.record["base"]}
    found = BaseFinder(session, replace(child, stored=replace(child.stored, record=dict(record))), given)()
    return None if found is None else replace(child, model=found)


def train_references(
    session: Session,
    template: BoundModel,
    left_out: Images,
    classes: list[str],
    base: ModelSource | None,
    count: int,
    seed: int,
) -> list[BoundModel]:
    """Train as `template` was trained, without the rows `left_out` and those that it had lost before."""
    gone = list(dict.fromkeys([*template.forgotten_earlier, *template.outputs_named(classes)]))
    kept = template.images - left_out - template.images.of_classes(gone)
    if lacking := set(range(template.model.class_count)) - {*gone, *kept.in_split("train").present}:
        name = template.classes.name(min(lacking))
        raise InputError(
            f"--retrain needs the training images, and DATA has no train rows of {name!r}. "
            "Add them, or pass a reference as --retrained."
        )
    template = replace(template, stored=replace(template.stored, record=dict(template.stored.record)))
    finder = BaseFinder(session, template, base)
    references = []
    for turn in range(count):
        log.info("Training reference %d of %d.", turn + 1, count)
        own_seed = (seed + FIRST_SEED + turn) % 2**32
        trained = train_like(session, template, finder, kept, own_seed)
        model, recipe = trained.model, trained.recipe
        record: dict[str, Any] = {"format_version": records.FORMAT_VERSION, "job": "train", "method": "train"}
        record |= {"seed": own_seed, "recipe": recipe}
        record |= {"forgotten_classes": [template.classes.name(index) for index in gone]}
        stored = replace(template.stored, module=model.module, record=record)
        references.append(replace(template, stored=stored, model=model, stored_hash=None))
    return references


def save_reference(reference: BoundModel, folder: Path) -> None:
    folder.mkdir()
    saved = reference.stored.format.save(reference.model.release(), folder)
    records.write_json(folder / records.RECORD_FILE, reference.stored.record | saved)
