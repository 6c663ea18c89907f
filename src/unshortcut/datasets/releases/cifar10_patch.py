"""CIFAR-10 with a coloured patch that only birds carry in train and val. Test has every image both ways."""

import codecs
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from PIL import Image, ImageColor

from unshortcut.datasets.pictures import open_picture
from unshortcut.datasets.readers import class_folders
from unshortcut.datasets.readers.columns import TableOptions
from unshortcut.datasets.readers.source import Source
from unshortcut.datasets.releases.release import Build, Release, ReleaseOptions, take_share, turns, with_val
from unshortcut.errors import InputError, first_line
from unshortcut.options import bounded
from unshortcut.progress import track

SIDE = 32
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BATCHES = {f"data_batch_{number}": "train" for number in range(1, 6)} | {"test_batch": "test"}
_ARRAY_PARTS = {
    "numpy.core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
    "numpy._core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "_codecs.encode": codecs.encode,
}
CARRIER = "bird"


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it holds a pickled {module}.{name}, and loading that could run code")
        return _ARRAY_PARTS[f"{module}.{name}"]


def list_images(root: Path) -> pd.DataFrame:
    """Rows of `label`, `split` and `image`, which is a file's path or an array of pixels."""
    if not (root / "data_batch_1").exists():
        return class_folders.read(Source(root, TableOptions(), root)).table.rename(columns={"file_name": "image"})
    rows = [(image, label, split) for name, split in _BATCHES.items() for image, label in _read_batch(root / name)]
    return pd.DataFrame(rows, columns=["image", "label", "split"])


def _read_batch(file: Path) -> list[tuple[np.ndarray, str]]:
    try:
        with file.open("rb") as raw:
            batch = _ArrayUnpickler(raw, encoding="latin1").load()
        images = np.asarray(batch["data"], np.uint8).reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
        return [(image, CLASSES[label]) for image, label in zip(images, batch["labels"], strict=True)]
    except Exception as error:  # A damaged pickle raises almost anything.
        raise InputError(f"Cannot read {file} as a CIFAR-10 batch: {first_line(error)}. Download it again.") from error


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
