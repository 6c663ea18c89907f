"""How fast images reach the model, against timm's loader with as many workers."""

import io
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from itertools import cycle, product
from pathlib import Path
from statistics import median

import timm.data
import torch
from PIL import Image
from torch import Tensor

from unshortcut.benchmark.experiments.timing import Clock
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames
from unshortcut.datasets.pictures import open_picture
from unshortcut.datasets.sources import read_listing
from unshortcut.datasets.workers import worker_count
from unshortcut.outputs.scratch import Scratch
from unshortcut.preprocessing import Preprocessing

BATCH_SIZE, ROUNDS = 32, 3
LARGE = "12-megapixel photos"
# Each kind's size in pixels, the side of a tile in its mosaic, and how many distinct photos are made.
KINDS = {"photos": ((500, 375), 125, 32), LARGE: ((4000, 3000), 250, 2)}
if find_spec("datasets"):
    KINDS["Parquet"] = KINDS["photos"]


def compare(kind: str, files: Sequence[str], count: int, device: torch.device) -> dict[str, float]:
    """Medians over rounds in which the two loaders take turns. The photos are mosaics of `files`."""
    size, tile, distinct = KINDS[kind]
    tiles = cycle(open_picture(file).resize((tile, tile), Image.Resampling.BICUBIC) for file in files[:256])
    photos = [_mosaic(tiles, size, tile) for _ in range(min(distinct, count))]
    with Scratch() as folder:
        data = (_as_parquet if kind == "Parquet" else _as_files)(photos, count, folder / "data")
        rounds = [_round(data, kind == "Parquet", device) for _ in range(ROUNDS)]
    figures = {key: median(each[key] for each in rounds) for key in rounds[0]}
    return figures | {"rate": count / figures["seconds"], "kib": sum(map(len, photos)) / len(photos) / 2**10}


def _round(data: Path, is_parquet: bool, device: torch.device) -> dict[str, float]:
    """Listing the images is timed for neither."""
    reader = f"hfds/{data}" if is_parquet else None
    dataset = timm.data.ImageDataset(str(data.with_name("cache") if is_parquet else data), reader)
    workers = worker_count(device)
    loader = timm.data.create_loader(
        dataset,
        (3, 224, 224),
        BATCH_SIZE,
        interpolation="bicubic",
        num_workers=workers,
        persistent_workers=False,
        pin_memory=device.type == "cuda",
        device=device,
    )
    images = Images.bind(Decoder(read_listing(data), Preprocessing(), device), ClassNames(["a"]))
    theirs = _one_pass(inputs for inputs, _ in loader)
    first, later = (_one_pass(chunk.inputs() for chunk in images.chunks(BATCH_SIZE)) for _ in range(2))
    return {
        "seconds": first.seconds,
        "first": theirs.seconds / first.seconds,
        "later": theirs.seconds / later.seconds,
        "first_cpu": theirs.cpu_seconds / first.cpu_seconds,
        "later_cpu": theirs.cpu_seconds / later.cpu_seconds,
    }


def _one_pass(batches: Iterable[Tensor]) -> Clock:
    with Clock() as clock:
        for batch in batches:
            last = batch[0, 0, 0, 0]
        last.item()  # Waits for a GPU.
    return clock


def _mosaic(tiles: Iterator[Image.Image], size: tuple[int, int], tile: int) -> bytes:
    photo, content = Image.new("RGB", size), io.BytesIO()
    for corner in product(range(0, size[0], tile), range(0, size[1], tile)):
        photo.paste(next(tiles), corner)
    photo.save(content, "JPEG", quality=92)
    return content.getvalue()


def _as_files(photos: list[bytes], count: int, folder: Path) -> Path:
    (folder / "a").mkdir(parents=True)
    for number in range(count):
        (folder / "a" / f"{number}.jpg").write_bytes(photos[number % len(photos)])
    return folder


def _as_parquet(photos: list[bytes], count: int, folder: Path) -> Path:
    import datasets

    images = [{"bytes": photos[number % len(photos)], "path": None} for number in range(count)]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["a"])})
    datasets.Dataset.from_dict({"image": images, "label": [0] * count}, features).to_parquet(folder / "train.parquet")
    return folder
