import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unshortcut import records
from unshortcut.datasets.readers.csv_table import write_csv
from unshortcut.datasets.releases.registry import find_release
from unshortcut.datasets.releases.release import Build, Release
from unshortcut.errors import InputError
from unshortcut.options import build_options
from unshortcut.outputs import OutputFolder

SPLITS = ["train", "val", "test"]
SUMMARY_FILE = "data.json"


def data(
    name: str,
    source: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Turn a dataset's release into `out/manifest.csv`, and return its group counts."""
    release = find_release(name)
    settings = build_options(release.options, options, name)
    if seed < 0:
        raise InputError(f"--seed must be at least 0, but got {seed}.")
    root = _root(release, source)
    output = OutputFolder(out, overwrite, [source, root])
    with output.writing() as folder:
        rows = release.rows(Build(root or folder, folder, np.random.default_rng(seed)), settings)
        in_release = [file for file in rows["file_name"] if Path(file).is_absolute()]
        _refuse_incomplete(rows, in_release, root)
        output.protect(in_release)
        write_csv(rows, folder / "manifest.csv")
        summary = {"format_version": records.FORMAT_VERSION, "name": name, "options": asdict(settings), "seed": seed}
        summary |= {"attribute": release.attribute, "groups": _group_counts(rows, release.attribute)}
        records.write_json(folder / SUMMARY_FILE, summary)
    return summary | {"manifest": str(output.path / "manifest.csv")}


def _root(release: Release, source: str | os.PathLike[str] | None) -> Path | None:
    if not release.markers:
        if source is not None:
            raise InputError(f"{release.name} is embedded, so it takes no SOURCE. Leave {source} out.")
        return None
    if source is None:
        raise InputError(f"{release.name} needs SOURCE, the folder that its download unpacks to.")
    return release.locate(Path(source).expanduser())


def _refuse_incomplete(rows: pd.DataFrame, files: list[str], root: Path | None) -> None:
    for file in files:
        if not Path(file).is_file():
            raise InputError(f"The release lists the image {file}, which is missing. Unpack all of its images.")
    for split in SPLITS:
        if not (rows["split"] == split).any():
            raise InputError(f"{root} gives no {split} images. Unpack the whole release, or raise the option share.")


def _group_counts(rows: pd.DataFrame, attribute: str) -> list[dict[str, Any]]:
    counts = pd.crosstab([rows["label"], rows[attribute].rename("attribute")], rows["split"])
    return list(counts[SPLITS].reset_index().to_dict("records"))
