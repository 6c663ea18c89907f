"""The results as JSON, CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from unshortcut import records
from unshortcut.benchmark.folder import write_whole
from unshortcut.benchmark.output.text import LEGEND, by_dataset, directions, grid, one_line, shortfalls, shown

_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def write_tables(results: dict[str, Any], folder: Path) -> None:
    write_whole(folder / records.RESULTS_FILE, records.to_json(results))
    for suffix, render in {"csv": as_csv, "md": as_markdown, "tex": as_latex}.items():
        write_whole(folder / f"results.{suffix}", render(results))


def as_csv(results: dict[str, Any]) -> str:
    """One line per figure, which a spreadsheet can pivot."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["table", "dataset", "method", "metric", "mean", "sd", "seeds", "text"])
    for table in results["tables"]:
        for row in table["rows"]:
            names = [_spreadsheet(name) for name in (table["name"], row["dataset"], row["row"])]
            for key, value in row["values"].items():
                words = shown(value, None) if value.get("counts") else None
                writer.writerow([*names, key, value.get("mean"), value.get("sd"), value["seeds"], words])
    return text.getvalue()


def as_markdown(results: dict[str, Any]) -> str:
    blocks = [f"# {_markdown(_heading(results))}", LEGEND]
    if lacking := shortfalls(results):
        blocks.append("\n".join(f"- {_markdown(line)}" for line in lacking))
    for table in results["tables"]:
        blocks += [f"## {_markdown(table['title'])}", directions(table)]
        for dataset, rows in by_dataset(table).items():
            header, *lines = ([_markdown(cell) for cell in line] for line in grid(table, rows))
            lines = [header, ["---", *["--:"] * (len(header) - 1)], *lines]
            blocks += [f"### {_markdown(dataset)}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def as_latex(results: dict[str, Any]) -> str:
    lines = [
        f"% {one_line(line)}" for line in (_heading(results), r"Needs \usepackage{booktabs}.", *shortfalls(results))
    ]
    for table in results["tables"]:
        for dataset, rows in by_dataset(table).items():
            header, *body = (" & ".join(map(_latex, line)) + r" \\" for line in grid(table, rows))
            caption = _latex(f"{table['title']}: {dataset}. {LEGEND} {directions(table)}")
            lines += ["", r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(table['columns']) + 1)}}}", r"\toprule", header, r"\midrule"]
            lines += [*body, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _heading(results: dict[str, Any]) -> str:
    return f"Suite {results['suite']}" + (f", profile {results['profile']}" if results["profile"] else "")


def _spreadsheet(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + one_line(text)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", one_line(text)).translate(_HTML)


def _latex(text: str) -> str:
    return one_line(text).translate(_LATEX)
