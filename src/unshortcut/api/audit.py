import os
import shlex
from typing import Any

import torch

from unshortcut import records
from unshortcut.api.result import library_versions
from unshortcut.api.session import DataSource, Joined, Names, Session, as_names
from unshortcut.auditing.comparison import compare
from unshortcut.auditing.diagnosis import diagnose
from unshortcut.auditing.exhibits import exhibits
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.filters import parse_filter, split_by_filter
from unshortcut.datasets.labels import LabelMap
from unshortcut.engine import ranks
from unshortcut.errors import InputError
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import Labels, ModelHints, ModelSource, PathLike, Preprocess, load_model
from unshortcut.report.page import render

REPORT_FILE = "report.html"


def audit(
    model: ModelSource,
    data: DataSource,
    classes: Names = None,
    *,
    attributes: Names = None,
    forget: str | None = None,
    original: ModelSource | None = None,
    retrained: ModelSource | None = None,
    out: PathLike | None = None,
    arch: str | None = None,
    labels: Labels = None,
    size: int | None = None,
    preprocess: Preprocess = None,
    label_map: LabelMap = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Measure `model` on test images, beside its references, and return what audit.json holds."""
    roles = {"model": model, "original": original, "retrained": retrained}
    sources = {role: source for role, source in roles.items() if source is not None}
    inputs = [*sources.values(), labels, preprocess]
    session = Session(
        data,
        out=out,
        overwrite=overwrite,
        other_inputs=inputs,
        device=device,
        label_map=label_map,
        reads_test=True,
    )
    names, columns = as_names(classes), session.listing.attribute_columns(as_names(attributes))
    conditions = None if forget is None else parse_filter(forget)
    with repeatable(seed, session.device):
        hints = ModelHints(arch, labels, size, preprocess)
        joined = {role: session.join(load_model(source, hints, session.notes)) for role, source in sources.items()}
        subjects = subjects_of(session, joined, names, columns, seed)
        if conditions and not len(subjects["model"].train):
            raise InputError("--forget compares training rows with unseen ones. Give DATA train and test splits.")
        if conditions:
            split_by_filter(subjects["model"].train.table, conditions)
        data_hash = session.listing.verify()
        result = {"format_version": records.FORMAT_VERSION, **compare(subjects, conditions)}
        result["diagnosis"] = diagnose(subjects, conditions)
    described = {
        "--arch": arch,
        "--labels": labels,
        "--size": size,
        "--preprocess": preprocess,
        "--label-map": label_map,
    }
    flags: dict[str, Any] = {"--class": names, "--attribute": columns, "--forget": forget, "--original": original}
    flags |= {"--retrained": retrained, **described, "--seed": seed, "--out": out}
    commands = {"audit": _command("audit", [model, data], flags), "retrain": None}
    if names and retrained is None:
        reference = {"--like": model if original is None else original, "--without": names, **described}
        commands["retrain"] = _command("train", [data], reference | {"--out": "retrained"})
    result |= {
        "classes": names,
        "forgotten_labels": sorted(set(subjects["model"].test.of_classes(subjects["model"].classes).table["label"])),
        "attributes": columns,
        "forget": forget,
        **_coverage(session, joined["model"], subjects["model"]),
    }
    result |= {
        "commands": commands,
        "notes": list(session.notes),
        "seed": seed,
        "device": str(session.device),
    }
    result |= {"hashes": {"data": data_hash}, "versions": library_versions()}
    if session.output:
        ranks.wait_for_all()
        if ranks.is_leader():
            class_names = {role: each.classes.name for role, each in joined.items()}
            with repeatable(seed, session.device):
                shown = exhibits(subjects, class_names, result["diagnosis"]["sharpness"], conditions)
            page = render(result, shown)
            with session.output.writing() as folder:
                records.write_json(folder / records.AUDIT_FILE, result)
                # A file name need not be valid UTF-8.
                (folder / REPORT_FILE).write_text(page, encoding="utf-8", errors="backslashreplace")
    return result


def subjects_of(
    session: Session, joined: dict[str, Joined], names: list[str], columns: list[str], seed: int
) -> dict[str, Subject]:
    """One subject per role. The first is the audited model, whose record says what else it has forgotten."""
    splits = set(session.listing.table["split"])
    scored = next(split for split in ("test", "val", "train") if split in splits)
    if scored != "test":
        session.notes.add(f"DATA has no test rows, so {'its val' if scored == 'val' else 'all its'} rows were scored.")
    audited = next(iter(joined.values()))
    earlier = [index for index in audited.forgotten_earlier if names and index not in audited.outputs_named(names)]
    earlier_rows = audited.images.of_classes(earlier).rows
    if len(earlier_rows):
        listed = ", ".join(map(audited.classes.name, earlier))
        session.notes.add(f"The model's record also lists {listed} as forgotten, so retain accuracy leaves that out.")
    subjects = {}
    for role, each in joined.items():
        test, targets = each.images.in_split(scored), each.outputs_named(names)
        for index in targets:
            if not len(test.of_classes([index])):
                raise InputError(f"DATA has no {scored} images of {each.classes.name(index)!r}. Add some to audit it.")
        train = each.images.in_split("train") - test
        also = each.images.all_labels[earlier_rows].unique().tolist()
        subjects[role] = Subject(each.model, test, train, targets, also, columns, each.stored.record, seed)
    return subjects


def _coverage(session: Session, joined: Joined, subject: Subject) -> dict[str, Any]:
    checked = [joined.classes.name(index) for index in subject.test.labels.unique().tolist()]
    if len(checked) < len(joined.classes):
        listed = "; ".join(checked[:12]) + ("; and more" if len(checked) > 12 else "")
        session.notes.add(
            f"Only {len(checked)} of the model's {len(joined.classes)} classes could be checked: {listed}."
        )
    if subject.classes and len(joined.classes) == 2:
        session.notes.add("With two classes forgetting is trivial: always predicting the other one looks perfect.")
    return {"checked_classes": checked, "class_count": len(joined.classes)}


def _command(verb: str, arguments: list[Any], flags: dict[str, Any]) -> str:
    """A shell command that quotes the user's text. What was passed as a Python object shows as its type."""

    def word(value: Any) -> str:
        return str(value) if isinstance(value, str | int | os.PathLike) else f"<{type(value).__name__}>"

    words = ["unshortcut", verb, *map(word, arguments)]
    for flag, values in flags.items():
        for value in values if isinstance(values, list) and flag != "--labels" else [values]:
            words += [] if value is None else [flag, word(value)]
    return shlex.join(words)
