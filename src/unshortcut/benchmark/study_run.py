"""Running a study on each of its datasets, and gathering its lines into results.json."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from unshortcut import records
from unshortcut.benchmark.folder import Destination, Folder, copy_whole
from unshortcut.benchmark.output.formats import write_tables
from unshortcut.benchmark.output.results import over_seeds
from unshortcut.benchmark.study import Line, Run, Study
from unshortcut.datasets.fashion import write_fashion
from unshortcut.datasets.readers.paths import read_listing
from unshortcut.errors import InputError, unknown
from unshortcut.models.loading import PathLike

EMBEDDED = "fashion"
EMBEDDED_CLASSES = ("t-shirt", "trouser", "pullover", "sneaker", "bag")


def run_study(
    study: Study,
    out: PathLike,
    data: Mapping[str, PathLike],
    only: list[str],
    seeds: range,
    profile: str | None,
    device: str,
    overwrite: bool,
) -> dict[str, Any]:
    """`only` holds datasets, or DATASET/CLASS. A later run may add seeds, classes and datasets to the folder."""
    profile = profile or study.profiles[0]
    if profile not in study.profiles:
        raise unknown(f"profile of the study {study.name}", profile, study.profiles)
    picks = [each.partition("/")[::2] for each in only]
    sources = _sources(study, data, [dataset for dataset, _ in picks])
    listings = {name: read_listing(source) for name, source in sources.items() if source}
    hashes = {name: listing.verify() for name, listing in listings.items()}
    options = {"suite": {"name": study.name, "profile": profile, "figures": []}, "device": device}
    inputs = [*filter(None, sources.values()), *(Path(file) for each in listings.values() for file in each.files)]
    lines: list[tuple[str, Line]] = []
    with Destination(out, options, overwrite, inputs) as destination:
        folder = destination.open()
        for name, source in sources.items():
            manifest = source or _embedded(folder)
            _claim(folder, name, hashes.get(name, EMBEDDED))
            classes = [label for dataset, label in picks if dataset == name and label]
            for line in study.program(Run(name, manifest, list(seeds), classes, profile, device, folder)):
                lines.append((name, line))
                write_tables(_results(study, options, list(sources), lines), folder.path)
    return _results(study, options, list(sources), lines)


def _sources(study: Study, data: Mapping[str, PathLike], only: list[str]) -> dict[str, Path | None]:
    for name in [*data, *only]:
        if name not in study.datasets:
            raise unknown(f"dataset of the study {study.name}", name, study.datasets)
    wanted = list(dict.fromkeys(only or data or [EMBEDDED if EMBEDDED in study.datasets else study.datasets[0]]))
    for name in wanted:
        if name not in data and name != EMBEDDED:
            raise InputError(f"No manifest was given for {name}. Pass --data {name}=MANIFEST.")
    return {name: Path(data[name]).expanduser() if name in data else None for name in wanted}


def _embedded(folder: Folder) -> Path:
    """With half of each class in other classes' colours, so that colour is no strong shortcut."""
    manifest = folder.manifest(EMBEDDED)
    if not manifest.exists():
        with TemporaryDirectory() as scratch:
            copy_whole(write_fashion(Path(scratch), EMBEDDED_CLASSES, conflicting=0.5).parent, manifest.parent)
    return manifest


def _claim(folder: Folder, dataset: str, data_hash: str) -> None:
    if (folder.load_data(dataset) or {"hash": data_hash})["hash"] != data_hash:
        raise InputError(
            f"--out {folder.path} was made with other images or rows for {dataset}. "
            "Name a new folder, or pass --overwrite."
        )
    folder.store_data(dataset, {"hash": data_hash})


def _results(study: Study, options: dict[str, Any], ran: list[str], lines: list[tuple[str, Line]]) -> dict[str, Any]:
    tables = []
    for name, (title, columns) in study.tables.items():
        by_row: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for dataset, line in lines:
            if line.table == name:
                by_row.setdefault((dataset, line.row), []).append(line.values)
        rows = [
            {"dataset": dataset, "row": row, "seeds": len(measured)}
            | {"values": {key: over_seeds(each, [one.get(key) for one in measured]) for key, each in columns.items()}}
            for (dataset, row), measured in by_row.items()
        ]
        described = [{"key": key, **column._asdict()} for key, column in columns.items()]
        tables += [{"name": name, "title": title, "columns": described, "rows": rows}] if rows else []
    return {
        "format_version": records.FORMAT_VERSION,
        "suite": study.name,
        "profile": options["suite"]["profile"],
        "counts": {"done": len(lines), "failed": 0, "pending": 0},
        "skipped": [name for name in study.datasets if name not in (*ran, EMBEDDED)],
        "tables": tables,
        "options": options,
        "cells": [{"dataset": dataset, "status": "done", **line._asdict()} for dataset, line in lines],
    }
