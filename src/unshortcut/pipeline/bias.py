"""What `debias` is to remove: the columns, cues and rows that the user named, or that a search finds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cues import ABSENT, PRESENT, UNREAD, Cue
from unshortcut.datasets.groups import most_telling_group
from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import CONCEPT_COLUMN, RESERVED_COLUMNS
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
from unshortcut.errors import InputError
from unshortcut.pipeline.inputs import train_and_val
from unshortcut.records import Json
from unshortcut.session import Session
from unshortcut.user.code import UserCode

FOUND = caveat("shortcut-found")
CHOSEN = caveat("groups-chosen")
GUESSED = caveat("attribute-guessed")
NO_GROUPS = caveat("no-attribute")
HELD_OUT = caveat("debias-val-held-out")
SOME_UNTREATED = caveat("shortcuts-untreated", "missed")

MAX_FINDINGS = 10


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
        stored, listed = (found.named(columns), [each["column"] for each in found.concepts]) if found else ([], [])
        for column in columns:
            is_ours = {*session.data.listing.table[column]} <= {PRESENT, ABSENT, UNREAD}
            if re.fullmatch(rf"{CONCEPT_COLUMN}[\d_]+", column) and is_ours and column not in listed:
                raise InputError(
                    f"{column} is a concept, and only the folder that `discover` wrote says where it lies in each "
                    "image. Give as DATA a CSV in that folder, such as its manifest.csv."
                )
        return cls(columns, conditions, bool(named or conditions or stored or is_own), stored, found, edits, words)


def settled(scene: Scene, bias: Bias, session: Session) -> tuple[Bias, Scene]:
    """The bias with its cues and its rows' filter, and the train and val rows whose columns are filled in."""
    images, notes = scene.train + scene.val, session.notes
    with_cues = [each["column"] for each in bias.findings if each["kind"] != "suspicion"]
    own_columns = [column for column in bias.columns if column not in with_cues]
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
    suspicion, listing = Suspicion.of(scene, words, reader, read, read[:0]), read.decoder.listing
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
    # An exact cue says which images have it, unless taking it off did nothing: the green of a forest is no tint. And
    # only images that the model never saw can show where it lags.
    is_open = not (cues and all(cue.is_exact and cue.is_two_way for cue in cues)) and len(scene.val) > 0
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
