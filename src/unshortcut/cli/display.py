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

from unshortcut.benchmark import text as bench_text

MAX_GROUP_ROWS = 16
_FIGURES = (
    ("accuracy", "Accuracy", "higher"),
    ("retain_accuracy", "Retain accuracy", "higher"),
    ("forget_accuracy", "Forget accuracy", "lower"),
    ("forget_aligned_accuracy", "  aligned", "lower"),
    ("forget_conflicting_accuracy", "  conflicting", "lower"),
    ("forget_gap", "  gap", "lower"),
    ("forget_max_group_accuracy", "  higher of the two (WGA)", "lower"),
    ("recovery.rebias", "Attack: rebias", "as retrained"),
    ("recovery.prototype", "Attack: prototype", "as retrained"),
    ("recovery.probe", "Attack: probe", "as retrained"),
    ("recovery.relearn", "Attack: relearn", "as retrained"),
    ("train.retain_accuracy", "Train retain accuracy", "higher"),
    ("train.forget_accuracy", "Train forget accuracy", "as retrained"),
    ("train.mia_auc", "Membership AUC, by loss", "near 0.5"),
    ("train.mia_attacker_auc", "Membership AUC, attacker", "near 0.5"),
    ("aligned_accuracy", "Aligned accuracy", "higher"),
    ("conflicting_accuracy", "Conflicting accuracy", "higher"),
    ("worst_group_accuracy", "Worst group", "higher"),
    ("demographic_parity", "Demographic parity gap", "lower"),
    ("drops.demographic_parity", "  drop, %", "higher"),
    ("equalized_odds", "Equalized odds gap", "lower"),
    ("drops.equalized_odds", "  drop, %", "higher"),
    ("co_bum.score", "Co-BUM (our components)", "higher"),
    *(
        (f"co_bum.components.{name}", f"  {name}", "higher")
        for name in ("utility", "fairness", "privacy", "quality", "efficiency")
    ),
)
_ABSENT = object()


class NoteFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def is_leader() -> bool:
    """Under torchrun, one process speaks for all."""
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
        tried = [[each["method"], *(_number(each.get(key), key) for key in keys)] for each in content["search"]]
        table(["Tried, on validation data", "Worst group", "Mean group", "Accuracy"], tried)
        for name, why in details["skipped"].items():
            line(f"Skipped {name}: it {why}.")
        line(details["reason"])
    elif figures:
        table(
            ["On validation data", "%"],
            ([key.replace("_", " "), _number(value, key)] for key, value in figures.items()),
        )
    outcome = "done" if content["goal_met"] else "goal not met"
    line(f"{content['method']}: {outcome}, in {content['seconds']:.1f} s. The model is in {out}")


def audit(content: dict[str, Any], out: Path) -> None:
    models = content["models"] | ({"mask-logit": content["control"]} if content["control"] else {})
    rows = [
        [title, *(_number(_at(figures, path), path) for figures in models.values()), better]
        for path, title, better in _FIGURES
        if _at(models["model"], path) is not _ABSENT
    ]
    table(["Test split, %", *models, "Better"], rows)
    groups = list(zip(*(figures.get("groups", []) for figures in content["models"].values()), strict=True))
    if 0 < len(groups) <= MAX_GROUP_ROWS:
        rows = [
            [
                *(row[0][key] for key in ("label", "attribute", "count")),
                *(_number(each["accuracy"], "") for each in row),
            ]
            for row in groups
        ]
        table(["Label", "Attribute", "Images", *content["models"]], rows)
    if content["verdict"]:
        line(f"Verdict: {content['verdict']}. {content['reason']}")
    if content["verdict"] == "no-reference" and content["commands"]["retrain"]:
        line(f"Train a reference, then pass it as --retrained: {content['commands']['retrain']}")
    line(f"The report is in {out / 'report.html'}")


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
    rows = ([each["name"], ", ".join(each["jobs"]), ", ".join(each["needs"]), each["summary"]] for each in listed)
    table(["Method", "Jobs", "Needs", "What it does"], rows)


def _at(figures: Any, path: str) -> Any:
    for key in path.split("."):
        if not isinstance(figures, dict) or key not in figures:
            return _ABSENT
        figures = figures[key]
    return figures


def _number(value: Any, name: str) -> str:
    if value is None or value is _ABSENT:
        return "undefined" if value is None else ""
    return f"{value:.2f}" if "auc" in name or "co_bum" in name else f"{value:.1f}"
