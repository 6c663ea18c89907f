"""The results as a notebook shows them."""

import base64
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from unshortcut.benchmark.output.formats import as_frame
from unshortcut.benchmark.output.text import LEGEND, by_dataset, directions, heading, one_line, shortfalls, shown
from unshortcut.views import View

_STYLE = """
body { font: 14px system-ui, sans-serif }
img { max-width: 100% }
table { border-collapse: collapse }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left }
"""


def view(results: dict[str, Any], plots: list[Path]) -> View:
    counts = ", ".join(f"{count} {status}" for status, count in results["counts"].items() if count)
    tables = {table["name"]: _numbers(table) for table in results["tables"]}
    return View(results, summary=f"{heading(results)}. Cells: {counts}.", tables=tables, page=_page(results, plots))


def _numbers(table: dict[str, Any]) -> pd.DataFrame:
    """A column of means under each figure's key, and its standard deviations under `KEY_sd`."""
    rows = table["rows"]
    frame = pd.DataFrame(
        [(row["dataset"], row["row"], row["seeds"]) for row in rows], columns=["dataset", "method", "seeds"]
    )
    for column in table["columns"]:
        key = column["key"]
        values = [row["values"][key] for row in rows]
        if column["digits"] is None:
            frame[key] = [shown(value, None) if value["seeds"] else None for value in values]
        else:
            frame[[key, f"{key}_sd"]] = pd.DataFrame(values)[["mean", "sd"]].astype(float)
    return frame


def _page(results: dict[str, Any], plots: list[Path]) -> str:
    parts = [f"<p>{escape(line)}</p>" for line in (LEGEND, *shortfalls(results))]
    for table in results["tables"]:
        for dataset, rows in by_dataset(table).items():
            parts.append(f"<h3>{escape(table['title'])}: {escape(dataset)}</h3>")
            parts.append(as_frame(table, rows, one_line).to_html(index=False, border=0))
        parts.append(f"<p>{escape(directions(table))}</p>")
    for plot in plots:
        parts.append(
            f'<img alt="{plot.stem}" src="data:image/png;base64,{base64.b64encode(plot.read_bytes()).decode()}">'
        )
    return f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>{"".join(parts)}'
