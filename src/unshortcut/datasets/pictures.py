"""Image files, read as a person sees them."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pi_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from unshortcut.errors import InputError, first_line, impostor
from unshortcut.progress import track

# Where Pillow refuses a file as a decompression bomb. It warns from half of this, which cameras reach.
MAX_PIXELS = 178_956_970
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", ".*(EXIF|Metadata Warning|Truncated File Read)", module="PIL.TiffImagePlugin")
# A program that opens HEIC already may also write it, which this decoder cannot.
if "HEIF" not in Image.OPEN:
    pi_heif.register_heif_opener()

_DECODED_IN_CHECK = 500
MALFORMED = (OSError, SyntaxError, ValueError, EOFError, TypeError, RuntimeError, struct.error)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_picture(file: str, content: BinaryIO | None = None) -> Image.Image:
    """Given its `content`, `file` only names the image in an error."""
    with opened_picture(file, content) as picture:
        # Loading a TIFF turns it, and takes its orientation away.
        picture.load()
        turn = _turn(picture)
        return as_rgb(picture) if turn is None else as_rgb(picture).transpose(turn)


def _turn(picture: Image.Image) -> Image.Transpose | None:
    """Pillow's exif_transpose also writes every other field anew, and fails on one of the wrong type."""
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except MALFORMED:
        # A viewer shows such a picture as it is stored.
        return None


def picture_size(file: str) -> tuple[int, int]:
    with opened_picture(file) as picture:
        return picture.size


def as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":
        # Pillow would clip these at 255 instead of scaling them.
        values = np.asarray(picture, dtype=np.float32)
        white = _white(picture, float(values.max()))
        picture = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _white(picture: Image.Image, brightest: float) -> int:
    """The value of white. Only where the file does not say is it judged from the brightest pixel."""
    if picture.mode == "F":
        return 1 if brightest <= 1 else 255 if brightest <= 255 else 65535
    tags = getattr(picture, "tag_v2", {})
    if (bits := tags.get(ExifTags.Base.BitsPerSample, (32,))[0]) in (12, 16):
        is_signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
        return 2 ** (bits - is_signed) - 1
    # Pillow stretches a PGM of any depth above 8 bits to 16, and calls it a 32-bit picture.
    return 65535 if picture.mode != "I" or picture.format in ("PPM", "PNG") or brightest > 255 else 255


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
        with opened_picture(file) as picture:
            if position % stride == 0:
                picture.draft(None, (1, 1))
                picture.load()
    return sizes


@contextmanager
def opened_picture(file: str, content: BinaryIO | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(content or file) as picture:
            yield picture
    except Image.DecompressionBombError as error:
        raise InputError(f"The image {file} is over the limit of {MAX_PIXELS:,} pixels. Shrink it.") from error
    except UnidentifiedImageError as error:
        with content or Path(file).open("rb") as raw:
            raw.seek(0)
            cause = impostor(raw.read(200)) or "it is in no format that Pillow reads"
        raise InputError(f"Cannot read the image {file}: {cause}. Replace or remove it.") from error
    except MALFORMED as error:
        raise InputError(f"Cannot read the image {file}: {first_line(error)}. Replace or remove it.") from error
