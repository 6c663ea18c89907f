"""results.json: every cell that is finished, compared with its references, and the means over seeds."""

import statistics
from collections import Counter
from dataclasses import asdict
from typing import Any

from unshortcut import records
from unshortcut.auditing.classes.evidence import Evidence
from unshortcut.auditing.classes.verdict import verdicts
from unshortcut.auditing.classes.weighing import Panel
from unshortcut.auditing.comparison import co_bum_of, drops_of
from unshortcut.benchmark.experiments.cells import Cell, cells_of, plan
from unshortcut.benchmark.folder import Folder
from unshortcut.benchmark.output.columns import COLUMNS, Column
from unshortcut.benchmark.suite import ORIGINAL, Suite, Table
from unshortcut.catalogue import value_at

Content = dict[str, Any]


def gather(suite: Suite, folder: Folder, options: dict[str, Any]) -> dict[str, Any]:
    """Covers every dataset that the folder holds, whichever run added it."""
    data = {name: described for name in suite.datasets if (described := folder.load_data(name))}
    cells = {cell: folder.load(cell) or {"status": "pending"} for cell in plan(suite, list(data), options["seed"])}
    done = {cell: content for cell, content in cells.items() if content["status"] == "done"}
    for cell in done:
        _compare(suite, cell, done)
    tables = [_table(suite, table, list(data), done, options["seed"]) for table in suite.tables]
    counts = Counter(content["status"] for content in cells.values())
    return {
        "format_version": records.FORMAT_VERSION,
        "suite": suite.name,
        "profile": suite.profile,
        "counts": {status: counts[status] for status in ("done", "failed", "pending")},
        "skipped": [name for name in suite.datasets if name not in data],
        "tables": [table for table in tables if table["rows"]],
        "options": options,
        "data": data,
        "cells": [asdict(cell) | _without_evidence(content) for cell, content in cells.items()],
    }


def _without_evidence(content: Content) -> Content:
    """Thousands of resampled figures, which stay in the cell's own file."""
    return {key: value for key, value in content.items() if not key.endswith("evidence")}


def _compare(suite: Suite, cell: Cell, done: dict[Cell, Content]) -> None:
    """Add what an audit derives from the references of the same dataset and seed."""

    def reference(method: str) -> Content:
        peers = (Cell(cell.dataset, cell.seed, row) for row, each in suite.variants.items() if each.method == method)
        return next((done[peer] for peer in peers if peer in done), {})

    content, dataset = done[cell], suite.datasets[cell.dataset]
    figures, record = content["figures"], content["record"]
    original, retrained = done.get(cell.original, {}).get("figures"), reference("retrain")
    figures["seconds"] = record["seconds"]
    figures["goal"] = None if cell.row == ORIGINAL else "met" if record["goal_met"] else "missed"
    if suite.is_swept(cell.row):
        return
    if original and dataset.attributes:
        figures |= drops_of(figures, original)
    if dataset.target:
        figures |= _verdict(content, done.get(cell.original, {}), retrained)
    elif original and retrained and cell.row != ORIGINAL:
        models = {"original": original, "retrained": retrained["figures"]}
        times = record["seconds"], retrained["record"]["seconds"]
        figures["co_bum"] = co_bum_of(figures, models, content["class_count"], *times)


def _verdict(content: Content, original: Content, retrained: Content) -> Content:
    def evidence(of: Content, key: str = "evidence") -> Evidence | None:
        return Evidence.from_json(of[key]) if of.get(key) else None

    ours = Evidence.from_json(content["evidence"])
    base = evidence(original, "base_evidence")
    panel = Panel(ours, evidence(original), list(filter(None, [evidence(retrained)])), base, base is not None)
    found = verdicts(panel, "weights")
    return {key: found[key] for key in ("verdict", "reason", "access", "traces")}


def _table(suite: Suite, table: Table, datasets: list[str], done: dict[Cell, Content], seed: int) -> dict[str, Any]:
    rows = []
    for dataset in filter(datasets.__contains__, table.rows):
        for row in table.rows[dataset]:
            planned = cells_of(suite, table, dataset, row, seed)
            figures = [done[cell]["figures"] for cell in planned if cell in done]
            values = {key: over_seeds(COLUMNS[key], [value_at(each, key) for each in figures]) for key in table.columns}
            rows.append({"dataset": dataset, "row": row, "seeds": len(figures), "values": values})
    columns = [{"key": key, **COLUMNS[key]._asdict()} for key in table.columns]
    return {"name": table.name, "title": table.title, "columns": columns, "rows": rows}


def over_seeds(column: Column, values: list[Any]) -> dict[str, Any]:
    """The mean and the sample standard deviation of the seeds that define the figure."""
    defined = [value for value in values if value is not None]
    if column.digits is None:
        return {"counts": dict(Counter(defined).most_common()), "seeds": len(defined)}
    return {
        "mean": round(statistics.fmean(defined), 4) if defined else None,
        "sd": round(statistics.stdev(defined), 4) if len(defined) > 1 else None,
        "seeds": len(defined),
    }
