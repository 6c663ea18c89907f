from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from unshortcut.algorithms.registry import Method, find_method
from unshortcut.api.result import Result
from unshortcut.api.session import DataSource, Joined, Names, Session, as_names
from unshortcut.api.unlearning import retrainer, run_method, train_and_val
from unshortcut.datasets.cues import Cue, find_cue
from unshortcut.datasets.filters import format_filter, matching, parse_filter, split_by_filter
from unshortcut.datasets.groups import most_telling_group
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import LabelMap
from unshortcut.datasets.listing import RESERVED_COLUMNS
from unshortcut.engine.goal import Outcome
from unshortcut.engine.group_goal import GroupCheck, GroupGoal
from unshortcut.engine.job import Job
from unshortcut.errors import InputError
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import Labels, ModelHints, ModelSource, PathLike, Preprocess, load_model
from unshortcut.options import build_options


def debias(
    model: ModelSource,
    data: DataSource,
    attributes: Names = None,
    *,
    forget: str | None = None,
    out: PathLike | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    arch: str | None = None,
    labels: Labels = None,
    size: int | None = None,
    preprocess: Preprocess = None,
    label_map: LabelMap = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Result:
    """Return a copy of `model` that leans less on `attributes`. `forget` is a filter for the biased rows."""
    chosen = find_method(method or "auto", "debias")
    settings: Any = build_options(chosen.options, options, chosen.name)
    session = Session(
        data,
        out=out,
        overwrite=overwrite,
        other_inputs=[model, labels, preprocess],
        device=device,
        label_map=label_map,
    )
    conditions = None if forget is None else parse_filter(forget)
    columns = _columns(session, as_names(attributes), conditions)
    with repeatable(seed, session.device):
        joined = session.join(load_model(model, ModelHints(arch, labels, size, preprocess), session.notes))
        images = joined.images - joined.images.of_classes(joined.forgotten_earlier)
        if len(images.in_split("train").labels.unique()) < 2:
            raise InputError("Debiasing needs train images of two classes or more. Add the other classes to DATA.")
        if conditions:
            split_by_filter(images.in_split("train").table, conditions)
        elif columns:
            conditions = most_telling_group(images.in_split("train"), columns)
            session.notes.add(f"Took {format_filter(conditions)} as the biased rows. Name others with --forget.")
        described = {
            "attributes": columns,
            "forget": conditions and format_filter(conditions),
            "retain_checked": True,
        }
        return run_method(
            session,
            joined,
            lambda: _job(session, joined, images, columns, conditions, seed),
            _naming_groups(chosen),
            settings,
            lambda _: described,
        )


def _naming_groups(method: Method) -> Method:
    """The same method, whose details also say which groups its figures are about."""

    def run(job: Job, options: Any) -> Outcome:
        outcome = method.function(job, options)
        if isinstance(outcome.check, GroupCheck):
            outcome.details |= outcome.check.details
        return outcome

    return replace(method, function=run)


def _columns(session: Session, named: list[str], conditions: dict[str, str] | None) -> list[str]:
    if not named:
        named = [column for column in conditions or () if column not in RESERVED_COLUMNS]
        named = named or session.listing.likely_attributes()
        session.notes.add(
            f"Took {', '.join(named)} as the attribute. Name others with --attribute."
            if named
            else "DATA has no attribute column, so only classes could be checked, not the groups within them."
        )
    columns = session.listing.attribute_columns(named)
    for column in columns:
        if session.listing.table[column].nunique() < 2:
            raise InputError(f"Column {column!r} has one value outside the test rows, so it makes no groups.")
    return columns


def _job(
    session: Session,
    joined: Joined,
    images: Images,
    columns: list[str],
    conditions: dict[str, str] | None,
    seed: int,
) -> Job:
    generator = torch.Generator().manual_seed(seed)
    train, val, held_out = train_and_val(images, columns, generator)
    if not len(val):
        raise InputError("DATA has too few images to hold any out for validation. Add more, or a val split.")
    if held_out:
        session.notes.add(
            "DATA has no val split, so one was held out of train. Images that the model never saw work better."
        )
    biased = images[matching(images.table, conditions)] if conditions else images[:0]
    cues = _cues(train, columns, conditions, generator)
    return Job(
        kind="debias",
        model=joined.model,
        goal=GroupGoal(train, val, columns, cues, generator, session.notes),
        train=train,
        val=val,
        forget=train - (train - biased),
        retain=train - biased,
        seed=seed,
        notes=session.notes,
        retrain=retrainer(session, joined, images - biased, seed),
        gone=joined.forgotten_earlier,
        attributes=columns,
        cues=cues,
    )


def _cues(
    train: Images, columns: list[str], conditions: dict[str, str] | None, generator: torch.Generator
) -> list[Cue]:
    """Look for a cue behind each attribute's most telling value, or the value that the filter names."""
    named = conditions or {}
    suspects = [{c: named.get(c) or most_telling_group(train, [c])[c]} for c in columns] or [named] * bool(named)
    return [cue for suspect in suspects if (cue := find_cue(train, suspect, generator))]
