from collections.abc import Sequence
from typing import Any, Unpack

from unshortcut import records
from unshortcut.api import references as referencing
from unshortcut.api.audit_images import images_to_audit, is_by_image, judge_images
from unshortcut.api.audit_labels import audit_labels
from unshortcut.api.commands import shell_command
from unshortcut.api.result import library_versions
from unshortcut.api.session import BoundModel, DataSource, Names, Session, as_names
from unshortcut.api.shared import Shared, takes_shared
from unshortcut.api.subjects import ScoredRows
from unshortcut.auditing.attacks.registry import ACCESSES, Access
from unshortcut.auditing.caveats import caveats
from unshortcut.auditing.comparison import attack_all, compare
from unshortcut.auditing.diagnosis.attribute import diagnose
from unshortcut.auditing.exhibits import exhibits
from unshortcut.auditing.requirements import FORGOTTEN, parse_requirement
from unshortcut.datasets.filters import parse_filter, split_by_filter
from unshortcut.datasets.named_images import ImageNames
from unshortcut.engine import ranks
from unshortcut.errors import InputError, unknown
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.outputs import OutputFolder
from unshortcut.report.page import render

REPORT_FILE = "report.html"
_NO_VERDICT: dict[str, Any] = {
    "verdict": None,
    "reason": None,
    "access": dict.fromkeys(ACCESSES),
    "traces": [],
    "control": None,
}


