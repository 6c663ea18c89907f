"""Images that are in two splits at once, which make a model look better than it is."""

from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from unshortcut.datasets.copies import Fingerprints, find_duplicates
from unshortcut.datasets.images import Images

LISTED = 8


def copies_across(
    scored: Images, train: Images, val: Images | None, prints: Fingerprints | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """The scored rows that are also in train, and audit.json's `duplicates`."""
    splits = {"scored": scored, "train": train, "val": scored[:0] if val is None else val}
    filled = {name: images for name, images in splits.items() if len(images)}
    prints = prints or Fingerprints()
    galleries = {name: prints.of(images) for name, images in filled.items()} if len(filled) > 1 else {}

    def copies(first: str, second: str) -> dict[int, Any]:
        pairs = find_duplicates(galleries[first], galleries[second]) if {first, second} <= galleries.keys() else []
        # Each image keeps one partner, an exact one if it has any.
        return {pair.first: pair for pair in sorted(pairs, key=lambda pair: pair.exact)}

    in_train = copies("scored", "train")
    listed = [
        {"exact": pair.exact} | _described(scored, pair.first, "") | _described(train, pair.second, "train_")
        for pair in sorted(in_train.values())[:LISTED]
    ]
    return scored.rows[torch.tensor(sorted(in_train), dtype=torch.long)], {
        "count": len(in_train),
        "exact": sum(pair.exact for pair in in_train.values()),
        "in_val": len(copies("scored", "val")),
        "val_in_train": len(copies("val", "train")),
        "examples": listed,
    }


def _described(images: Images, at: int, prefix: str) -> dict[str, Any]:
    file = PurePath(images.table["file_name"].iloc[at])
    return {f"{prefix}position": int(images.rows[at]), f"{prefix}file": f"{file.parent.name}/{file.name}"}
