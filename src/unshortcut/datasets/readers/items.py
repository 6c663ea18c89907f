"""What a torch Dataset's items say of themselves: their labels, their attributes and the names of their classes."""

import copy
import os
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from unshortcut.caveats import Notes
from unshortcut.datasets.pictures import file_content
from unshortcut.datasets.readers.cells import as_cell, plain
from unshortcut.datasets.readers.csv_table import clean_name, column_name
from unshortcut.datasets.readers.folders import is_image
from unshortcut.datasets.workers import are_worth_starting, in_workers, worker_count
from unshortcut.errors import InputError
from unshortcut.progress import track

IMAGE_KEYS = ("pixel_values", "image", "img")
LABEL_KEYS = ("label", "labels", "target")
# A longer vector is a mask or an embedding, and no list of attributes.
MAX_ATTRIBUTES = 64
_CHUNK_SIZE = 32
# These return `targets[index]` as the label. Others keep something else under that name.
_TRUE_TO_TARGETS = ("MNIST.__getitem__", "CIFAR10.__getitem__", "USPS.__getitem__")


class Annotation(NamedTuple):
    position: int
    label: Any
    attributes: dict[str, str]
    # The names that an index in `label` stands for, if the Dataset has any.
    classes: tuple[str, ...]


@dataclass(frozen=True)
class _Source:
    """A Dataset under any Subset and ConcatDataset, with what is known of it before any item is loaded."""

    classes: tuple[str, ...]
    fields: Sequence[str] = ()
    labels: Sequence[Any] | None = None
    hidden: set[int] = field(default_factory=set)


class Indexed:
    """A torch Dataset, read item by item."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._sources: dict[int, _Source] = {}

    def annotations(self, notes: Notes) -> Iterator[Annotation]:
        """Most Datasets give a label only with its image, so a slow one is read by workers."""
        positions = range(len(self._dataset))
        chunks = [positions[start : start + _CHUNK_SIZE] for start in positions[::_CHUNK_SIZE]]
        for found in track(self._annotated(chunks), "Reading labels", len(chunks)):
            yield from found

    def _annotated(self, chunks: list[range]) -> Iterator[list[Annotation]]:
        count, start = worker_count(torch.device("cpu")), time.perf_counter()
        for done, chunk in enumerate(chunks):
            if count and are_worth_starting(time.perf_counter() - start, done, len(chunks) - done):
                # As bytes, since torch would send each tensor through shared memory.
                found = in_workers(
                    lambda each: pickle.dumps(self._annotate(each)), chunks[done:], count, [self._dataset]
                )
                yield from map(pickle.loads, found)
                return
            yield self._annotate(chunk)

    def _annotate(self, chunk: range) -> list[Annotation]:
        found = []
        for position in chunk:
            inner, index, is_unchanged = _unwrap(self._dataset, position)
            if id(inner) not in self._sources:
                self._sources[id(inner)] = _describe(inner)
            source = self._sources[id(inner)]
            if index in source.hidden:
                continue
            if source.labels is not None and is_unchanged:
                found.append(Annotation(position, plain(source.labels[index]), {}, source.classes))
            else:
                _, label, extra = _parts(self._dataset[position])
                found.append(Annotation(position, plain(label), _attributes(extra, source.fields), source.classes))
        return found

    def image(self, position: int) -> Any:
        return _parts(self._dataset[position])[0]

    def original(self, position: int) -> Any:
        """The image before the Dataset's `transform`, if it can be reached."""
        inner, index, _ = _unwrap(self._dataset, position)
        if _torchvision_reader(inner) == "DatasetFolder.__getitem__" and is_image(Path(inner.samples[index][0])):
            return file_content(os.fspath(inner.samples[index][0]))
        if transforms := [name for name in ("transform", "transforms") if callable(getattr(inner, name, None))]:
            # The user's own code may fail without its transform, and then the item is all that there is.
            with suppress(Exception):
                bare = copy.copy(inner)
                vars(bare).update(dict.fromkeys(transforms, _unchanged))
                picture = _parts(bare[index])[0]
                picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
                if (file := getattr(picture, "filename", "")) and getattr(picture, "n_frames", 1) == 1:
                    return file_content(file)
                if isinstance(picture, Image.Image | Tensor):
                    return picture
        return self.image(position)


