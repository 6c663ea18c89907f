"""CUB-200-2011 (Wah et al.), with a bird's pose told by how much of the picture its box fills."""

from pathlib import Path

import numpy as np
import pandas as pd

from unshortcut.datasets.pictures import picture_size
from unshortcut.datasets.releases.release import (
    Build,
    Release,
    ReleaseOptions,
    decoded,
    paths,
    reading,
    take_share,
    with_val,
)
from unshortcut.progress import track

POSES = np.array(["distant", "mid", "close"])


def _rows(build: Build, options: ReleaseOptions) -> pd.DataFrame:
    def listed(name: str, *columns: str) -> pd.DataFrame:
        return _read_list(build.root / name, columns)

    species = listed("classes.txt", "name")["name"].to_dict()
    images = listed("images.txt", "path").join(
        [
            listed("image_class_labels.txt", "class"),
            listed("train_test_split.txt", "is_train"),
            listed("bounding_boxes.txt", "x", "y", "width", "height"),
        ]
    )
    with reading(build.root / "image_class_labels.txt"):
        labels = decoded(images["class"], species)
    with reading(build.root / "train_test_split.txt"):
        splits = decoded(images["is_train"], {"1": "train", "0": "test"})
    with reading(build.root / "bounding_boxes.txt"):
        boxes = images["width"].astype(float) * images["height"].astype(float)
        if boxes.isna().any():
            raise ValueError(f"image {boxes.index[boxes.isna()][0]} has no box")
    files = paths(build.root / "images", images["path"])
    filled = boxes / [np.prod(picture_size(file)) for file in track(files, "Measuring images")]
    # Test images are binned by the training set's terciles.
    poses = POSES[np.searchsorted(filled[splits == "train"].quantile([1 / 3, 2 / 3]), filled)]
    rows = pd.DataFrame({"file_name": files, "label": labels, "split": splits, "pose": poses})
    # The two-valued attribute on which the parity gap is reported.
    rows["distant"] = np.where(poses == "distant", "yes", "no")
    return with_val(take_share(rows, ["label"], options.share, build.random), ["label"], build.random)


def _read_list(file: Path, columns: tuple[str, ...]) -> pd.DataFrame:
    with reading(file):
        table = pd.read_csv(file, sep=r"\s+", header=None, dtype=str)
        return table.set_axis(["id", *columns], axis=1).set_index("id")


RELEASE = Release("cub-pose", "pose", ReleaseOptions, _rows, markers=("bounding_boxes.txt",))