@takes_shared
def audit(
    model: ModelSource,
    data: DataSource,
    classes: Names = None,
    *,
    attributes: Names = None,
    forget: str | None = None,
    images: ImageNames = None,
    original: ModelSource | None = None,
    retrained: ModelSource | Sequence[ModelSource] | None = None,
    retrain: int = 0,
    base: ModelSource | None = None,
    access: str | None = None,
    require: Names = None,
    out: PathLike | None = None,
    **shared: Unpack[Shared],
) -> dict[str, Any]:
    """Measure `model` on test images, beside its references, and return what audit.json holds.

    A condition in `require` that is not met raises nothing: it makes `goal_met` false.
    """
    names, requirements = as_names(classes), [parse_requirement(text) for text in as_names(require)]
    given: list[Any] = (
        list(retrained) if isinstance(retrained, list | tuple) else [] if retrained is None else [retrained]
    )
    conditions = None if forget is None else parse_filter(forget)
    by_image = is_by_image(names, as_names(attributes), images, forget)
    if not (names or by_image) and any(each.bound == FORGOTTEN for each in requirements):
        raise InputError("--require forgotten needs --class, --images or --forget, to know what the verdict is about.")
    if not 0 <= retrain <= referencing.MAX_RETRAINED:
        raise InputError(f"--retrain must be from 0 to {referencing.MAX_RETRAINED}, but got {retrain}.")
    if retrain and not (names or conditions or by_image):
        raise InputError("--retrain needs --class, --images or --forget, to know what the references leave out.")
    if access is not None and access not in ACCESSES:
        raise unknown("access", str(access), ACCESSES)
    session = Session(
        data,
        shared,
        out=out,
        other_inputs=[model, original, *given, base, images],
        reads_test=True,
        multi_label=True,
    )
    columns = session.listing.attribute_columns(as_names(attributes))
    with repeatable(session.seed, session.device):
        bound = {
            role: session.open(each) for role, each in (("model", model), ("original", original)) if each is not None
        }
        audited, references = bound["model"], [session.open(each) for each in given]
        reach = _access(session, access, [*bound.values(), *references])
        if names or by_image:
            referencing.check_references(audited, bound.get("original"), references)
        if any(each.images.task.is_multi_label for each in (*bound.values(), *references)):
            others = {"--images": images, "--forget": forget, "--retrain": retrain, "--base": base}
            return audit_labels(session, bound, references, names, columns, requirements, reach, others)
        train = audited.images.in_split("train")
        if conditions and len(train) in (0, len(audited.images)):
            raise InputError("--forget compares training rows with unseen ones. Give DATA train and test splits.")
        left_out = train[split_by_filter(train.table, conditions)] if conditions else train[:0]
        data_hash = session.listing.verify()
        left_out = images_to_audit(session, audited, images, forget) if by_image else left_out
        rows = ScoredRows(session, audited, names, columns, session.seed)
        peers = [rows.subject(each) for each in references]
        referencing.check_never_predicted(peers)
        ancestor = referencing.base_of(session, bound, base) if names or base is not None else None
        trained = []
        if retrain:
            template, lost = bound.get("original", audited), audited.removed + left_out
            gone = [*names, *map(audited.classes.name, audited.forgotten_earlier)]
            trained = referencing.train_references(session, template, lost, gone, base, retrain, session.seed)
        references, peers = references + trained, peers + [rows.subject(each) for each in trained]
        subjects = {role: rows.subject(each) for role, each in bound.items()}
        subjects |= {"retrained": peers[0]} if peers else {}
        result: dict[str, Any] = {"format_version": records.FORMAT_VERSION, **_NO_VERDICT}
        result["models"] = compare(subjects, conditions)
        if names:
            result |= attack_all(subjects, peers, rows.subject(ancestor) if ancestor else None, result["models"], reach)
        if by_image:
            result |= judge_images(session, audited, left_out, subjects, peers, reach)
        result["diagnosis"] = diagnose(subjects, conditions, reach)
    asked: dict[str, Any] = {
        "--class": names,
        "--attribute": columns,
        "--forget": forget,
        "--images": images,
        "--original": original,
    }
    asked |= {"--retrained": given, "--retrain": retrain or None, "--base": base, "--access": access}
    asked |= {"--require": as_names(require), **session.flags, "--seed": session.seed, "--out": out}
    commands = {"audit": shell_command("audit", [model, data], asked), "retrain": None}
    if (names or by_image) and not references:
        like = {"--like": model if original is None else original, "--without": names or forget}
        commands["retrain"] = shell_command(
            "train", [data], {**like, "--without-images": images, **session.flags, "--out": "retrained"}
        )
    forgotten = subjects["model"].test.of_classes(subjects["model"].classes).table["label"]
    result |= {"classes": names, "forgotten_labels": sorted(set(forgotten)), "attributes": columns, "forget": forget}
    result |= rows.describe()
    for caveat in caveats(result, audited.stored.record):
        session.notes.add(caveat)
    checked = [each.checked(result) for each in requirements]
    result |= {"requirements": checked, "goal_met": all(each["met"] for each in checked)}
    result |= {"commands": commands, **session.notes.described, "seed": session.seed, "device": str(session.device)}
    hashed = bound | {_reference_name(turn): each for turn, each in enumerate(references)}
    weights = {role: referencing.hash_of(each) for role, each in hashed.items()}
    result |= {"hashes": {"data": data_hash, "weights": weights}, "versions": library_versions()}
    if session.output:
        ranks.wait_for_all()
        if ranks.is_rank_zero():
            with repeatable(session.seed, session.device):
                page = render(result, exhibits(subjects, result, conditions, reach))
            _write(session.output, result, page, dict(enumerate(trained, len(given))))
    return result


def _write(output: OutputFolder, result: dict[str, Any], page: str, trained: dict[int, BoundModel]) -> None:
    with output.writing() as folder:
        records.write_json(folder / records.AUDIT_FILE, result)
        # A file name need not be valid UTF-8.
        (folder / REPORT_FILE).write_text(page, encoding="utf-8", errors="backslashreplace")
        for turn, reference in trained.items():
            referencing.save_reference(reference, folder / _reference_name(turn))


def _reference_name(turn: int) -> str:
    return f"retrained-{turn + 1}" if turn else "retrained"


def _access(session: Session, asked: str | None, models: list[BoundModel]) -> Access:
    if asked == "outputs":
        return "outputs"
    if all(each.model.has_weights for each in models):
        return "weights"
    if asked:
        raise InputError("A model of this audit can only be queried. Pass its checkpoint, or use --access outputs.")
    session.notes.add("A model of this audit can only be queried, so nothing here speaks of its weights.")
    return "outputs"
