"""CIFAR-10 with a coloured patch that only birds carry in train and val. Test has every image both ways."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image, ImageColor

from unshortcut.datasets.pictures import open_picture
from unshortcut.datasets.releases.cifar10_files import SIDE, list_images
from unshortcut.datasets.releases.release import Build, Release, ReleaseOptions
from unshortcut.datasets.releases.sampling import take_share, turns, with_val
from unshortcut.errors import InputError
from unshortcut.options import bounded
from unshortcut.progress import track

CARRIER = "bird"


@dataclass(frozen=True)
class Cifar10PatchOptions(ReleaseOptions):
    colour: str = "red"
    size: int = bounded(4, least=1, most=SIDE)
    place: Literal["top-left", "top-right", "bottom-left", "bottom-right", "centre", "random"] = "top-left"
    # The share of birds that carry the patch.
    patched: float = bounded(0.5, above=0, most=1)


def _rows(build: Build, options: Cifar10PatchOptions) -> pd.DataFrame:
    rgb = _rgb(options.colour)
    images = take_share(list_images(build.root), ["label"], options.share, build.random)
    if not (images["label"] == CARRIER).any():
        raise InputError(f"{build.root} has no class {CARRIER!r}, so it is not CIFAR-10.")
    images = with_val(images, ["label"], build.random)
    turn, size = turns(images, ["split", "label"], build.random)
    carries = (images["label"] == CARRIER) & (turn < size * options.patched)
    (build.folder / "images").mkdir()
    rows = []
    for number, image, label, split in track(
        images[["image", "label", "split"]].itertuples(), "Writing images", len(images)
    ):
        in_test = split == "test"
        for patched in (False, True) if in_test else (carries[number],):
            name = image
            if patched or not isinstance(image, str):
                picture = open_picture(image) if isinstance(image, str) else Image.fromarray(image)
                if patched:
                    picture.paste(rgb, _box(picture.size, options, build.random))
                # PNG, so that a copy differs from its twin in the patch alone.
                name = f"images/{number:05}{'-patched' if patched else ''}.png"
                picture.save(build.folder / name)
            rows.append((name, label, split, options.colour if patched else "none", number if in_test else ""))
    return pd.DataFrame(rows, columns=["file_name", "label", "split", "patch", "pair"])


def _rgb(colour: str) -> tuple[int, ...]:
    try:
        return ImageColor.getrgb(colour)[:3]
    except ValueError:
        raise InputError(f"Option colour must be a name such as red, or #rrggbb, but got {colour!r}.") from None


def _box(
    picture_size: tuple[int, int], options: Cifar10PatchOptions, random: np.random.Generator
) -> tuple[int, int, int, int]:
    right, bottom = (max(side - options.size, 0) for side in picture_size)
    if options.place == "random":
        left, top = map(int, random.integers([right + 1, bottom + 1]))
    elif options.place == "centre":
        left, top = right // 2, bottom // 2
    else:
        left, top = right * options.place.endswith("right"), bottom * options.place.startswith("bottom")
    return left, top, left + options.size, top + options.size


RELEASE = Release("cifar10-patch", "patch", Cifar10PatchOptions, _rows, markers=("data_batch_1", "train/bird"))
