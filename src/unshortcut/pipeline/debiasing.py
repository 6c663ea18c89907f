"""`debias`, once the model is open: settle what the bias is, then build the job that removes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cues import PRESENT, UNREAD, Cue
from unshortcut.datasets.filters import format_filter, matching, split_by_filter
from unshortcut.datasets.groups import most_telling_group
from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import RESERVED_COLUMNS
from unshortcut.datasets.masks import subject_columns
from unshortcut.discovery.columns import column_of, filled, free_name, name_columns, rows_to_fill
from unshortcut.discovery.cues.edits import Lens, OwnEdit
from unshortcut.discovery.cues.registry import CueKind
from unshortcut.discovery.for_debias import as_cues, column_for, cues_behind, stored_cues
from unshortcut.discovery.groupings import choose_groups, clusters, fails_on
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import MIN_IMAGES, find_shortcuts
from unshortcut.discovery.stored import Found
from unshortcut.discovery.suspicions import SUSPECT_COLUMN, Suspicion, descriptions_of
from unshortcut.discovery.words import Describer
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.groups import GroupCheck, GroupGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel, Network
from unshortcut.engine.teaching import Teacher
from unshortcut.errors import InputError
from unshortcut.pipeline.fit import require_fit
from unshortcut.pipeline.inputs import train_and_val, usable_images
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.recipes import retrainer
from unshortcut.pipeline.removable import head_among
from unshortcut.pipeline.unlabelled import MOST_TO_LABEL, TO_LABEL_FILE, worth_labelling
from unshortcut.pipeline.unlearning import Run
from unshortcut.records import Json
from unshortcut.session import BoundModel, Session
from unshortcut.user.code import UserCode

FOUND = caveat("shortcut-found")
CHOSEN = caveat("groups-chosen")
UNTAUGHT = caveat("unlabelled-unused")
GUESSED = caveat("attribute-guessed")
UNREAD_ROWS = caveat("attribute-unread")
NO_GROUPS = caveat("no-attribute")
HELD_OUT = caveat("debias-val-held-out")
SOME_UNTREATED = caveat("shortcuts-untreated", "missed")

MAX_FINDINGS = 10
NAMED_GROUPS = 3


@dataclass(frozen=True)
class Bias:
    """What to remove."""

    columns: list[str]
    conditions: dict[str, str] | None
    # The user or an earlier discovery named it, so there is nothing to search for.
    is_given: bool
    # As discovery.json has them.
    findings: list[Json]
    found: Found | None
    edits: Sequence[UserCode]
    # The words of --suspect, and the model that reads them.
    suspect: tuple[list[str], Describer] | None
    cues: list[Cue] = field(default_factory=list)
    # The candidates for `columns` that were compared, as the record has them.
    trials: list[Json] = field(default_factory=list)
    suspicion: Json | None = None

    @classmethod
    def given(
        cls,
        session: Session,
        named: list[str],
        conditions: dict[str, str] | None,
        found: Found | None,
        edits: Sequence[UserCode],
        suspect: str | Sequence[str] | None,
    ) -> "Bias":
        words = None if suspect is None else (descriptions_of(suspect), Describer(session.device, "--suspect"))
        is_own = bool(edits or words)
        columns = _columns(session, named, conditions, found) if named or conditions or not is_own else []
        stored = found.named(columns) if found else []
        return cls(columns, conditions, bool(named or conditions or stored or is_own), stored, found, edits, words)


def rows_for(session: Session, bound: BoundModel, bias: Bias) -> Images:
    """The rows to work on, once the model and the filter are known to fit them."""
    images = usable_images(bound, "Debiasing")
    is_unread = (images.table[bias.columns] == UNREAD).any(axis=1).to_numpy(dtype=bool)
    if is_unread.any():
        session.notes.add(UNREAD_ROWS, f"Left out {is_unread.sum():,} rows whose attribute is {UNREAD!r}.")
    require_fit(session, bound)
    if bias.conditions:
        split_by_filter(images[~is_unread].in_split("train").table, bias.conditions)
    return images[~is_unread]


def debiased(run: Run, images: Images, bias: Bias, teacher: Teacher | None = None) -> Made:
    session, generator = run.session, torch.Generator().manual_seed(run.session.seed)
    scene = Scene(run.bound.model, images.in_split("train"), images.in_split("val"), run.base, generator)
    bias, scene = _discovered(scene, bias, session)
    job = _job(run, images, bias, scene)
    job.teacher, record = teacher, run.bound.record
    # Groups that were found in the images would carry a trace of any that is removed later.
    if {*bias.columns} <= {*session.data.listing.table}:
        job.removable_head, job.head_rows = head_among(run.bound, session.data, job.train + job.val)
    outcome, claim = run.outcome(job), {"evidence": "none", "gain": None}
    assert isinstance(job.goal, GroupGoal)
    if outcome.removable_head:
        outcome.plan, outcome.recipe = record.provenance.plan, (record.recipe or {}) | {"balance": bias.columns}
        outcome.consulted = ("Whether to balance the groups.",)
    if isinstance(outcome.check, GroupCheck):
        claim = outcome.check.claim
        _add_figures(job, job.goal, outcome, outcome.check)
    if not outcome.check.met:
        advice = _way_forward(bias, job.goal.wanted, session)
        outcome.check = replace(outcome.check, missed=[*outcome.check.missed, advice])
    report: Json = {"attributes": bias.columns, "forget": bias.conditions and format_filter(bias.conditions)}
    report |= {"findings": bias.findings, "groupings": bias.trials, **claim}
    report |= {"edits": [each.name for each in bias.edits], "suspect": bias.suspicion}
    report |= {"collect": job.goal.wanted, "retain_checked": True}
    if not teacher:
        return run.made(job, outcome, report)
    if outcome.check.met and (name := outcome.details.get("chosen_method", "distil")) != "distil":
        session.notes.add(UNTAUGHT, f"The result is that of {name}, which did not learn from the unlabelled images.")
    lacking = sum(each["want"] - each["have"] for each in job.goal.wanted) or MOST_TO_LABEL * (not outcome.check.met)
    columns = [each for each in bias.columns if each in session.data.listing.table]
    files = {TO_LABEL_FILE: worth_labelling(job, teacher, lacking, columns)} if lacking else {}
    to_label = [name for table in files.values() for name in table["file_name"]]
    report["unlabelled"] = {"count": len(teacher.unlabelled), "teacher": teacher.name, "to_label": to_label}
    made = run.made(job, outcome, report)
    return replace(made, unlabelled=session.data.hashes(teacher.unlabelled), attachments=files)


def _add_figures(job: Job, goal: GroupGoal, outcome: Outcome, check: GroupCheck) -> None:
    """The search saw a sample of val, in bfloat16 where it could. What is reported is measured as the audit would."""
    # Weights that were fitted on val keep their cross-validated figures.
    if not outcome.fitted_on_val:
        exact = goal.measured(*(Network(each, fast=False).predict for each in (job.original.model, job.model)))
        if isinstance(exact, GroupCheck):
            outcome.check = check = replace(check, figures=check.figures | exact.figures, details=exact.details)
    outcome.details |= check.details


def _discovered(scene: Scene, bias: Bias, session: Session) -> tuple[Bias, Scene]:
    """The bias with its cues and its rows' filter, and the train and val rows whose columns are filled in."""
    images, notes = scene.train + scene.val, session.notes
    own_columns = [column for column in bias.columns if column not in [each["column"] for each in bias.findings]]
    stored = zip(bias.findings, bias.found.kinds(bias.findings, scene, images) if bias.found else [], strict=True)
    cues = [cue for finding, kinds in stored for cue in _learned(scene, finding, kinds)]
    bias = replace(bias, cues=cues + [each.cue for each in own_edits(scene, bias.edits)])
    if bias.suspect:
        images, bias = _suspected(scene, bias, *bias.suspect, notes)
    if not bias.is_given:
        images, bias = _searched(scene, bias, session)
    if not (bias.columns or bias.edits):
        notes.add(
            NO_GROUPS,
            "DATA has no attribute column, and the search found no groups on which the model lags. So only classes "
            "could be checked, not the groups within them.",
        )
    train, val, held_out = train_and_val(images, bias.columns, scene.generator)
    if not len(val):
        raise InputError("DATA has too few images to hold any out for validation. Add more, or a val split.")
    if held_out:
        text = "DATA has no val split, so one was held out of train. Images that the model never saw work better."
        notes.add(HELD_OUT, text)
    scene = scene.on(train, val)
    unexplained = [each for each in own_columns if not any(each in cue.conditions for cue in bias.cues)]
    for cue in cues_behind(scene, unexplained, bias.conditions or {}) if unexplained or not bias.columns else ():
        notes.add(FOUND, f"The images with {cue} {cue.description}.")
        bias = replace(bias, cues=[*bias.cues, cue])
    if bias.columns and not bias.conditions:
        bias = replace(bias, conditions=most_telling_group(images.in_split("train").table, bias.columns))
    return bias, scene


