"""`audit`, once its arguments are checked: from the models to the result and its pictures."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from unshortcut.auditing.attacks.registry import Access
from unshortcut.auditing.comparison import Seconds, compare
from unshortcut.auditing.diagnosis.attribute import diagnose
from unshortcut.auditing.exhibits import Exhibits, exhibits
from unshortcut.auditing.figures import model_figures
from unshortcut.auditing.multilabel.labels import label_figures
from unshortcut.auditing.requirements import EVERY_FIGURE, FORGOTTEN, GAPS, BlindSpot, Requirement
from unshortcut.auditing.subject import Subject
from unshortcut.audits import references as referencing
from unshortcut.audits.models import Models
from unshortcut.audits.reliance import reliance
from unshortcut.audits.removal import RemovalAudit, receipt
from unshortcut.audits.request import Scope, named_request, whole_history
from unshortcut.audits.result import Audit
from unshortcut.audits.subjects import ScoredRows, scored_split
from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.filters import matching, parse_filter, split_by_filter
from unshortcut.datasets.images import Images
from unshortcut.datasets.named_images import ImageNames
from unshortcut.discovery.stored import Found
from unshortcut.errors import InputError
from unshortcut.models.loading import ModelSource
from unshortcut.pipeline.fit import misfit
from unshortcut.pipeline.provenance import library_versions
from unshortcut.session import BoundModel, Session
from unshortcut.user.code import UserCode

AT_CHANCE = caveat("audit-at-chance")
ONE_ANSWER = caveat("one-answer")
OUTPUTS_ONLY = caveat("outputs-attacked-only")
ONE_REFERENCE = caveat("one-reference")
TRACES = caveat("removal-traces")


@dataclass(frozen=True, kw_only=True)
class Questions:
    """What the caller of `audit` asked."""

    classes: list[str]
    attributes: list[str]
    forget: str | None
    images: ImageNames
    replay: bool
    retrain: int
    base: ModelSource | None
    access: Access | None
    shortcuts: Found | None
    edits: list[UserCode]
    seconds: Seconds
    requirements: list[Requirement]


class Answers(NamedTuple):
    audit: Audit
    exhibits: Exhibits
    removal: RemovalAudit
    # The references that were trained for it.
    trained: list[BoundModel]


def run_audit(session: Session, model: ModelSource, models: Models, asked: Questions) -> Answers:
    audited, reach, data_hash = models.audited, models.access(session, asked.access), session.data.listing.verify()
    if is_multi_label := audited.images.task.is_multi_label:
        _refuse_for_multi_label(asked)
    if at_chance := misfit(audited):
        session.notes.add(AT_CHANCE, at_chance)
    request, biased, conditions = _scope(session, audited, asked)
    attacked = _attacked_classes(session, audited, request, is_required=bool(asked.classes) and not asked.replay)
    if request:
        referencing.check_references(audited, models.original, models.references)
    rows = ScoredRows(session, audited, attacked, asked.attributes, session.seed, audited.removed - biased)
    if request.has_images and rows.split == "train" and not asked.replay:
        raise InputError("The audit by image compares training rows with unseen ones. Add test rows, or --replay.")
    subjects = {role: rows.subject(each) for role, each in models.by_role.items()}
    referencing.check_never_predicted([each for role, each in subjects.items() if role.startswith("retrained")])
    removal = RemovalAudit(session, models, request, models.base(session, asked.base), reach)
    if asked.replay:
        removal.replay()
    trained = removal.train_references(asked.retrain, biased)
    subjects = {role: subjects.get(role) or rows.subject(each) for role, each in models.by_role.items()}
    compared, subject = {role: each for role, each in subjects.items() if "retrained-" not in role}, subjects["model"]
    if is_multi_label:
        figures, diagnosis = {role: label_figures(each) for role, each in compared.items()}, None
    else:
        figures, diagnosis = compare(compared, conditions, asked.seconds), diagnose(compared, conditions, reach)
    audit = Audit(
        task=audited.images.task.name,
        misfit=at_chance,
        models=figures,
        diagnosis=diagnosis,
        **(removal.verdict(rows, subjects, figures, at_chance) if request else {}),
        replay=removal.replayed.described if removal.replayed else None,
        classes=request.classes,
        forgotten_labels=sorted(set(subject.test.of_classes(subject.classes).table["label"])),
        attributes=rows.columns,
        forget=asked.forget,
        **rows.describe(),
        seed=session.seed,
        device=str(session.device),
        hashes={"data": data_hash, "weights": {role: each.weights for role, each in models.by_role.items()}},
        versions=library_versions(),
    )
    audit.receipt = receipt(model, audited, removal.described_base, removal.claims(audit)) if request else None
    add_caveats(audit, session.notes)
    withheld, shown = _withheld(models, request, subject), Exhibits([], {}, {})
    if not is_multi_label:
        shown = exhibits(compared, audit.to_json(), conditions, reach, withheld)
        if asked.shortcuts or asked.edits or any(each.key == "reliance" for each in asked.requirements):
            named = removal.base, asked.edits, audit.attributes
            tested = reliance(session, asked.shortcuts, audited, models.original, withheld, *named)
            tested.add_to(audit)
            shown = tested.shown_in(shown)
    audit.requirements = _checked(asked.requirements, audit, rows, subject)
    return Answers(audit, shown, removal, trained)


def _scope(session: Session, audited: BoundModel, asked: Questions) -> tuple[Scope, Images, dict[str, str] | None]:
    """What should be gone, and the biased rows with their filter."""
    conditions = None if asked.forget is None else parse_filter(asked.forget)
    # Beside a class or an attribute, the filter keeps its meaning for debiasing.
    of_images = None if asked.images is None and (asked.classes or asked.attributes) else asked.forget
    scope = named_request(session, audited, asked.classes, asked.images, of_images)
    is_gated = any(each.bound == FORGOTTEN for each in asked.requirements)
    if not scope and (asked.replay or (asked.retrain and not conditions) or is_gated):
        scope = whole_history(session, audited)
    biased = _biased_rows(audited, conditions, is_required=of_images is None)
    return scope, biased, conditions if len(biased) else None


def _refuse_for_multi_label(asked: Questions) -> None:
    flags = {
        "--forget": asked.forget,
        "--retrain": asked.retrain,
        "--shortcuts": asked.shortcuts,
        "--edit": asked.edits,
    }
    if given := [flag for flag, value in flags.items() if value]:
        raise InputError(f"{given[0]} needs a model that picks one class per image. Leave it out for this one.")


def _biased_rows(audited: BoundModel, conditions: dict[str, str] | None, *, is_required: bool) -> Images:
    """The train rows under the filter. Those of a removal may have been deleted since."""
    train = audited.images.in_split("train")
    has_unseen = len(train) not in (0, len(audited.images))
    if conditions and is_required:
        if not has_unseen:
            raise InputError("--forget compares training rows with unseen ones. Give DATA train and test splits.")
        return train[split_by_filter(train.table, conditions)]
    is_usable = conditions and has_unseen and conditions.keys() <= {*train.table}
    return train[matching(train.table, conditions)] if conditions and is_usable else train[:0]


def _attacked_classes(session: Session, audited: BoundModel, request: Scope, *, is_required: bool) -> list[str]:
    """A replay needs no image of a class, and a record may list one whose images are gone."""
    present = audited.images.in_split(scored_split(session)).present
    return [name for name in request.classes if audited.classes.index(name) in present or is_required]


def _withheld(models: Models, request: Scope, subject: Subject) -> Images:
    """The rows that no report may picture: removed images, a forgotten class's training images, and their copies."""
    audited = models.audited
    rows = audited.every_row
    learned = rows - rows.in_split("test")
    # Without the store, any of them may be one.
    withheld = learned if audited.history.is_missing else audited.withheld + request.rows + request.alike
    withheld += learned.of_classes(audited.forgotten_earlier)
    return withheld + rows[subject.copies] if len(withheld) else withheld


