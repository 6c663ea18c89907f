"""`audit` for a multi-label model."""

from collections.abc import Mapping, Sequence
from typing import Any

from unshortcut import records
from unshortcut.api.references import hash_of
from unshortcut.api.result import library_versions
from unshortcut.api.session import BoundModel, Session
from unshortcut.auditing.attacks.registry import ACCESSES, Access
from unshortcut.auditing.classes.verdict import REMEMBERED_ABOVE, worst
from unshortcut.auditing.multilabel.labels import LabelOutputs, label_figures, label_verdict
from unshortcut.auditing.requirements import Requirement
from unshortcut.engine import ranks
from unshortcut.engine.network import FrozenModel
from unshortcut.errors import InputError
from unshortcut.report.labels_page import render_labels


def audit_labels(
    session: Session,
    bound: Mapping[str, BoundModel],
    references: Sequence[BoundModel],
    names: list[str],
    columns: list[str],
    requirements: Sequence[Requirement],
    access: Access,
    others: Mapping[str, object],
) -> dict[str, Any]:
    """`others` holds the flags that only a single-label audit serves, with what was given for them."""
    if given := [flag for flag, value in {**others, "A second --retrained": references[1:]}.items() if value]:
        raise InputError(f"{given[0]} needs a model that picks one class per image. Leave it out for this one.")
    bound = {**bound, **({"retrained": references[0]} if references else {})}
    audited, data_hash = bound["model"], session.listing.verify()
    split = next(split for split in ("test", "val", "train") if len(audited.images.in_split(split)))
    if split != "test":
        session.notes.add(f"DATA has no test rows, so {'its val' if split == 'val' else 'all its'} rows were scored.")
    earlier = [audited.classes.name(index) for index in audited.forgotten_earlier]
    models = {role: _tagged(role, each, split, names, earlier) for role, each in bound.items()}
    figures = {role: label_figures(each, columns) for role, each in models.items()}
    if names and references and figures["retrained"]["forget_accuracy"] > REMEMBERED_ABOVE:
        raise InputError("The label fires in --retrained, so that is no reference. Train one --without it.")
    if unchecked := len(audited.classes) - len(models["model"].images.present):
        session.notes.add(f"{unchecked} of the model's labels have no scored image, so only their false alarms count.")
    found = {each: label_verdict(models, figures, each) for each in ACCESSES[: ACCESSES.index(access) + 1] if names}
    verdict, reason = worst(found.values())[:2] if found else (None, None)
    result = {"format_version": records.FORMAT_VERSION, "task": audited.images.task.name, "traces": []}
    result |= {"verdict": verdict, "reason": reason}
    result |= {"access": {each: found[each].verdict if each in found else None for each in ACCESSES}}
    result |= {"models": figures, "classes": names, "attributes": columns, **session.notes.described}
    checked = [each.checked(result) for each in requirements]
    result |= {"requirements": checked, "goal_met": all(each["met"] for each in checked)}
    weights = {role: hash_of(each) for role, each in bound.items()}
    result |= {"hashes": {"data": data_hash, "weights": weights}, "versions": library_versions()}
    ranks.wait_for_all()
    if session.output and ranks.is_rank_zero():
        with session.output.writing() as folder:
            records.write_json(folder / records.AUDIT_FILE, result)
            (folder / "report.html").write_text(render_labels(result), encoding="utf-8", errors="backslashreplace")
    return result


def _tagged(role: str, bound: BoundModel, split: str, names: list[str], earlier: list[str]) -> LabelOutputs:
    images, targets = bound.images.in_split(split), bound.outputs_named(names)
    if not images.task.is_multi_label:
        raise InputError(
            f"The {role} picks one class per image, and another model is multi-label. Compare like with like."
        )
    for index in targets:
        if not images.has(index).any():
            raise InputError(f"DATA has no {split} images of {bound.classes.name(index)!r}. Add some to audit it.")
    outputs = FrozenModel(bound.model, fast=False).outputs(images)
    return LabelOutputs(images, outputs, bound.classes.name, targets, targets + bound.outputs_named(earlier))
