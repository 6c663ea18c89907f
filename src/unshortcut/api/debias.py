from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import torch

from unshortcut.algorithms.registry import Method, find_method
from unshortcut.api.bases import BaseFinder
from unshortcut.api.inputs import usable_images
from unshortcut.api.jobs import train_and_val
from unshortcut.api.recipes import retrainer
from unshortcut.api.result import Result
from unshortcut.api.session import BoundModel, DataSource, Names, Session, as_names
from unshortcut.api.shared import Shared, takes_shared
from unshortcut.api.unlearning import run_method
from unshortcut.datasets.cues import UNREAD
from unshortcut.datasets.filters import format_filter, matching, parse_filter, split_by_filter
from unshortcut.datasets.groups import is_tied, most_telling_group
from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import RESERVED_COLUMNS
from unshortcut.discovery.columns import filled, name_columns, rows_to_fill
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.for_debias import cues_behind, discovered_cues
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import find_in_classes
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.groups import GroupCheck, GroupGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.options import build_options

MAX_FINDINGS = 10


@takes_shared
def debias(
    model: ModelSource,
    data: DataSource,
    attributes: Names = None,
    *,
    forget: str | None = None,
    out: PathLike | None = None,
    private: PathLike | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    base: ModelSource | None = None,
    **shared: Unpack[Shared],
) -> Result:
    """Return a copy of `model` that leans less on `attributes`. `forget` is a filter for the biased rows.

    Given neither, it looks for the shortcut first, as `discover` does.
    """
    chosen = find_method(method or "auto", "debias")
    settings: Any = build_options(chosen.options, options, chosen.name)
    session = Session(
        data,
        shared,
        out=out,
        private=private,
        other_inputs=[model, base],
    )
    conditions = None if forget is None else parse_filter(forget)
    columns = _columns(session, as_names(attributes), conditions)
    with repeatable(session.seed, session.device):
        bound = session.open(model)
        images = _read_rows(usable_images(bound, "Debiasing"), columns, session)
        if conditions:
            split_by_filter(images.in_split("train").table, conditions)
        bias = _Bias(columns, conditions, is_given=bool(as_names(attributes) or conditions))
        find_base = BaseFinder(session, bound, base)
        return run_method(
            session,
            bound,
            lambda: _job(session, bound, images, bias, find_base, session.seed),
            _naming_groups(chosen),
            settings,
            lambda _: bias.described,
        )


@dataclass
class _Bias:
    """What to remove. Discovery adds to it."""

    columns: list[str]
    conditions: dict[str, str] | None
    is_given: bool
    findings: list[Finding] = field(default_factory=list)

    @property
    def described(self) -> dict[str, Any]:
        return {
            "attributes": self.columns,
            "forget": self.conditions and format_filter(self.conditions),
            "findings": [finding.described for finding in self.findings],
            "retain_checked": True,
        }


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
        if named:
            session.notes.add(f"Took {', '.join(named)} as the attribute. Name others with --attribute.")
    columns = session.listing.attribute_columns(named)
    for column in columns:
        if len(set(session.listing.table[column]) - {UNREAD}) < 2:
            raise InputError(f"Column {column!r} has one value outside the test rows, so it makes no groups.")
    return columns


def _read_rows(images: Images, columns: list[str], session: Session) -> Images:
    is_unread = (images.table[columns] == UNREAD).any(axis=1).to_numpy(dtype=bool)
    if is_unread.any():
        session.notes.add(f"Left out {is_unread.sum():,} rows whose attribute is {UNREAD!r}.")
    return images[~is_unread]


def _job(
    session: Session, bound: BoundModel, images: Images, bias: _Bias, base: Callable[[], Classifier | None], seed: int
) -> Job:
    generator, every_image = torch.Generator().manual_seed(seed), images
    own_columns = list(bias.columns)
    scene = Scene(bound.model, images.in_split("train"), images.in_split("val"), base, generator)
    if not bias.is_given and scene.scale and not any(is_tied(scene.train, column) for column in own_columns):
        images = _discover(scene, bias, session)
    if not bias.columns:
        session.notes.add(
            "DATA has no attribute column and no shortcut was confirmed, so only classes could be checked, "
            "not the groups within them."
        )
    train, val, held_out = train_and_val(images, bias.columns, generator)
    if not len(val):
        raise InputError("DATA has too few images to hold any out for validation. Add more, or a val split.")
    if held_out:
        session.notes.add(
            "DATA has no val split, so one was held out of train. Images that the model never saw work better."
        )
    if bias.findings:
        cues = discovered_cues(scene, bias.findings)
    else:
        cues = list(cues_behind(replace(scene, train=train, val=val), own_columns, bias.conditions or {}))
        for cue in cues:
            session.notes.add(f"The images with {cue} {cue.description}.")
    if bias.columns and not bias.conditions:
        bias.conditions = most_telling_group(images.in_split("train"), bias.columns)
        session.notes.add(f"Took {format_filter(bias.conditions)} as the biased rows. Name others with --forget.")
    biased = images[matching(images.table, bias.conditions)] if bias.conditions else images[:0]
    original = FrozenModel.copy_of(bound.model)
    return Job(
        kind="debias",
        model=bound.model,
        original=original,
        goal=GroupGoal(original.predict, train, val, bias.columns, cues, generator, session.notes),
        train=train,
        val=val,
        to_forget=train - (train - biased),
        retain=train - biased,
        seed=seed,
        notes=session.notes,
        retrain=retrainer(session, bound, every_image - biased, seed),
        gone=bound.forgotten_earlier,
        attributes=bias.columns,
        cues=[cue for cue in cues if cue.is_faithful],
        base=base,
    )


def _discover(scene: Scene, bias: _Bias, session: Session) -> Images:
    """Give DATA a column for each confirmed finding, and return the rows for which those are filled in."""
    images = scene.train + scene.val
    confirmed = [finding for finding in find_in_classes(scene) if finding.is_confirmed]
    if not confirmed:
        return images
    confirmed.sort(key=lambda finding: finding.rank, reverse=True)
    if len(confirmed) > MAX_FINDINGS:
        session.notes.add(f"{len(confirmed)} shortcuts were confirmed, and only the strongest {MAX_FINDINGS} treated.")
    bias.findings = confirmed[:MAX_FINDINGS]
    name_columns(bias.findings, images.table.columns)
    images = rows_to_fill(images, scene.generator, session.notes)
    images.decoder.listing = replace(images.decoder.listing, table=filled(bias.findings, images))
    bias.columns += [finding.column for finding in bias.findings]
    for finding in bias.findings:
        session.notes.add(f"Found {finding.column}: {finding.description}")
    return images
