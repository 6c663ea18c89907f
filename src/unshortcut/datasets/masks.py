"""The user's own masks and boxes, which say where each image's subject is."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import ExifTags, Image, ImageDraw, ImageOps
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.pictures import opened_picture
from unshortcut.errors import InputError

MASK, BOX = "mask", "box"
# A mask may be a smaller copy, whose sides were rounded.
MAX_ASPECT_ERROR = 0.05


def with_masks(listing: Listing, folder: str | os.PathLike[str] | None) -> Listing:
    """The listing with the files of `--masks` in its `mask` column, and with every mask and box checked."""
    if folder is not None:
        if listing.fetch_item:
            raise InputError(
                "Masks are joined to image files by name. Give DATA as files, and unpack it if it is an archive."
            )
        found = _matched(listing.table["file_name"], Path(folder).expanduser().absolute())
        listing = replace(listing, table=listing.table.assign(mask=pd.Series(found, listing.table.index, object)))
    for column in subject_columns(listing):
        for row, cell in listing.table[column].items():
            if cell and column == MASK and not Path(cell).is_file():
                raise InputError(f"{listing.origin}, row {row}: the mask {cell} is missing. Correct or blank the cell.")
            if cell and column == BOX and _corners(cell) is None:
                raise InputError(
                    f"{listing.origin}, row {row}: the box {cell!r} is not left,top,right,bottom in pixels, "
                    "with right above left and bottom above top. Correct or blank the cell."
                )
    return listing


def subject_columns(listing: Listing) -> list[str]:
    """Those that hold masks or boxes. A `mask` column of yes and no is an attribute like any other."""
    if listing.fetch_item:
        return []
    suffixes, table = tuple(Image.registered_extensions()), listing.table
    looks = {MASK: lambda cell: cell.lower().endswith(suffixes), BOX: lambda cell: cell.count(",") >= 2}
    return [column for column, fits in looks.items() if column in table and any(map(fits, table[column]))]


def has_mask(images: Images, columns: list[str]) -> Tensor:
    return torch.tensor((images.table[columns] != "").any(axis=1).to_numpy(dtype=bool))


def read_masks(images: Images, columns: list[str]) -> Tensor:
    """(count, 1, height, width), from 0 to 1 on the subject, resized and cropped as the images are."""
    preprocessing = images.decoder.preprocessing
    assert preprocessing is not None
    preprocessing = replace(preprocessing, interpolation="bilinear")
    masks = [
        _from_file(row[MASK], row["file_name"])
        if MASK in columns and row[MASK]
        else _from_box(row[BOX], row["file_name"])
        for row in images.table.to_dict("records")
    ]
    return torch.stack([preprocessing.to_pixels(mask.convert("RGB"))[:1] for mask in masks]) / 255


def _from_file(file: str, image: str) -> Image.Image:
    with opened_picture(file) as stored:
        picture = ImageOps.exif_transpose(stored)
        has_cutout = picture.has_transparency_data and picture.convert("RGBA").getchannel("A").getextrema()[0] == 0
        values = np.asarray(picture.convert("RGBA").getchannel("A") if has_cutout else picture)
    values = values[..., :3].max(2) if values.ndim == 3 else values
    width, height = _size(image)
    if abs(values.shape[1] / values.shape[0] * height / width - 1) > MAX_ASPECT_ERROR:
        raise InputError(
            f"The mask {file} is {values.shape[1]} x {values.shape[0]} px, and its image {width} x {height}. "
            "Give it the image's shape."
        )
    # The subject may be 1, 255, a class's number or its own colours. A JPEG's black is not quite 0.
    is_numbered = picture.mode in ("P", "1") or values.max() < 32
    return Image.fromarray(values > (0 if is_numbered else values.max() / 8))


def _from_box(cell: str, image: str) -> Image.Image:
    corners, mask = _corners(cell), Image.new("L", _size(image))
    assert corners is not None
    if corners[0] >= mask.width or corners[1] >= mask.height or min(corners[2:]) <= 1:
        raise InputError(f"The box {cell} misses {image}, which is {mask.width} x {mask.height} px. Give it in pixels.")
    ImageDraw.Draw(mask).rectangle([*corners[:2], *(max(corners[2 + i] - 1, corners[i]) for i in range(2))], fill=255)
    return mask


def _size(image: str) -> tuple[int, int]:
    """As it is shown, since a camera may have stored it on its side."""
    with opened_picture(image) as picture:
        is_on_side = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (picture.height, picture.width) if is_on_side else picture.size


def _corners(cell: str) -> list[float] | None:
    try:
        left, top, right, bottom = corners = [float(each) for each in cell.strip("[]() ").split(",")]
    except ValueError:
        return None
    return corners if np.isfinite(corners).all() and left < right and top < bottom else None


def _matched(files: pd.Series, folder: Path) -> list[str]:
    """Each image's mask: the picture under `folder` whose relative name ends the image's path, suffixes aside."""
    if not folder.is_dir():
        raise InputError(f"--masks {folder} is no folder. Name one that holds a picture for each image.")
    masks, suffixes = {}, Image.registered_extensions()
    for path in sorted(folder.rglob("[!.]*")):
        if path.suffix.lower() in suffixes:
            name = path.relative_to(folder)
            # Both cat.png and cat.jpg.png serve cat.jpg.
            stem = name.with_suffix("")
            masks[(stem.with_suffix("") if stem.suffix.lower() in suffixes else stem).parts] = str(path)
    found, owners = [], defaultdict(set)
    for file in files:
        parts = Path(file).with_suffix("").parts
        found.append(next((masks[parts[start:]] for start in range(len(parts)) if parts[start:] in masks), ""))
        owners[found[-1]].add(file)
    for mask, images in owners.items():
        if mask and (len(images) > 1 or mask in images):
            raise InputError(
                f"The mask {mask} fits {' and '.join(sorted(images)[:2])}. "
                "Keep masks in a folder of their own, in the same subfolders as their images."
            )
    if not any(found):
        raise InputError(
            f"No picture in --masks {folder} is named as an image of DATA is, such as {Path(files.iloc[0]).name}. "
            "Give each mask its image's relative name, with any suffix."
        )
    return found
