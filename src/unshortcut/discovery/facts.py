"""Facts about image files that say nothing of their content."""

import re
from functools import cache
from pathlib import Path

import pandas as pd
from PIL import ExifTags, Image

from unshortcut.datasets.images import Images
from unshortcut.datasets.pictures import MALFORMED, opened_picture
from unshortcut.datasets.readers.csv_table import printable
from unshortcut.datasets.readers.splits import is_split_word

# Each fact's name, and what a sentence calls it.
FILE_FACTS = {
    "shape": "shape",
    "width": "width in pixels",
    "height": "height in pixels",
    "file_size": "file size in bytes",
    "format": "file format",
    "colour_mode": "colour mode",
    "compression": "JPEG compression (the mean step of its rounding)",
    "camera": "camera",
    "software": "software tag",
    "folder": "folder",
    "name_pattern": "file name pattern",
}


class FileFacts:
    """Gives one row of `FILE_FACTS` for each image, from its file's header, which is read once."""

    def __init__(self) -> None:
        self._read = cache(_facts)

    def __call__(self, images: Images) -> pd.DataFrame:
        table = images.table
        rows = [self._read(Path(file), label) for file, label in zip(table["file_name"], table["label"], strict=True)]
        return pd.DataFrame(rows, columns=list(FILE_FACTS))


def _facts(file: Path, label: str) -> dict[str, object]:
    with opened_picture(str(file)) as picture:
        (width, height), kind, mode = picture.size, picture.format, picture.mode
        steps = getattr(picture, "quantization", {}).get(0) or [0]
        tags = _tags(picture)
    # That a class's folder or files are named after it, with or without its number, is no leak.
    words = re.split(r"[\W_]+", re.sub(r"^\d+[\W_]+(?=\w)", "", label))
    own_name = re.compile(r"[\W_]*".join(map(re.escape, words)), re.IGNORECASE)
    folders = [part for part in file.parent.parts[-2:] if not is_split_word(part) and not own_name.search(part)]
    return {
        "shape": "square" if width == height else "wide" if width > height else "tall",
        "width": width,
        "height": height,
        "file_size": file.stat().st_size,
        "format": kind,
        "colour_mode": mode,
        "compression": round(sum(steps) / len(steps), 1),
        "camera": f"{tags.get(ExifTags.Base.Make, '')} {tags.get(ExifTags.Base.Model, '')}".strip("\0 ") or "none",
        "software": str(tags.get(ExifTags.Base.Software, "none")),
        "folder": printable(folders[-1]) if folders else "",
        "name_pattern": re.sub(r"\d+", "#", own_name.sub("", printable(file.stem))),
    }


def _tags(picture: Image.Image) -> dict[int, object]:
    # Asked for tags that its header lacks, a PNG decodes itself whole.
    if "exif" not in picture.info and picture.format != "TIFF":
        return {}
    try:
        return dict(picture.getexif())
    except MALFORMED:
        return {}
