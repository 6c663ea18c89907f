"""Image files, read as a person sees them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps, UnidentifiedImageError

from unshortcut.errors import InputError, first_line, impostor
from unshortcut.progress import track

# Where Pillow refuses a file as a decompression bomb. It warns from half of this, which cameras reach.
MAX_PIXELS = 178_956_970
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_DECODED_IN_CHECK = 500


def open_picture(file: str) -> Image.Image:
    with _opened(file) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        return as_rgb(picture)


def picture_size(file: str) -> tuple[int, int]:
    with _opened(file) as picture:
        return picture.size


def as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":
        # Pillow would clip these at 255 instead of scaling them.
        values = np.asarray(picture, dtype=np.float32)
        deep = picture.mode.startswith("I;16") or values.max() > 255
        white = 65535 if deep else 1 if picture.mode == "F" and values.max() <= 1 else 255
        picture = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def check_pictures(files: pd.Series, origin: str) -> list[int]:
    """Read every file's header, decode an even sample, and return the sizes in bytes."""
    stride = -(-len(files) // _DECODED_IN_CHECK)
    sizes = []
    for position, (row, file) in enumerate(track(files.items(), "Checking images", len(files))):
        try:
            sizes.append(Path(file).stat().st_size)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{origin}, row {row}, column 'file_name': the image {file} is missing. "
                "Correct the path or remove the row."
            ) from error
        with _opened(file) as picture:
            if position % stride == 0:
                picture.draft(None, (1, 1))
                picture.load()
    return sizes


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as picture:
            yield picture
    except Image.DecompressionBombError as error:
        raise InputError(f"The image {file} is over the limit of {MAX_PIXELS:,} pixels. Shrink it.") from error
    except UnidentifiedImageError as error:
        with Path(file).open("rb") as raw:
            cause = impostor(raw.read(200)) or "it is in no format that Pillow reads"
        raise InputError(f"Cannot read the image {file}: {cause}. Replace or remove it.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the image {file}: {first_line(error)}. Replace or remove it.") from error
