import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from unshortcut import records
from unshortcut.caveats import Notes, caveat, described
from unshortcut.datasets.cues import UNREAD
from unshortcut.datasets.masks import MASK, subject_columns, with_masks
from unshortcut.datasets.readers.columns import TableOptions
from unshortcut.datasets.readers.csv_table import write_csv
from unshortcut.datasets.readers.tables import file_column
from unshortcut.discovery import words
from unshortcut.discovery.columns import filled, free_name, name_columns, rows_to_fill
from unshortcut.discovery.concepts import find_concepts
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.maps import Maps
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import find_shortcuts
from unshortcut.discovery.slices import find_slices
from unshortcut.discovery.stored import DISCOVERY_FILE, MANIFEST_FILE, REPORT_FILE, write_concepts
from unshortcut.discovery.suspicions import SUSPECT_COLUMN, Suspicion, descriptions_of, try_edit
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.models.teacher import NO_TEACHER, load_teacher
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.bias import own_edits
from unshortcut.pipeline.inputs import usable_images
from unshortcut.pipeline.provenance import library_versions
from unshortcut.preprocessing import Preprocessing
from unshortcut.report.cure import Cure
from unshortcut.report.discovery import lit_pictures, render
from unshortcut.session import DataSource, Session
from unshortcut.session.shared import Shared, takes_shared
from unshortcut.user.code import Code, as_sequence, load_edits
from unshortcut.views import View

NO_VAL = caveat("discovery-without-val")
UNREAD_ROWS = caveat("rows-unread")

_FINDING_COLUMNS = ["status", "kind", "label", "effect", "share_in_class", "share_elsewhere", "column", "description"]
_CONCEPT_COLUMNS = ["column", "label", "effect", "area", "share_in_class", "share_elsewhere"]