def _checked(requirements: list[Requirement], audit: Audit, rows: ScoredRows, subject: Subject) -> list[dict[str, Any]]:
    if not requirements:
        return []
    without_copies = None
    if 0 < len(subject.copies) < len(subject.test):
        unseen = subject.on_unseen()
        without_copies = label_figures(unseen) if unseen.test.task.is_multi_label else model_figures(unseen, None)
    blind_spots = [*_blind_spots(audit), *rows.blind_spots()]
    return [each.checked(audit.to_json(), blind_spots, without_copies) for each in requirements]


def _blind_spots(audit: Audit) -> Iterator[BlindSpot]:
    if audit.misfit:
        yield BlindSpot(EVERY_FIGURE, "The model is no better than chance on its own training rows.")
    if audit.models["model"].get("only_answer") is not None:
        yield BlindSpot(f"{GAPS}|reliance", "The model gives nearly every image the same class, whatever it shows.")
    for reason in audit.reliance_unclear:
        yield BlindSpot("reliance", reason)


def add_caveats(audit: Audit, notes: Notes) -> None:
    answer = audit.models["model"].get("only_answer")
    if answer is not None:
        gaps = " That alone closes the fairness gaps, so they count as undefined." if audit.attributes else ""
        notes.add(ONE_ANSWER, f"The model predicts one class, {answer!r}, for nearly every image.{gaps}")
    if not audit.verdict or audit.is_replayed:
        return
    if audit.access["weights"] is None:
        notes.add(OUTPUTS_ONLY, "Only attacks on the outputs ran. Someone who holds the weights may recover more.")
    if "forgotten" in audit.access.values() and len(audit.references or ()) == 1:
        notes.add(ONE_REFERENCE, "With one reference, the spread between seeds is assumed. More would measure it.")
    if audit.traces:
        notes.add(
            TRACES,
            f"Clearly less of the class is found than after retraining, by {', '.join(audit.traces)}. "
            "That does not bring it back, but it shows that it was removed.",
        )
