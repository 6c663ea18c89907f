"""Results as terminal text. Users' names stay text: no markup, no control characters."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unshortcut.benchmark.output import text as bench_text

MATCHES_SHOWN = 20


class NoteFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def is_rank_zero() -> bool:
    """Under torchrun, only rank 0 prints."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def line(text: str) -> None:
    Console().print(Text(printable(text)), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        grid.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    # A pipe or a file has no width to fit, and folded cells would break the rows.
    Console(width=None if Console().is_terminal else 1000).print(grid)


def record(content: dict[str, Any], out: Path | None) -> None:
    details, figures = content.get("details", {}), content.get("validation", {})
    if "skipped" in details:
        keys = ("worst_group_accuracy", "mean_group_accuracy", "accuracy")
        tried = [[each["method"], *(number(each.get(key)) for key in keys)] for each in content["search"]]
        # After a miss, its cause and the next step are all that the user needs. The record has the rest.
        if details["chosen_method"]:
            table(["Tried, on validation data", "Worst group", "Mean group", "Accuracy"], tried)
            line(details["reason"])
    elif figures:
        table(
            ["On training images" if "train_accuracy" in figures else "On validation data", "%"],
            ([key.replace("_", " "), number(value, 2 if "auc" in key else 1)] for key, value in figures.items()),
        )
    if matches := [each for each in content.get("images", {}).get("matches", []) if not each["same_bytes"]]:
        rows = (
            [each["file_name"], each["of"], f"{each['similarity']:.3f}", each["verdict"]]
            for each in matches[:MATCHES_SHOWN]
        )
        table(["Matched by content", "Like", "Similarity", "Verdict"], rows)
        if len(matches) > MATCHES_SHOWN:
            line(f"The private store's history.json lists all {len(matches):,}.")
    if content.get("accuracy_change") is not None:
        line(_accuracy_change(content))
    if content["job"] == "forget":
        line(_exactness(content))
    if receipt := content.get("receipt"):
        line(f"The receipt's verdict: {receipt['verdict']}.")
    if content["store"] and content["store"]["required"]:
        line("Keep the model's private store, and do not publish it. Later runs on this model need it.")
    outcome = "done" if content["goal_met"] else "goal not met"
    line(f"{content['method']}: {outcome}, in {content['seconds']:.1f} s. The model is in {out}")


def _exactness(content: dict[str, Any]) -> str:
    if not content["exact"]:
        return "The removal is not exact."
    start = content["replay"]["plan"]["start"] if content["replay"] else "base"
    given = {"base": ", given that the base never saw it", "trainer": ", given that the trainer read nothing else"}
    return f"The removal is exact{given.get(start, '')}."


def _accuracy_change(content: dict[str, Any]) -> str:
    figures, (low, high) = content["accuracy"], content["intervals"]["accuracy_change"]
    worst = figures["worst_class"]
    lost = (
        f" {worst['label']!r} lost most: {worst['before']:.0f}% to {worst['after']:.0f}%."
        if worst and worst["after"] < worst["before"]
        else ""
    )
    return (
        f"On {figures['count']:,} {figures['judged_on']} that stay, accuracy went from {figures['before']:.1f}% "
        f"to {figures['after']:.1f}% "
        f"({content['accuracy_change']:+.1f}, between {low:+.1f} and {high:+.1f}).{lost} "
        f"Mean confidence went from {figures['original_confidence']:.2f} to {figures['confidence']:.2f}."
    )


def dataset(summary: dict[str, Any]) -> None:
    splits = ("train", "val", "test")
    rows = ([group[key] for key in ("label", "attribute", *splits)] for group in summary["groups"])
    table(["label", summary["attribute"], *splits], rows)
    line(f"The manifest is in {summary['manifest']}")


def benchmark(results: dict[str, Any], out: Path) -> None:
    for each in results["tables"]:
        for name, rows in bench_text.by_dataset(each).items():
            line(f"{each['title']}: {name}")
            header, *lines = bench_text.grid(each, rows)
            table(header, lines)
        line(bench_text.directions(each))
        line("")
    for sentence in (bench_text.LEGEND, *bench_text.shortfalls(results), f"The tables and plots are in {out}"):
        line(sentence)


def methods(listed: list[dict[str, Any]]) -> None:
    rows = (
        [
            each["name"],
            ", ".join([*each["jobs"], *["images"] * each["images"]]),
            ", ".join(each["needs"]),
            each["summary"],
        ]
        for each in listed
    )
    table(["Method", "Jobs", "Needs", "What it does"], rows)


def number(value: float | None, digits: int = 1) -> str:
    return "undefined" if value is None else f"{value:.{digits}f}"