def own_edits(scene: Scene, codes: Sequence[UserCode]) -> list[OwnEdit]:
    """Each is tried on one image, so that a broken one stops the run before any work."""
    if codes and scene.scale is None:
        raise InputError("--edit needs pictures, and DATA's inputs are none. Leave it out.")
    edits = [OwnEdit(each.name, each.picture_from, Lens.of(scene.train)) for each in codes]
    for edit in edits:
        edit.add(scene.batch(scene.train[:1]))
    return edits


def _learned(scene: Scene, finding: Json, kinds: list[CueKind]) -> list[Cue]:
    cues = stored_cues(scene, finding, kinds)
    if finding["kind"] == "concept" and not cues:
        raise InputError(
            f"Too few train images have {finding['column']}, or too few lack it, to remove it. Each side needs "
            f"{MIN_IMAGES}. Leave it out."
        )
    return cues


def _suspected(scene: Scene, bias: Bias, words: list[str], reader: Describer, notes: Notes) -> tuple[Images, Bias]:
    """Add the column for the words of --suspect. Returns the rows for which it is filled in."""
    read = rows_to_fill(scene.train + scene.val, scene.generator, notes)
    suspicion, listing = Suspicion.of(scene, words, reader, read), read.decoder.listing
    column = free_name(SUSPECT_COLUMN, listing.table.columns)
    read.decoder.listing = replace(listing, table=listing.table.assign(**{column: suspicion.values}))
    described = suspicion.finding(scene, column).description
    notes.add(FOUND, f"By the model-labelled column {column}, {described} `discover --suspect` shows samples.")
    return read, replace(bias, columns=[*bias.columns, column], suspicion=suspicion.described)


