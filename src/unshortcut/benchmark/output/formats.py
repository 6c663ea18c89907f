"""The results as JSON, CSV, Markdown and LaTeX, and as a notebook shows them. Users' names stay text in each."""

import base64
import re
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from unshortcut import records
from unshortcut.benchmark.folder import write_table, write_whole
from unshortcut.benchmark.output.text import LEGEND, by_dataset, directions, grid, heading, one_line, shortfalls, shown
from unshortcut.views import View

_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_STYLE = """
body { font: 14px system-ui, sans-serif }
img { max-width: 100% }
table { border-collapse: collapse }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left }
"""


def write_tables(results: dict[str, Any], folder: Path) -> None:
    write_whole(folder / records.RESULTS_FILE, records.to_json(results))
    write_table(folder / "results.csv", _figures(results))
    write_whole(folder / "results.md", as_markdown(results))
    write_whole(folder / "results.tex", as_latex(results))


def as_frame(table: dict[str, Any], rows: list[dict[str, Any]], escape: Callable[[str], str]) -> pd.DataFrame:
    header, *lines = (list(map(escape, line)) for line in grid(table, rows))
    return pd.DataFrame(lines, columns=header)


def _figures(results: dict[str, Any]) -> pd.DataFrame:
    """One line per figure, which a spreadsheet can pivot."""
    lines = [
        {"table": table["name"], "dataset": row["dataset"], "method": row["row"], "metric": key, **value}
        | {"text": shown(value, None) if value.get("counts") else None}
        for table in results["tables"]
        for row in table["rows"]
        for key, value in row["values"].items()
    ]
    return pd.DataFrame(lines, columns=["table", "dataset", "method", "metric", "mean", "sd", "seeds", "text"])


def as_markdown(results: dict[str, Any]) -> str:
    blocks = [f"# {_markdown(heading(results))}", LEGEND]
    if lacking := shortfalls(results):
        blocks.append("\n".join(f"- {_markdown(line)}" for line in lacking))
    for table in results["tables"]:
        blocks += [f"## {_markdown(table['title'])}", directions(table)]
        for dataset, rows in by_dataset(table).items():
            frame = as_frame(table, rows, _markdown)
            blocks += [
                f"### {_markdown(dataset)}",
                frame.to_markdown(index=False, disable_numparse=True, stralign=None),
            ]
    return "\n\n".join(blocks) + "\n"


def as_latex(results: dict[str, Any]) -> str:
    comments = (heading(results), r"Needs \usepackage{booktabs}.", *shortfalls(results))
    blocks = ["".join(f"% {one_line(line)}\n" for line in comments)]
    for table in results["tables"]:
        for dataset, rows in by_dataset(table).items():
            caption = _latex(f"{table['title']}: {dataset}. {LEGEND} {directions(table)}")
            style, columns = as_frame(table, rows, _latex).style.hide(), "l" + "r" * (len(table["columns"]) + 1)
            blocks.append(
                style.to_latex(column_format=columns, position_float="centering", hrules=True, caption=caption)
            )
    return "\n".join(blocks)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", one_line(text)).translate(_HTML)


def _latex(text: str) -> str:
    return one_line(text).translate(_LATEX)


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
