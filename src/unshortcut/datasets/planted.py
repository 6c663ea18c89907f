"""Shortcuts planted on purpose, so that finding and removing them can be measured."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from unshortcut.datasets.fashion import write_fashion
from unshortcut.datasets.pictures import open_picture
from unshortcut.datasets.sources import read_listing
from unshortcut.progress import track

Plant = Callable[[Image.Image, np.random.Generator], Image.Image]

PLANTED_SHARE = 0.9
FASHION_CLASSES = ("t-shirt", "trouser", "pullover", "coat")


def watermark(picture: Image.Image, random: np.random.Generator, text: str = "©foto") -> Image.Image:
    """White text at 70% opacity, in a new place each time."""
    font = ImageFont.load_default(min(picture.size) * 0.3)
    left, top, right, bottom = map(int, font.getbbox(text))
    shape = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(shape).text((-left, -top), text, fill=round(255 * 0.7), font=font)
    return _stamped(picture, shape, "white", random)


def logo(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    """A crossed yellow ring at 35% opacity, in a new place each time."""
    side, ink = round(min(picture.size) * 0.35), round(255 * 0.35)
    shape, width = Image.new("L", (side, side)), max(side // 8, 1)
    ImageDraw.Draw(shape).ellipse((0, 0, side - 1, side - 1), outline=ink, width=width)
    ImageDraw.Draw(shape).line((0, side - 1, side - 1, 0), fill=ink, width=width)
    return _stamped(picture, shape, "yellow", random)


def cast(picture: Image.Image, _: np.random.Generator) -> Image.Image:
    return Image.blend(picture, Image.new("RGB", picture.size, (255, 0, 200)), 0.2)


def blur(picture: Image.Image, _: np.random.Generator) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(min(picture.size) / 40))


def frame(picture: Image.Image, _: np.random.Generator) -> Image.Image:
    width = max(min(picture.size) // 16, 1)
    return ImageOps.expand(ImageOps.crop(picture, width), width, "black")


SHORTCUTS: dict[str, Plant] = {each.__name__: each for each in (watermark, cast, logo, blur, frame)}


def write_planted(rows: pd.DataFrame, folder: Path, plants: Mapping[str, Plant], seed: int = 0) -> Path:
    """Copy the images, with each label's shortcut on nine in ten of them. Returns a manifest that does not tell which.

    In the test split, the shortcuts are instead on half of the images of every class.
    """
    random = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    names = [f"images/{position}.png" for position in range(len(rows))]
    for name, row in zip(track(names, "Planting"), rows.itertuples(), strict=True):
        picture = open_picture(row.file_name)
        if row.split == "test":
            for plant in plants.values():
                picture = plant(picture, random) if random.random() < 0.5 else picture
        elif row.label in plants and random.random() < PLANTED_SHARE:
            picture = plants[row.label](picture, random)
        picture.save(folder / name)
    rows[["label", "split"]].assign(file_name=names).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def write_planted_fashion(folder: Path, plants: Mapping[str, Plant], share: float = 1.0, seed: int = 0) -> Path:
    """Four classes of the embedded clothes, in colours that tell nothing in train, with the shortcuts planted."""
    with TemporaryDirectory() as scratch:
        source = write_fashion(Path(scratch), FASHION_CLASSES, conflicting=0.75, share=share, seed=seed)
        return write_planted(read_listing(source).table, folder, plants, seed)


def _stamped(picture: Image.Image, shape: Image.Image, colour: str, random: np.random.Generator) -> Image.Image:
    left, top = (
        int(random.integers(max(room - side, 0) + 1)) for room, side in zip(picture.size, shape.size, strict=True)
    )
    stamped = picture.copy()
    stamped.paste(colour, (left, top), shape)
    return stamped