@takes_shared
def discover(
    model: ModelSource,
    data: DataSource,
    *,
    out: PathLike | None = None,
    suspect: str | Sequence[str] | None = None,
    edits: Code | Sequence[Code] | None = None,
    teacher: ModelSource | None = None,
    describe: bool = False,
    base: ModelSource | None = None,
    masks: PathLike | None = None,
    all_rows: bool = False,
    **shared: Unpack[Shared],
) -> View:
    """Find what `model` leans on, test it by experiment, and return what discovery.json holds.

    Its tables are `findings`, `concepts`, and `images`, which says for each row of `data` whether it has each.

    Args:
        model: A folder, a checkpoint, a hub id or a module.
        data: A folder, a manifest, a DataFrame or Datasets by split. No finding rests on its test rows.
        out: The folder to write discovery.json, manifest.csv and report.html to.
        suspect: Descriptions such as "a man|a woman". An image-text model sorts the images by them into a column.
        edits: Functions from a PIL image to an edited one of the same class, to test the model with.
        teacher: The network whose features define the concepts. By default the base, or else `model`.
        describe: Let an image-text model propose words for styles, surroundings and slices.
        base: The weights that `model` was fine-tuned from, if they cannot be found automatically.
        masks: A folder with a picture for some or all images that shows where the subject is.
        all_rows: Also look for the finished findings in every other row, the test rows included.

    Example:
        >>> found = unshortcut.discover(model, data)
        >>> found.table("findings")["status"][0]
        'confirmed'
    """
    session = Session(data, shared, out=out, other_inputs=[model, base, masks, teacher], reads_test=True)
    session.data.listing = with_masks(session.data.listing, masks)
    whole, learned_from = session.data.listing.table, session.data.listing.without_test()
    # With the test rows last, their presence changes no other row's number, and so no random choice.
    order = np.argsort((whole["split"] == "test").to_numpy(), kind="stable")
    session.data.listing = replace(learned_from, table=whole.iloc[order]) if all_rows else learned_from
    codes, descriptions = load_edits(edits), None if suspect is None else descriptions_of(suspect)
    flag = "--suspect" if descriptions else "--describe"
    describer = words.Describer(session.device, flag) if describe or descriptions else None
    with repeatable(session.seed, session.device):
        bound = session.open(model)
        images, start = usable_images(bound, "Discovery"), time.perf_counter()
        splits, generator = map(images.in_split, ("train", "val")), torch.Generator().manual_seed(session.seed)
        scene = Scene(bound.model, next(splits), next(splits), BaseFinder(session, bound, base), generator)
        maps, own = _concept_maps(scene, teacher, session), own_edits(scene, codes)
        # A generator of its own, so that all_rows changes no finding.
        sampler, sampling = torch.Generator().manual_seed(session.seed), Notes()
        sample = rows_to_fill(images, sampler, sampling)
        read, suspicion = bound.images - bound.removed if all_rows else sample, None
        if descriptions and describer:
            suspicion = Suspicion.of(scene, descriptions, describer, sample, read - sample)
        findings = [*_search(scene, session), *(try_edit(scene, each) for each in own)]
        name_columns(findings, whole.columns)
        if describer and describe:
            words.describe(scene, findings, describer)
        concepts = find_concepts(scene, maps, findings) if maps else []
        for concept in concepts:
            concept.column = free_name(concept.column, whole.columns)
        table = filled([*findings, *concepts], read)
        if suspicion:
            findings.append(suspicion.finding(scene, column := free_name(SUSPECT_COLUMN, table.columns)))
            table[column] = suspicion.values
        if len(table.columns) > len(whole.columns) and not all_rows:
            session.notes.extend(sampling.caveats)
        table = _with_columns(whole, table, session)
        findings.sort(key=lambda finding: finding.rank, reverse=True)
        lit = [lit_pictures(each) for each in concepts]
    flags = {"--base": base, **session.flags, "--seed": session.seed or None}
    manifest = Path(out, MANIFEST_FILE) if out is not None and not session.data.listing.fetch_item else None
    # The manifest that is written has our own columns.
    flags |= TableOptions().flags if manifest else {"--masks": masks}
    given = {code.name: each for code, each in zip(codes, as_sequence(edits), strict=True)}
    cure = Cure(model, manifest or data, flags, bool(manifest), given)
    confirmed = [each for each in findings if each.is_confirmed]

    def command(chosen: list[Finding]) -> str:
        """Without a manifest, `debias` either searches or takes the user's suspicions. The search comes first."""
        if manifest:
            return cure([each.column for each in chosen])
        if any(each.kind not in ("edit", "suspicion") for each in chosen):
            return cure([])
        suspected = "|".join(descriptions or ()) if any(each.kind == "suspicion" for each in chosen) else None
        return replace(cure, flags=flags | {"--suspect": suspected})([each.column for each in chosen])

    result: dict[str, Any] = {
        "format_version": records.FORMAT_VERSION,
        "findings": [
            each.described | {"command": command([each]) if each.is_confirmed or each.kind == "suspicion" else None}
            for each in findings
        ],
        "concepts": [each.described | {"command": cure([each.column]) if manifest else None} for each in concepts],
        "command": command(confirmed) if confirmed else None,
        "images": {"train": len(scene.train), "val": len(scene.val)},
        **described(session.notes.caveats),
        "seed": session.seed,
        "seconds": time.perf_counter() - start,
        "device": str(session.device),
        "versions": library_versions(),
    }
    page = render(result, [finding.exhibits for finding in findings], lit, cure, bound.classes.name)

    def write(folder: Path) -> None:
        is_portable = isinstance(data, str | os.PathLike) and manifest and not Path(data).expanduser().is_absolute()
        paths = ["file_name", *{MASK} & set(subject_columns(session.data.listing))] if is_portable else []
        home = session.output.path or folder
        moved = {each: file_column([_relative(file, home) for file in table[each]], table.index) for each in paths}
        records.write_json(folder / DISCOVERY_FILE, result)
        write_csv(table.assign(**moved), folder / MANIFEST_FILE)
        if concepts:
            names = [_relative(each, home) if is_portable else each for each in read.table["file_name"]]
            write_concepts(folder, names, concepts[0].concept.patches(read))
        # A file name need not be valid UTF-8.
        (folder / REPORT_FILE).write_text(page, encoding="utf-8", errors="backslashreplace")

    session.output.write(write)
    summary = (
        f"Confirmed: {', '.join(each.column for each in confirmed)}." if confirmed else "No shortcut was confirmed."
    )
    tables = {"findings": pd.DataFrame(result["findings"], columns=_FINDING_COLUMNS), "images": table}
    tables["concepts"] = pd.DataFrame(result["concepts"], columns=_CONCEPT_COLUMNS)
    return View(result, summary=summary, tables=tables, page=page)


def _search(scene: Scene, session: Session) -> list[Finding]:
    findings = find_shortcuts(scene, session.notes)
    if not len(scene.val):
        session.notes.add(
            NO_VAL, "DATA has no val split. On images that it was trained on, a model's faults show less."
        )
    return sorted(findings + find_slices(scene), key=lambda finding: finding.rank, reverse=True)


def _concept_maps(scene: Scene, teacher: ModelSource | None, session: Session) -> Maps | None:
    if scene.scale is None:
        return None
    if teacher is None or teacher == NO_TEACHER:
        return scene.maps
    student = scene.train.decoder.preprocessing or Preprocessing()
    return Maps.of_teacher(load_teacher(teacher, student, 0, session.device, session.notes), scene.scale)


def _with_columns(whole: pd.DataFrame, read: pd.DataFrame, session: Session) -> pd.DataFrame:
    """DATA's rows in their own order. `read` lacks some of them, such as those whose files were deleted."""
    added = read.drop(columns=whole.columns).reindex(whole.index, fill_value=UNREAD)
    if unread := int((added == UNREAD).any(axis=1).sum()):
        session.notes.add(
            UNREAD_ROWS,
            f"{unread:,} rows, such as test rows, were not read and say {UNREAD!r} in the new columns. "
            "To audit by those columns, fill them in with --all-rows.",
        )
    return pd.concat([whole, added], axis=1).reset_index(drop=True)


def _relative(file: str, folder: Path) -> str:
    return os.path.relpath(Path(file).parent.resolve() / Path(file).name, folder) if file else file
