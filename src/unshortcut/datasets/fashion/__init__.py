"""An embedded subset of Fashion-MNIST, coloured so that colour gives the class away.

sheet.png has one row of 28 px tiles per class: the first 300 images of its training set,
then the first 100 of its test set. The licence is beside it.
"""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

COLOURS = {
    "t-shirt": ("red", (255, 40, 40)),
    "trouser": ("green", (40, 220, 40)),
    "pullover": ("blue", (60, 80, 255)),
    "dress": ("yellow", (255, 240, 40)),
    "coat": ("magenta", (255, 40, 255)),
    "sandal": ("orange", (255, 140, 20)),
    "shirt": ("cyan", (40, 240, 255)),
    "sneaker": ("violet", (150, 50, 255)),
    "bag": ("mint", (130, 255, 180)),
    "ankle boot": ("white", (255, 255, 255)),
}
CLASSES = tuple(COLOURS)
TILE = 28
SPLIT_TILES = {"train": range(240), "val": range(240, 300), "test": range(300, 400)}


def write_fashion(
    folder: Path,
    classes: Sequence[str] = CLASSES,
    *,
    conflicting: float = 0.05,
    share: float = 1.0,
    seed: int = 0,
) -> Path:
    """Write `share` of the images with a manifest, and return the manifest's path.

    In train, a `conflicting` share of each class takes another class's colour. In val and test, half does.
    """
    with (files(__package__) / "sheet.png").open("rb") as file:
        sheet = np.asarray(Image.open(file))
    random, rows = np.random.default_rng(seed), []
    (folder / "images").mkdir(parents=True)
    for label in classes:
        top, others = CLASSES.index(label) * TILE, [other for other in classes if other != label]
        for split, tiles in SPLIT_TILES.items():
            count = round(share * len(tiles))
            unusual = max(1, round(count * (conflicting if split == "train" else 0.5)))
            donors = [others[turn % len(others)] for turn in range(unusual)] + [label] * (count - unusual)
            for tile, donor in zip(tiles, random.permutation(donors), strict=False):
                colour, rgb = COLOURS[donor]
                grey = sheet[top : top + TILE, tile * TILE : (tile + 1) * TILE, None]
                name = f"images/{CLASSES.index(label)}-{tile:03}.png"
                Image.fromarray((grey / 255 * rgb).astype(np.uint8)).save(folder / name)
                rows.append((name, label, split, colour))
    pd.DataFrame(rows, columns=["file_name", "label", "split", "colour"]).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"
