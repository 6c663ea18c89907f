"""DATA as torch Datasets, whose items are (image, label) or (image, label, attributes)."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from unshortcut.datasets.csv_table import column_name
from unshortcut.datasets.listing import SPLITS, Listing
from unshortcut.errors import InputError, unknown
from unshortcut.progress import track


def list_datasets(data: Any) -> Listing:
    """List one Dataset, taken as train, or a mapping from split names to Datasets."""
    parts = dict(data) if isinstance(data, Mapping) else {"train": data}
    rows = []
    class_names: tuple[str, ...] = ()
    for name, dataset in parts.items():
        if name not in SPLITS:
            raise unknown("split", str(name), ("train", "val", "test"))
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise InputError(f"DATA must be a path or a Dataset with a length, not {type(dataset).__name__}.")
        # After a target_transform, a label is no longer a position in `classes`.
        classes = [] if getattr(dataset, "target_transform", None) else list(getattr(dataset, "classes", ()))
        class_names = class_names or tuple(map(str, classes))
        for index, (label, attributes) in enumerate(_annotations(dataset)):
            key = f"{name}/{index}"
            rows.append(attributes | {"file_name": key, "label": _name(label, classes, key), "split": SPLITS[name]})
    if not rows:
        raise InputError("The Dataset is empty.")

    def fetch_item(key: str) -> Any:
        name, index = key.split("/")
        return parts[name][int(index)][0]

    return Listing(pd.DataFrame(rows).fillna(""), "the Dataset", fetch_item, class_names or None)


def _name(label: Any, classes: list[Any], key: str) -> str:
    if isinstance(label, str):
        return label
    try:
        if (index := int(label)) == label and index >= 0:
            return str(classes[index]) if classes else f"#{index}"
    except (TypeError, ValueError, RuntimeError, IndexError):
        pass
    raise InputError(f"The Dataset's item {key} has the label {label!r}. A label is a class's name or its index.")


def _annotations(dataset: Any) -> Iterator[tuple[Any, dict[str, str]]]:
    if not len(dataset):
        return
    first = dataset[0]
    if not isinstance(first, tuple | list) or len(first) not in (2, 3):
        raise InputError("A Dataset's items must be (image, label) or (image, label, attributes).")
    # torchvision's sets list their labels, which saves decoding every image.
    # A subclass may relabel its items, so only torchvision's own list is trusted.
    is_listed = hasattr(dataset, "targets") and dataset.__getitem__.__module__.startswith("torchvision.")
    if is_listed and not getattr(dataset, "target_transform", None):
        yield from ((label, {}) for label in dataset.targets)
        return
    for index in track(range(len(dataset)), "Reading labels"):
        _, label, *rest = dataset[index]
        named = {} if not rest else rest[0] if isinstance(rest[0], Mapping) else {"attribute": rest[0]}
        plain = {key: value.item() if hasattr(value, "item") else value for key, value in named.items()}
        yield label, {column_name(key): str(value) for key, value in plain.items()}
