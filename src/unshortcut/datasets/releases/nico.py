"""Biased NICO++: six animals of NICO++ (Zhang et al. 2023), each paired with one of its six contexts."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import pandas as pd

from unshortcut.datasets.releases.release import (
    Build,
    Release,
    ReleaseOptions,
    conflicting_share,
    reading,
    take_share,
    thin,
    with_val,
)

CONTEXTS = {"bird": "dim", "cow": "grass", "lizard": "rock", "cat": "water", "sheep": "autumn", "dog": "outdoor"}


@dataclass(frozen=True)
class NicoOptions(ReleaseOptions):
    ratio: str = "99.5:0.5"


def _rows(build: Build, options: NicoOptions) -> pd.DataFrame:
    shares = {"train": conflicting_share(options.ratio), "val": 0.5, "test": 0.5}
    listed = []
    for context in CONTEXTS.values():
        for split in ("train", "test"):
            file = build.root / "NICO_DG_official" / f"{context}_{split}.txt"
            with reading(file):
                lines = file.read_text(encoding="utf-8").splitlines()
            # Paths hold spaces, so the class number is what follows the last one.
            for path in (PurePosixPath(line.strip().rpartition(" ")[0]) for line in lines):
                if path.parent.name in CONTEXTS:
                    listed.append((str(build.root / path), path.parent.name, split, context))
    rows = pd.DataFrame(listed, columns=["file_name", "label", "split", "context"])
    groups = ["label", "context"]
    rows = with_val(take_share(rows, groups, options.share, build.random), groups, build.random)
    aligned = rows["label"].map(CONTEXTS) == rows["context"]
    for split, share in shares.items():
        rows = thin(rows, aligned, split, share, build.random)
    return rows


RELEASE = Release("nico", "context", NicoOptions, _rows, markers=("NICO_DG_official",))