def _searched(scene: Scene, bias: Bias, session: Session) -> tuple[Images, Bias]:
    """Give the findings columns, and choose the groups. Returns the rows for which those are filled in."""
    images, findings = scene.train + scene.val, find_shortcuts(scene, session.notes)
    name_columns(findings, images.table.columns)
    confirmed = [finding for finding in findings if finding.is_confirmed]
    if len(confirmed) > MAX_FINDINGS:
        session.notes.add(
            SOME_UNTREATED,
            f"{len(confirmed)} shortcuts were confirmed, and only the strongest {MAX_FINDINGS} treated. "
            "Run debias again on the result.",
        )
    cues, added, described = [], [], []
    for finding in confirmed[:MAX_FINDINGS]:
        conditions = column_for(scene, finding, bias.columns)
        added += [] if conditions else [finding]
        finding.column = next(iter(conditions or [finding.column]))
        cues += as_cues(scene, finding.confirmed_cues, conditions or {finding.column: PRESENT})
        described.append(finding.described)
        session.notes.add(FOUND, f"Found {finding.column}: {finding.description}")
    bias = replace(bias, columns=bias.columns + [each.column for each in added], findings=described, cues=cues)
    # An exact cue says which images have it. And only images that the model never saw can show where it lags.
    is_open = not (cues and all(cue.is_exact for cue in cues)) and len(scene.val) > 0
    suspected = [each for each in findings if is_open and not (each.is_confirmed or each.is_weak or each.is_column)]
    suspected, sampling = suspected[:MAX_FINDINGS], Notes()
    read = rows_to_fill(images, scene.generator, sampling)
    table = filled([*added, *suspected], read)
    if has_clusters := is_open and scene.scale is not None:
        cluster = free_name("cluster", table.columns)
        table[cluster] = column_of(read, clusters(scene, read).numpy().astype(str))
    read.decoder.listing = replace(read.decoder.listing, table=table)
    scene = scene.on(read.in_split("train"), read.in_split("val"))
    # Where a confirmed cue hardly costs a real image, only its copies can show a gain, and those go by its column.
    if is_open and (not cues or fails_on(scene, bias.columns)):
        singles = [*bias.columns, *(each.column for each in suspected), *([cluster] if has_clusters else [])]
        joint = [bias.columns, singles[: len(bias.columns) + len(suspected)]]
        candidates = [list(each) for each in dict.fromkeys(map(tuple, [*joint, *([each] for each in singles)])) if each]
        chosen, trials = choose_groups(scene, candidates)
        bias = replace(bias, trials=[each.described for each in trials])
        if chosen and chosen != bias.columns:
            meaning = " It sorts the images by their colours and textures." * (has_clusters and cluster in chosen)
            session.notes.add(CHOSEN, f"Balancing over {', '.join(chosen)} did best in cross-validation.{meaning}")
            bias = replace(bias, columns=chosen)
    if not added and {*bias.columns} <= {*session.data.listing.table}:
        return images, bias
    session.notes.extend(sampling.caveats)
    return read, bias


