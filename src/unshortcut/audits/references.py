"""An audit's references: checking the ones that were given, and training more."""

from dataclasses import replace
from pathlib import Path

from unshortcut.auditing.subject import Subject
from unshortcut.auditing.verdict import REMEMBERED_ABOVE
from unshortcut.caveats import Notes
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.models.loading import ModelSource
from unshortcut.models.stored import Format
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.finish import record_of
from unshortcut.pipeline.provenance import provenance_of
from unshortcut.pipeline.removable import RemovableOptions
from unshortcut.pipeline.requests import Removal, request_for
from unshortcut.pipeline.training import trained_by_recipe, trained_by_trainer
from unshortcut.progress import log
from unshortcut.records.store import SUFFIX, Store
from unshortcut.session import BoundModel, Session
from unshortcut.session.output import save_model

MAX_RETRAINED = 20
# Keeps these seeds apart from the small ones that users train with.
FIRST_SEED = 1000

_FIX = "Pass a model that was trained without it, or leave this one out for the audit to say how to get one."


def check_references(audited: BoundModel, original: BoundModel | None, references: list[BoundModel]) -> None:
    """Refuse a reference that cannot stand for retraining, from what is known without running it."""
    # An exact result is a retraining, and may equal an honest reference bit for bit.
    is_exact = audited.record.exact and audited.record.job == "forget"
    taken = {original.weights: "the original"} if original else {}
    for number, reference in enumerate(references, 1):
        record, weights = reference.record, reference.weights
        if weights == audited.weights and not (is_exact and record.job == "train"):
            raise InputError(f"Reference {number} is the audited model itself. {_FIX}")
        if weights in taken:
            raise InputError(f"Reference {number} has the same weights as {taken[weights]}. {_FIX}")
        taken[weights] = f"reference {number}"
        if odd := set(reference.classes.names) ^ set(audited.classes.names):
            raise InputError(f"Reference {number} has other labels than the model, such as {min(odd)!r}. {_FIX}")
        if record.job == "forget" and not record.exact:
            raise InputError(f"Reference {number} was made by unlearning, so it once saw the removed data. {_FIX}")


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
    """The base of `bound["model"]`, bound to DATA as that model is."""
    base = BaseFinder(session, bound["model"], given)()
    return replace(bound["model"], model=base) if base else None


def obstacle(session: Session, template: BoundModel, forgotten: list[str], base: BaseFinder) -> str | None:
    """Why no model can be trained like `template` without the classes `forgotten`, with the way out."""
    if not (template.model.has_weights or session.trainer):
        return (
            "The model can only be queried, as an ONNX file can. Pass the checkpoint from before the removal as "
            "--original, your training function as --trainer, or a reference as --retrained."
        )
    staying = set(range(template.model.class_count)) - {*template.forgotten_earlier, *template.outputs_named(forgotten)}
    if lacking := staying - {*template.images.in_split("train").present}:
        return (
            f"DATA has no train rows of {len(lacking):,} of the {len(staying):,} classes that stay, such as "
            f"{template.classes.name(min(lacking))!r}. It takes all the training images."
        )
    return None if session.trainer else base.problem


def train_references(
    session: Session,
    template: BoundModel,
    audited: BoundModel,
    left_out: Images,
    classes: list[str],
    base: BaseFinder,
    count: int,
) -> list[BoundModel]:
    """Train as `template` was trained, without `classes`, the rows `left_out` and all that `audited` has lost."""
    forgotten = list(dict.fromkeys([*template.forgotten_earlier, *template.outputs_named(classes)]))
    kept = template.images - left_out - audited.withheld - template.withheld - template.images.of_classes(forgotten)
    # Whatever is trained like a reference must leave the same rows out.
    request = request_for(session.data, left_out - audited.removed)
    covered = replace(audited.coverage, hashes=audited.coverage.hashes | request.hashes, doubts=[], waiting=set())
    covered.screened = frozenset() if request else covered.screened
    removal = Removal(request, audited.record.history, [], covered, [], forgotten, None, left_out, kept)
    references, made = [], None
    for turn in range(count):
        log.info("Training reference %d of %d.", turn + 1, count)
        seed = (session.seed + FIRST_SEED + turn) % 2**32
        if session.trainer and made:
            # The trainer's control runs are needed only once.
            model = session.trainer.train(template.model, made.rows, seed)
            made = replace(made, model=model, seed=seed, record=replace(made.record, seed=seed))
        elif session.trainer:
            made = trained_by_trainer(session, template, removal, base, seed)
        else:
            made = trained_by_recipe(
                session, template, removal, base, seed, removable=RemovableOptions.recorded(template.record)
            )
        if made.record.missed:
            raise InputError(f"A reference could not be trained by the model's recipe. {made.record.missed[0]}")
        provenance = provenance_of(session, template, made)
        reference = template.with_model(
            made.model, record_of(session, template, made, provenance, Notes(), made.model.module)
        )
        stored_as = template.stored.format if template.model.has_weights else Format()
        references.append(replace(reference, stored=replace(reference.stored, format=stored_as)))
    return references


def save_reference(reference: BoundModel, folder: Path) -> None:
    record, private = reference.record, folder.with_name(folder.name + SUFFIX)
    store = Store.of(record, {}, is_required=True) if record.has_removed_rows else None
    folder.mkdir()
    if store:
        private.mkdir(0o700)
    stored = replace(reference.stored, module=reference.model.release())
    save_model(stored, store.content if store else record.to_json(), store, folder, private)