def _unchanged(*parts: Any, **named: Any) -> Any:
    """In place of a transform, as torchvision or Albumentations calls one."""
    return named or (parts[0] if len(parts) == 1 else parts)


def _torchvision_reader(dataset: Any) -> str | None:
    """A subclass may change its items, so only the lists that torchvision's own code reads are trusted."""
    getter = type(dataset).__getitem__
    return getter.__qualname__ if getattr(getter, "__module__", "").startswith("torchvision.") else None


def _unwrap(dataset: Any, index: int) -> tuple[Any, int, bool]:
    """The Dataset that holds an item, the item's index there, and whether no subclass can have changed it."""
    is_unchanged = True
    while isinstance(dataset, Subset | ConcatDataset) and not _class_names(dataset):
        is_unchanged &= type(dataset).__getitem__ in (Subset.__getitem__, ConcatDataset.__getitem__)
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset)
        else:
            part = next(part for part, end in enumerate(dataset.cumulative_sizes) if index < end)
            dataset, index = dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part]
    return dataset, index, is_unchanged


def _describe(dataset: Any) -> _Source:
    # WILDS names the entries of its metadata vectors.
    fields = getattr(dataset, "metadata_fields", ())
    reader = _torchvision_reader(dataset)
    samples = dataset.samples if reader == "DatasetFolder.__getitem__" else []
    hidden = {index for index, (file, _) in enumerate(samples) if Path(file).name.startswith("._")}
    # After a target_transform, a label is no longer a position in `classes`.
    if getattr(dataset, "target_transform", None):
        return _Source((), fields, None, hidden)
    labels = dataset.targets if reader in _TRUE_TO_TARGETS else [label for _, label in samples] or None
    return _Source(_class_names(dataset), fields, labels, hidden)


def _class_names(dataset: Any) -> tuple[str, ...]:
    # torchvision's ImageNet has a tuple of synonyms for each class, and two classes called "crane".
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    # A Hugging Face Dataset comes here from under a Subset.
    if names is None and isinstance(features := getattr(dataset, "features", None), Mapping):
        names = getattr(next((features[key] for key in LABEL_KEYS if key in features), None), "names", None)
    names = [] if names is None or isinstance(names, int) else list(names)
    indices = getattr(dataset, "class_to_idx", None)
    # ImageFolder labels its files by this mapping, which need not follow the list.
    if isinstance(indices, Mapping) and [*sorted(indices.get(str(name), -1) for name in names)] == [*range(len(names))]:
        names.sort(key=lambda name: indices[str(name)])
    return tuple(clean_name(str(name)) for name in names)


def _parts(item: Any) -> tuple[Any, Any, Any]:
    if isinstance(item, Mapping):
        image, label = (next((key for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image and label:
            return item[image], item[label], {key: item[key] for key in item if key not in (*IMAGE_KEYS, label)}
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1], item[2] if len(item) == 3 else list(item[2:])
    raise InputError(
        "A Dataset's items must be (image, label), (image, label, attributes), or a dict with the keys image and label."
    )


def _attributes(extra: Any, fields: Sequence[str]) -> dict[str, str]:
    """A vector gives one column for each entry: `attribute_0`, `attribute_1` and so on, unless `fields` names them."""
    columns: dict[str, Any] = {}
    for key, value in extra.items() if isinstance(extra, Mapping) else [("attribute", extra)]:
        if hasattr(value, "shape") and (value.numel() if hasattr(value, "numel") else value.size) > MAX_ATTRIBUTES:
            continue
        value, name = plain(value), column_name(str(key))
        entries = list(value) if isinstance(value, list | tuple) else None
        if not isinstance(extra, Mapping) and fields and len(fields) == len([value] if entries is None else entries):
            columns |= dict(zip(map(column_name, fields), entries or [value], strict=True))
        else:
            columns |= {name: value} if entries is None else {f"{name}_{i}": each for i, each in enumerate(entries)}
    return {
        name: as_cell(value) for name, value in columns.items() if not isinstance(plain(value), list | tuple | Mapping)
    }
