"""How memory and the time of a removal grow with DATA's rows, on generated images of up to 1,000 classes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from unshortcut.api.forget import forget
from unshortcut.api.train import train
from unshortcut.datasets.readers.csv_table import write_csv
from unshortcut.outputs.scratch import Scratch
from unshortcut.progress import track

MAX_CLASSES, REMOVED, SIDE = 1000, 40, 64
TRAINING = "train --removable"

Measure = Callable[..., dict[str, float]]


def compare(rows: int, arch: str, device: str, measure: Measure) -> dict[str, dict[str, float]]:
    """Each step's cost at ten times `rows`, and its growth from `rows`. `measure` runs a step in a new process."""
    with Scratch() as folder:
        table = _write_images(folder, 10 * rows, min(MAX_CLASSES, rows // 5))
        few, many = (
            _costs(table[:count], folder, min(REMOVED, rows // 10), arch, device, measure)
            for count in (rows, 10 * rows)
        )
    return {
        step: {
            "rows": 10 * rows,
            "seconds": cost["seconds"],
            "share": cost["seconds"] / many[TRAINING]["seconds"],
            "share_cpu": cost["cpu_seconds"] / many[TRAINING]["cpu_seconds"],
            "mib": cost["mib"],
            "tenfold": cost["seconds"] / few[step]["seconds"],
            "tenfold_cpu": cost["cpu_seconds"] / few[step]["cpu_seconds"],
            "tenfold_process": cost["process_seconds"] / few[step]["process_seconds"],
            "row_kib": (cost["mib"] - few[step]["mib"]) * 2**10 / (9 * rows),
        }
        for step, cost in many.items()
    }


def _costs(table: pd.DataFrame, folder: Path, removed: int, arch: str, device: str, measure: Measure) -> dict[str, Any]:
    data = folder / f"{len(table)}.csv"
    model, once, twice, large = (folder / f"{len(table)}-{step}" for step in range(4))
    write_csv(table, data)
    first, second = (list(table["file_name"][start : start + removed]) for start in (0, removed))
    share = list(table["file_name"][: len(table) // 100 or 1])
    recipe = {"arch": arch, "size": SIDE, "pretrained": False, "removable": True}
    cost = partial(measure, device=device)
    return {
        TRAINING: cost(train, data, out=model, **recipe),
        "first removal": cost(forget, model, data, images=first, out=once),
        "second removal": cost(forget, once, data, images=second, out=twice),
        "removal of 1%": cost(forget, model, data, images=share, out=large),
    }


def _write_images(folder: Path, count: int, classes: int) -> pd.DataFrame:
    """Each class is a coarse pattern of colours, and each image adds finer noise of its own."""
    random = np.random.default_rng(0)
    patterns = random.uniform(40, 215, (classes, 2, 2, 3)).repeat(4, 1).repeat(4, 2)
    table = pd.DataFrame({"label": [f"c{row % classes}" for row in range(count)]})
    table["file_name"] = [str(folder / label / f"{row}.png") for row, label in enumerate(table["label"])]
    for label in table["label"][:classes]:
        (folder / label).mkdir()
    for row, file in enumerate(track(table["file_name"], "Writing images")):
        coarse = Image.fromarray(random.normal(patterns[row % classes], 30).clip(0, 255).astype(np.uint8))
        coarse.resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(file, compress_level=0)
    return table
