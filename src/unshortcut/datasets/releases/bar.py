"""Biased Action Recognition (Nam et al. 2020).

It has no place labels: train/ holds typical scenes and test/ unusual ones. So it is split anew,
with a few unusual scenes in train and as many of each kind in val and test.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from unshortcut.datasets.readers.folders import image_files
from unshortcut.datasets.releases.release import (
    Build,
    Release,
    ReleaseOptions,
    conflicting_share,
    take_share,
    thin,
    turns,
)

# Of a class's typical images, at most this share leaves train.
HELD_SHARE = 0.25
VAL_SHARE_OF_HELD = 0.2


@dataclass(frozen=True)
class BarOptions(ReleaseOptions):
    ratio: str = "99.5:0.5"


def _rows(build: Build, options: BarOptions) -> pd.DataFrame:
    share = conflicting_share(options.ratio)
    listed = [
        (str(file), file.stem.rsplit("_", 1)[0], "train", place)
        for folder, place in (("train", "typical"), ("test", "unusual"))
        for file in image_files(build.root / folder)
    ]
    rows = pd.DataFrame(listed, columns=["file_name", "label", "split", "place"])
    rows = take_share(rows, ["label", "place"], options.share, build.random)
    is_typical = rows["place"] == "typical"
    typical, unusual = (side.groupby(rows["label"]).transform("sum") for side in (is_typical, ~is_typical))
    # Train takes the unusual images that the ratio asks for, up to half of them.
    wanted = (typical * (1 - HELD_SHARE) * share / (1 - share)).round()
    held = np.minimum(unusual - np.minimum(wanted, unusual // 2).clip(lower=1), np.ceil(typical * HELD_SHARE))
    turn, _ = turns(rows, ["label", "place"], build.random)
    in_val = turn < np.minimum(np.ceil(held * VAL_SHARE_OF_HELD), held - 1)
    rows = rows.assign(split=np.select([in_val, turn < held], ["val", "test"], "train"))
    return thin(rows, is_typical, "train", share, build.random)


RELEASE = Release("bar", "place", BarOptions, _rows, markers=("train/*_*.jpg",))
