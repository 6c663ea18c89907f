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
from unshortcut.api.bases import BaseFinder
from unshortcut.api.commands import shell_command
from unshortcut.api.inputs import usable_images
from unshortcut.api.result import library_versions
from unshortcut.api.session import DataSource, Session
from unshortcut.api.shared import Shared, takes_shared
from unshortcut.datasets.cues import UNREAD
from unshortcut.discovery import words
from unshortcut.discovery.columns import filled, name_columns, rows_to_fill
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.properties import find_properties
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import MIN_IMAGES, find_in_classes
from unshortcut.discovery.slices import find_slices
from unshortcut.engine import ranks
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.report.discovery import render

DISCOVERY_FILE, MANIFEST_FILE, REPORT_FILE = "discovery.json", "manifest.csv", "report.html"


@takes_shared
def discover(
    model: ModelSource,
    data: DataSource,
    *,
    out: PathLike | None = None,
    describe: bool = False,
    base: ModelSource | None = None,
    all_rows: bool = False,
    **shared: Unpack[Shared],
) -> dict[str, Any]:
    """Find what `model` leans on, test it by experiment, and return what discovery.json holds.

    With `all_rows`, the finished findings are also looked for in every other row, the test rows included.
    """
    session = Session(
        data,
        shared,
        out=out,
        other_inputs=[model, base],
        reads_test=True,
    )
    whole, learned_from = session.listing.table, session.listing.without_test()
    # With the test rows last, their presence changes no other row's number, and so no random choice.
    order = np.argsort((whole["split"] == "test").to_numpy(), kind="stable")
    session.listing = replace(learned_from, table=whole.iloc[order]) if all_rows else learned_from
    describer = words.Describer(session.device) if describe else None
    with repeatable(session.seed, session.device):
        bound = session.open(model)
        images, start = usable_images(bound, "Discovery"), time.perf_counter()
        splits, generator = map(images.in_split, ("train", "val")), torch.Generator().manual_seed(session.seed)
        scene = Scene(bound.model, next(splits), next(splits), BaseFinder(session, bound, base), generator)
        findings = _search(scene, session)
        name_columns(findings, whole.columns)
        if describer:
            words.describe(scene, findings, describer)
        table = whole
        if session.output and any(finding.detect for finding in findings):
            read = bound.images - bound.removed if all_rows else rows_to_fill(images, generator, session.notes)
            table = _with_columns(whole, filled(findings, read), order, session)
    flags = {"--base": base, **session.flags, "--out": "debiased"}
    manifest = Path(out, MANIFEST_FILE) if out is not None and not session.listing.fetch_item else None
    result = {
        "format_version": records.FORMAT_VERSION,
        "findings": [each.described | {"command": _cure(model, data, manifest, [each], flags)} for each in findings],
        "command": _cure(model, data, manifest, [each for each in findings if each.is_confirmed], flags),
        "images": {"train": len(scene.train), "val": len(scene.val)},
        **session.notes.described,
        "seed": session.seed,
        "seconds": time.perf_counter() - start,
        "device": str(session.device),
        "versions": library_versions(),
    }
    if session.output:
        ranks.wait_for_all()
        if ranks.is_rank_zero():
            if isinstance(data, str | os.PathLike) and manifest and not Path(data).expanduser().is_absolute():
                table = table.assign(file_name=[_relative(file, session.output.path) for file in table["file_name"]])
            page = render(result, [finding.exhibits for finding in findings], bound.classes.name)
            with session.output.writing() as folder:
                records.write_json(folder / DISCOVERY_FILE, result)
                # A file name need not be valid UTF-8.
                table.to_csv(folder / MANIFEST_FILE, index=False, errors="backslashreplace")
                (folder / REPORT_FILE).write_text(page, encoding="utf-8", errors="backslashreplace")
    return result


def _search(scene: Scene, session: Session) -> list[Finding]:
    findings = list(find_properties(scene))
    if scene.scale is None:
        session.notes.add("The inputs are no pictures, so nothing was sought in their pixels.")
    else:
        findings += find_in_classes(scene)
        sizes = scene.train.labels.unique(return_counts=True)[1]
        if small := int((sizes < MIN_IMAGES).sum()):
            session.notes.add(f"{small} classes have fewer than {MIN_IMAGES} train images, too few to find a cue in.")
    if not len(scene.val):
        session.notes.add("DATA has no val split. On images that it was trained on, a model's faults show less.")
    findings += find_slices(scene)
    return sorted(findings, key=lambda finding: finding.rank, reverse=True)


def _with_columns(whole: pd.DataFrame, read: pd.DataFrame, order: np.ndarray, session: Session) -> pd.DataFrame:
    """DATA's rows in their own order. Row i of `read` is row `order[i]` of them."""
    added = read.drop(columns=whole.columns).set_axis(order[: len(read)]).reindex(range(len(whole)), fill_value=UNREAD)
    if unread := int((added == UNREAD).any(axis=1).sum()):
        session.notes.add(
            f"{unread:,} rows, such as test rows, were not read and say {UNREAD!r} in the new columns. "
            "To audit by those columns, fill them in with --all-rows."
        )
    return pd.concat([whole.reset_index(drop=True), added], axis=1)


def _relative(file: str, folder: Path) -> str:
    return os.path.relpath(Path(file).parent.resolve() / Path(file).name, folder)


def _cure(
    model: ModelSource, data: DataSource, manifest: Path | None, findings: Sequence[Finding], flags: dict[str, Any]
) -> str | None:
    """Without a manifest to name columns in, `debias` finds the confirmed cues again by itself."""
    if manifest and findings:
        return shell_command("debias", [model, manifest], {"--attribute": [each.column for each in findings]} | flags)
    return shell_command("debias", [model, data], flags) if any(each.is_confirmed for each in findings) else None
