"""The plot of the study `accuracy`."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from unshortcut.benchmark.output.text import one_line

_METHODS = {
    "default": ("Default", "C0"),
    "retrain-short": ("Retraining cut short", "C1"),
    "retrain": ("Full retraining", "0.3"),
    "original": ("The original, for full retraining", "0.3"),
}


def accuracy_against_time(results: dict[str, Any], dataset: str) -> Figure | None:
    """A panel for each table. A line joins a method's means over the seeds, and each faint dot is one run."""
    cells = [cell for cell in results["cells"] if cell["dataset"] == dataset and "seconds" in cell["values"]]
    if not cells:
        return None
    runs = pd.DataFrame([{"table": cell["table"], "row": cell["row"], **cell["values"]} for cell in cells])
    runs["method"] = runs["row"].str.partition(",")[0]
    titles = {table["name"]: table["title"] for table in results["tables"]}
    figure = Figure(figsize=(8, 3.4))
    figure.suptitle(f"Accuracy against time: {one_line(dataset)}")
    panels = figure.subplots(1, runs["table"].nunique(), squeeze=False)[0]
    for axes, (table, of_table) in zip(panels, runs.groupby("table", sort=False), strict=True):
        for method, rows in of_table.groupby("method", sort=False):
            label, colour = _METHODS[str(method)]
            means = rows.groupby("row")[["time", "accuracy"]].mean().sort_values("time")
            axes.scatter(rows["time"], rows["accuracy"], s=10, color=colour, alpha=0.35)
            axes.plot(means["time"], means["accuracy"], "o-", color=colour, label=label)
            if method in ("retrain", "original"):
                axes.axhline(means["accuracy"].iloc[0], color=colour, linestyle=":", linewidth=1)
        axes.set(title=titles[table], xlabel="Share of full retraining's time", ylabel="Test accuracy (%)", xlim=0)
    panels[0].legend(loc="lower right")
    return figure
