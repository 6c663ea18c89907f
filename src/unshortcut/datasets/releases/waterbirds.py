"""Waterbirds (Sagawa et al. 2020): birds pasted on land or water, in the release's own splits."""

from dataclasses import dataclass

import pandas as pd

from unshortcut.datasets.readers.csv_table import read_csv
from unshortcut.datasets.releases.release import (
    Build,
    Release,
    ReleaseOptions,
    conflicting_share,
    decoded,
    paths,
    reading,
    take_share,
    thin,
)


@dataclass(frozen=True)
class WaterbirdsOptions(ReleaseOptions):
    # The release's own is 95:5.
    ratio: str | None = None


def _rows(build: Build, options: WaterbirdsOptions) -> pd.DataFrame:
    file = build.root / "metadata.csv"
    metadata = read_csv(file, required=("img_filename", "y", "split", "place"))
    with reading(file):
        rows = pd.DataFrame(
            {
                "file_name": paths(build.root, metadata["img_filename"]),
                "label": decoded(metadata["y"], {"0": "landbird", "1": "waterbird"}),
                "split": decoded(metadata["split"], {"0": "train", "1": "val", "2": "test"}),
                "place": decoded(metadata["place"], {"0": "land", "1": "water"}),
            }
        )
    rows = take_share(rows, ["label", "place"], options.share, build.random)
    if options.ratio is None:
        return rows
    return thin(rows, metadata["y"] == metadata["place"], "train", conflicting_share(options.ratio), build.random)


RELEASE = Release("waterbirds", "place", WaterbirdsOptions, _rows, markers=("metadata.csv",))
