"""results.json: every cell, and the tables of means over seeds."""

import statistics
from collections import Counter
from typing import Any

from unshortcut import records
from unshortcut.benchmark.folder import Folder
from unshortcut.benchmark.output.columns import Column
from unshortcut.benchmark.study import EMBEDDED, Progress, Study


def gather(study: Study, progress: Progress, folder: Folder, options: dict[str, Any]) -> dict[str, Any]:
    counts = Counter(cell["status"] for cell in progress.cells)
    tables = (_table(study, name, progress) for name in study.tables)
    skipped = [each.name for name, each in study.datasets.items() if name not in progress.lines]
    # In a Python study the embedded images only stand in for real ones, so they are never missed.
    skipped = [name for name in skipped if study.is_grid or name != EMBEDDED]
    return {
        "format_version": records.FORMAT_VERSION,
        "suite": study.name,
        "profile": options["suite"]["profile"],
        "counts": {status: counts[status] for status in ("done", "failed", "pending")},
        "skipped": list(dict.fromkeys(skipped)),
        "tables": [table for table in tables if table["rows"]],
        "options": options | {"suite": options["suite"] | study.settings},
        "data": {name: folder.load_data(study.datasets[name].name) for name in progress.lines},
        "cells": progress.cells,
    }


def _table(study: Study, name: str, progress: Progress) -> dict[str, Any]:
    title, columns = study.tables[name]
    by_row: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for dataset, lines in progress.lines.items():
        for line in (each for each in lines if each.table == name):
            by_row.setdefault((dataset, line.row), []).extend([] if line.values is None else [line.values])
    rows = [
        {"dataset": dataset, "row": row, "seeds": len(measured)}
        | {"values": {key: _over_seeds(each, [one.get(key) for one in measured]) for key, each in columns.items()}}
        for (dataset, row), measured in by_row.items()
    ]
    described = [{"key": key, **column._asdict()} for key, column in columns.items()]
    return {"name": name, "title": title, "columns": described, "rows": rows}


def _over_seeds(column: Column, values: list[Any]) -> dict[str, Any]:
    """The mean and the sample standard deviation of the seeds that define the figure."""
    defined = [value for value in values if value is not None]
    if column.digits is None:
        return {"counts": dict(Counter(defined).most_common()), "seeds": len(defined)}
    return {
        "mean": round(statistics.fmean(defined), 4) if defined else None,
        "sd": round(statistics.stdev(defined), 4) if len(defined) > 1 else None,
        "seeds": len(defined),
    }