def _job(run: Run, images: Images, bias: Bias, scene: Scene) -> Job:
    session, bound, train, val = run.session, run.bound, scene.train, scene.val
    grouped = train + val
    biased = grouped[matching(grouped.table, bias.conditions)] if bias.conditions else grouped[:0]
    original = FrozenModel.copy_of(bound.model)
    return Job(
        kind="debias",
        model=bound.model,
        original=original,
        goal=GroupGoal(original.predict, train, val, bias.columns, bias.cues, scene.generator, session.notes),
        train=train,
        val=val,
        to_forget=train - (train - biased),
        retain=train - biased,
        seed=session.seed,
        notes=session.notes,
        retrain=retrainer(session, bound, images - biased, run.base),
        kept=session.data.in_content_order(images - biased),
        forgotten=bound.forgotten_earlier,
        attributes=bias.columns,
        cues=bias.cues,
        base=run.base,
        frozen_base=lambda: scene.frozen_base,
    )


def _way_forward(bias: Bias, collect: list[dict[str, Any]], session: Session) -> str:
    if bias.edits and not bias.columns:
        return "`discover --edit` shows whether the model follows the edit at all, and whether the class survives it."
    if not bias.columns:
        return "If you suspect a shortcut, describe it with --suspect or --edit, or name a column with --attribute."
    wanted = [
        f"{each['want'] - each['have']} of {each['label']} with {each['column']}={each['attribute']}"
        for each in collect[:NAMED_GROUPS]
    ]
    if len(collect) > NAMED_GROUPS:
        wanted.append("and the rest of the record's `collect`")
    advice = "Add train images that conflict with the bias: the model has too few to learn from."
    if wanted:
        advice = f"Collect images for the val split, and as many for train: {', '.join(wanted)}."
    if session.data.unlabelled:
        advice += f" {TO_LABEL_FILE}, in the private store, lists the unlabelled images that are most worth labelling."
    else:
        advice += " Or give unlabelled images from where the model is used, with --unlabelled."
    if any(cue.name == "surround" for cue in bias.cues) and not subject_columns(session.data.listing):
        advice += " The subjects' masks were estimated. Your own, for 20 images or more, may do better: see --masks."
    return advice


def _columns(session: Session, named: list[str], conditions: dict[str, str] | None, found: Found | None) -> list[str]:
    listing = session.data.listing
    if not named:
        named = [column for column in conditions or () if column not in RESERVED_COLUMNS]
        # A suspicion's column is no attribute unless it is asked for.
        passed_over = (
            [each["column"] for each in found.findings if each not in found.confirmed and not each.get("own_column")]
            if found
            else []
        )
        passed_over += subject_columns(listing)
        named = named or [column for column in listing.likely_attributes() if column not in passed_over]
        if named:
            session.notes.add(GUESSED, f"Took {', '.join(named)} as the attribute. Name others with --attribute.")
    columns = listing.attribute_columns(named)
    for column in columns:
        if len(set(listing.table[column]) - {UNREAD}) < 2:
            raise InputError(f"Column {column!r} has one value outside the test rows, so it makes no groups.")
    return columns
