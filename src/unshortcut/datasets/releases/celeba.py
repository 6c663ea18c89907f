"""CelebA (Liu et al. 2015): smiling or not, by its Male attribute, in the official splits."""

from pathlib import Path
from typing import Any

import pandas as pd

from unshortcut.datasets.releases.release import Build, Release, ReleaseOptions, decoded, paths, reading, take_share

_SPLITS = {"0": "train", "1": "val", "2": "test"}


def _rows(build: Build, options: ReleaseOptions) -> pd.DataFrame:
    root = build.root
    attribute_layout: dict[str, Any]
    split_layout: dict[str, Any]
    if (root / "list_attr_celeba.csv").exists():
        attribute_file, split_file = root / "list_attr_celeba.csv", root / "list_eval_partition.csv"
        attribute_layout = split_layout = {"index_col": "image_id"}
    else:
        # The official download keeps its lists in Anno/ and Eval/, and torchvision's beside the images.
        attribute_file = _first(root / "Anno/list_attr_celeba.txt", root / "list_attr_celeba.txt")
        split_file = _first(root / "Eval/list_eval_partition.txt", root / "list_eval_partition.txt")
        # The header has no name for the file column, which pandas then takes as the index.
        attribute_layout = {"sep": r"\s+", "skiprows": 1}
        split_layout = {"sep": r"\s+", "names": ["partition"]}
    with reading(attribute_file):
        attributes = pd.read_csv(attribute_file, dtype=str, **attribute_layout)
        labels = decoded(attributes["Smiling"], {"1": "smiling", "-1": "not smiling"})
        genders = decoded(attributes["Male"], {"1": "male", "-1": "female"})
    with reading(split_file):
        partition = pd.read_csv(split_file, dtype=str, **split_layout)["partition"]
        splits = decoded(partition.reindex(attributes.index), _SPLITS)
    images = _first(
        root / "img_align_celeba/img_align_celeba", root / "Img/img_align_celeba", root / "img_align_celeba"
    )
    rows = pd.DataFrame(
        {"file_name": paths(images, attributes.index), "label": labels, "split": splits, "gender": genders}
    )
    return take_share(rows.reset_index(drop=True), ["label", "gender"], options.share, build.random)


def _first(*places: Path) -> Path:
    return next((place for place in places if place.exists()), places[-1])


RELEASE = Release(
    "celeba",
    "gender",
    ReleaseOptions,
    _rows,
    markers=("Anno/list_attr_celeba.txt", "list_attr_celeba.txt", "list_attr_celeba.csv"),
)
