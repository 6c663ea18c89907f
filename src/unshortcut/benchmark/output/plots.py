"""The plots folder. All but the Grad-CAM panels are drawn from results.json alone."""

import io
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from unshortcut.benchmark.experiments.cells import Cell
from unshortcut.benchmark.folder import Folder, file_name, write_whole
from unshortcut.benchmark.output import paper_plots
from unshortcut.benchmark.output.text import by_dataset, one_line
from unshortcut.benchmark.suite import ORIGINAL, RETRAIN, SWEEP, main_rows

_STYLE: dict[Any, Any] = {
    # A dollar sign in a user's name is not mathematics.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
# Clear where there is no evidence, so that the image shows through.
_HEAT = LinearSegmentedColormap.from_list("heat", [(0.8, 0, 0, 0), (0.9, 0.1, 0, 0.5), (1, 0.9, 0, 0.75)])
# As many as fit over one picture.
_PANEL_LETTERS = 16
_REFERENCES = (ORIGINAL, RETRAIN, "mask-logit")
_METHODS = {
    "default": ("Default", "C0"),
    "retrain-short": ("Retraining cut short", "C1"),
    "retrain": ("Full retraining", "0.3"),
    "original": ("The original, for full retraining", "0.3"),
}


def write_plots(results: dict[str, Any], run: Folder, out: Path) -> list[Path]:
    files = []
    with matplotlib.rc_context(_STYLE):
        for name, figure in _plots(results, run):
            if figure:
                picture = io.BytesIO()
                figure.savefig(picture, format="png", dpi=130)
                files.append(out / "plots" / f"{name}.png")
                write_whole(files[-1], picture.getvalue())
    return files


def _plots(results: dict[str, Any], run: Folder) -> Iterator[tuple[str, Figure | None]]:
    suite = results["options"]["suite"]
    if results["suite"] == "accuracy" and "datasets" not in suite:
        yield from ((f"accuracy-{file_name(name)}", accuracy_against_time(results, name)) for name in results["data"])
    # A study has no grid of methods to plot.
    if "datasets" not in suite:
        return
    swept = next((table for table in results["tables"] if table["name"] == SWEEP), None)
    for table in results["tables"]:
        yield f"table-{file_name(table['name'])}", _bars(table)
    for dataset in results["data"]:
        cells = [cell for cell in results["cells"] if cell["dataset"] == dataset and cell["status"] == "done"]
        rows = main_rows((table["rows"] for table in suite["tables"]), dataset)
        rows, name = list(dict.fromkeys([ORIGINAL, RETRAIN, *rows])), file_name(dataset)
        if "shortcut" in suite["figures"]:
            yield f"shortcut-{name}", paper_plots.shortcut(dataset, cells, rows)
        if "partition" in suite["figures"]:
            yield f"partition-{name}", paper_plots.partition(dataset, cells, suite["variants"])
        if swept and dataset in by_dataset(swept):
            yield f"sweep-{name}", paper_plots.sweep(dataset, by_dataset(swept)[dataset], suite["variants"])
        seed = results["options"]["seed"]
        done = {cell["row"] for cell in cells if cell["seed"] == seed}
        maps = {row: run.load_maps(Cell(dataset, seed, row).place) for row in rows if row in done}
        yield f"grad-cam-{name}", _grad_cam(dataset, {row: each for row, each in maps.items() if each})


def _bars(table: dict[str, Any]) -> Figure | None:
    """A panel for each dataset and numeric column, with a line at the retrained model's value."""
    columns = [column for column in table["columns"] if column["digits"] is not None]
    parts = {name: rows for name, rows in by_dataset(table).items() if any(row["seeds"] for row in rows)}
    if not (columns and parts):
        return None
    heights = [0.8 + 0.2 * len(rows) for rows in parts.values()]
    figure = Figure(figsize=(max(6, 1.8 + 1.5 * len(columns)), 0.5 + sum(heights)))
    figure.suptitle(one_line(table["title"]))
    panels = figure.subplots(len(parts), len(columns), squeeze=False, sharey="row", height_ratios=heights)
    for line, (dataset, rows) in zip(panels, parts.items(), strict=True):
        names = [row["row"] for row in rows]
        for axes, column in zip(line, columns, strict=True):
            means, spreads = (
                np.array([r["values"][column["key"]][key] for r in rows], float) for key in ("mean", "sd")
            )
            colours = ["0.65" if name in _REFERENCES else "C0" for name in names]
            axes.barh(range(len(rows)), means, xerr=spreads, color=colours, error_kw={"linewidth": 0.8})
            for place in np.flatnonzero(np.isnan(means)):
                axes.text(0.02, place, "n/a", va="center", color="0.4", transform=axes.get_yaxis_transform())
            if "retrain" in names:
                axes.axvline(means[names.index("retrain")], color="0.3", linestyle=":", linewidth=1)
            if not (means < 0).any():
                axes.set_xlim(left=0, right=None if (means > 0).any() else 1)
            axes.set_title(f"{column['title']}\n({column['better']})")
        line[0].set_yticks(range(len(rows)), map(one_line, names))
        line[0].set(ylabel=one_line(dataset), ylim=(len(rows) - 0.4, -0.6))
    return figure


def _grad_cam(dataset: str, maps: dict[str, dict[str, np.ndarray]]) -> Figure | None:
    """One colour scale for each image across the models, so that a faint map looks faint."""
    if not maps:
        return None
    pictures = next(iter(maps.values()))["pictures"]
    figure = Figure(figsize=(max(6, 1.25 * (len(maps) + 1)), 0.7 + 1.25 * len(pictures)))
    figure.suptitle(f"Grad-CAM of the label's logit: {one_line(dataset)}. One scale for each row.")
    panels = figure.subplots(len(pictures), len(maps) + 1, squeeze=False)
    for index, (line, picture) in enumerate(zip(panels, pictures, strict=True)):
        heats = [each["heat"][index] for each in maps.values()]
        hottest = max(heat.max() for heat in heats) or 1
        frame = (0, picture.shape[1], picture.shape[0], 0)
        line[0].imshow(picture, extent=frame)
        for axes, heat in zip(line[1:], heats, strict=True):
            axes.imshow(picture.mean(2), cmap="gray", vmin=0, vmax=255, extent=frame)
            axes.imshow(heat / hottest, _HEAT, vmin=0, vmax=1, extent=frame, interpolation="bilinear")
        for axes, title in zip(line, ["image", *maps], strict=True):
            axes.set_axis_off()
            axes.set_title(textwrap.fill(one_line(title), _PANEL_LETTERS) if index == 0 else "", fontsize=8)
    return figure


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
