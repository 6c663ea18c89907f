"""Removable models: a fixed backbone under a head that is solved from sums over the images."""

import hashlib
import json
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.network import FrozenModel, map_images
from unshortcut.errors import InputError, first_line
from unshortcut.models.classifier import Classifier
from unshortcut.models.dropped import TRAILS_BY
from unshortcut.numerics.discriminant import SufficientStatistics
from unshortcut.progress import track
from unshortcut.records import Record
from unshortcut.records.upgrade import SUMS_FILE, upgraded_sums

# Version 2 added the attribute values and the core flags.
SUMS_VERSION = 2
# The features of so many images are held at once.
_CHUNK = 1024


@dataclass(frozen=True)
class RemovableHead:
    """A head's sufficient statistics, and a list of the images in them. A group is a class with an attribute value."""

    statistics: SufficientStatistics
    # Each image's `content` hash, `label`, attribute `value`, whether it `is_core`, and the `length` of its features.
    entries: pd.DataFrame
    # In the order of the groups. Without balancing, the only value is blank.
    values: list[str]

    @classmethod
    def of(cls, model: Classifier, images: Images, entries: pd.DataFrame, cached: FrozenModel | None = None) -> Self:
        """`entries` has a row for each image, without its `length`. `cached` gives the model's float32 features."""
        if images.task.is_multi_label or not (model.head and model.head.has_bias):
            raise InputError(
                "--removable needs one class per image, and a model that ends in a linear layer with a bias."
            )
        if not len(images):
            raise InputError("No train image is left to fit the head on.")
        nothing = model.linear_head.weight[:0].cpu()
        empty = cls(SufficientStatistics.of(nothing, images.labels[:0], 0), entries[:0], [])
        return empty.plus(model, images, entries, cached)

    @cached_property
    def contents(self) -> list[str]:
        return list(map(sys.intern, self.entries["content"].tolist()))

    @property
    def is_balanced(self) -> bool:
        return any(self.values)

    def fits(self, features: Tensor, places: np.ndarray) -> bool:
        """Whether the images at these places still give the features that were summed."""
        return np.allclose(features.norm(dim=1), self.entries["length"].to_numpy()[places], rtol=1e-3)

    def plus(self, model: Classifier, images: Images, entries: pd.DataFrame, cached: FrozenModel | None = None) -> Self:
        grown = replace(self, values=list(dict.fromkeys([*self.values, *entries["value"].unique()])))
        statistics, groups, lengths = self.statistics, grown._groups(entries, model.class_count), [torch.zeros(0)]
        for start in track(range(0, len(images), _CHUNK), "Summing features"):
            chunk = images[start : start + _CHUNK]
            features = cached.outputs(chunk).features if cached else features_of(model, chunk)
            count = len(grown.values) * model.class_count
            statistics += SufficientStatistics.of(features, groups[start : start + _CHUNK], count)
            lengths.append(features.norm(dim=1))
        listed = pd.concat([self.entries, entries.assign(length=torch.cat(lengths).numpy())], ignore_index=True)
        return replace(grown, statistics=statistics, entries=listed)

    def minus(self, model: Classifier, images: Images, places: np.ndarray) -> Self:
        """`places` has each image's position in the list."""
        features = features_of(model, images)
        # Subtracting anything but what was added would leave a part of the image in the head for good.
        if not self.fits(features, places):
            raise InputError(
                "The images no longer give the features that they gave in training, so they cannot be subtracted. "
                "Prepare them as then, or use --method retrain."
            )
        if len(places) == len(self.entries):
            raise InputError("That would remove every image that the model was trained on. Leave some.")
        groups = self._groups(self.entries.iloc[places], model.class_count)
        left = self.statistics - SufficientStatistics.of(features, groups, len(self.statistics.counts))
        return type(self)(left.without_rounding(), self.entries.drop(index=places).reset_index(drop=True), self.values)

    def assign_head(self, model: Classifier) -> None:
        assign_head(model, self.statistics, balanced=self.is_balanced)

    def to_bytes(self) -> bytes:
        entries = self.entries
        tensors = vars(self.statistics) | {
            "format_version": torch.tensor(SUMS_VERSION),
            "hashes": _as_tensor(bytes.fromhex("".join(self.contents))).view(-1, 32),
            "labels": torch.tensor(entries["label"].to_numpy()),
            "lengths": torch.tensor(entries["length"].to_numpy(np.float32)),
            "attributes": self._attributes(entries),
            "values": _as_tensor(json.dumps(self.values).encode()),
            "core": torch.tensor(entries["is_core"].to_numpy()),
        }
        return save({name: tensor.contiguous() for name, tensor in tensors.items()})

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        try:
            tensors = upgraded_sums(load(raw))
        except SafetensorError as error:
            raise InputError(f"Cannot read {SUMS_FILE}: {first_line(error)}. Copy the model again.") from error
        if tensors.get("format_version") != SUMS_VERSION:
            raise InputError(f"The model's {SUMS_FILE} is of a later format. Upgrade unshortcut.")
        values = json.loads(tensors["values"].numpy().tobytes())
        entries = {
            "content": tensors["hashes"].numpy().tobytes().hex(" ", 32).split(),
            "label": tensors["labels"].numpy(),
            "value": np.array(values, object)[tensors["attributes"].numpy()],
            "is_core": tensors["core"].numpy(),
            "length": tensors["lengths"].numpy(),
        }
        statistics = SufficientStatistics(tensors["counts"], tensors["totals"], tensors["products"])
        return cls(statistics, pd.DataFrame(entries), values)

    def _attributes(self, entries: pd.DataFrame) -> Tensor:
        return torch.tensor(pd.Index(self.values).get_indexer(entries["value"]))

    def _groups(self, entries: pd.DataFrame, class_count: int) -> Tensor:
        return self._attributes(entries) * class_count + torch.tensor(entries["label"].to_numpy())


def assign_head(model: Classifier, statistics: SufficientStatistics, *, balanced: bool) -> None:
    """The groups go through the classes once for each value. A class without images is never predicted."""
    count = model.class_count
    classes, rows, offsets = statistics.solve(torch.arange(len(statistics.counts)) % count, balanced=balanced)
    weight, bias = rows.mean(0).repeat(count, 1), (offsets.mean() - TRAILS_BY).repeat(count)
    weight[classes], bias[classes] = rows, offsets
    model.linear_head.assign(weight, bias)


def _as_tensor(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


@torch.no_grad()
def features_of(model: Classifier, images: Images) -> Tensor:
    """In float32, since bfloat16 would not give the same features again on another day."""
    return map_images(images, lambda chunk: model(chunk.inputs()).features, "Reading features")


def backbone_hash(model: Classifier) -> str:
    head = {tensor.data_ptr() for layer in model.linear_head.layers for tensor in layer.parameters()}
    digest = hashlib.sha256()
    for tensor in model.module.state_dict().values():
        if tensor.data_ptr() not in head:
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_still_frozen(model: Classifier, record: Record) -> bool:
    """Whether the model was trained as removable, and its backbone has not changed since."""
    recipe = record.recipe or {}
    return bool(record.is_removable and model.head and recipe["backbone"] == backbone_hash(model))
