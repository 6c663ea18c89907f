"""What every verb does first: choose the device, open the data and the models, and join them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import Dataset

from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames, LabelMap, read_label_map
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.readers import read_listing
from unshortcut.datasets.torch_datasets import list_datasets
from unshortcut.engine import ranks
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import choose_device
from unshortcut.models.loading import PathLike
from unshortcut.models.stored import StoredModel
from unshortcut.outputs import OutputFolder
from unshortcut.preprocessing import Preprocessing
from unshortcut.progress import Notes

DataSource = PathLike | Dataset[Any] | Mapping[str, Dataset[Any]]
Names = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class Joined:
    """A model, and DATA as that model sees it."""

    stored: StoredModel
    model: Classifier
    classes: ClassNames
    images: Images

    def outputs_named(self, names: Iterable[str]) -> list[int]:
        return list(dict.fromkeys(self.classes.index(name) for name in names))

    @property
    def forgotten_earlier(self) -> list[int]:
        return [self.classes.output(name) for name in self.stored.record.get("forgotten_classes", [])]


class Session:
    def __init__(
        self,
        data: DataSource,
        *,
        out: PathLike | None,
        overwrite: bool,
        other_inputs: Iterable[object],
        device: str | torch.device | None,
        label_map: LabelMap = None,
        reads_test: bool = False,
    ) -> None:
        self.notes = Notes()
        self.output = None if out is None else OutputFolder(out, overwrite, [data, label_map, *other_inputs])
        self.device = ranks.join(choose_device(device))
        self.label_map = read_label_map(label_map)
        self.listing: Listing = read_listing(data) if isinstance(data, str | os.PathLike) else list_datasets(data)
        if self.output:
            self.output.protect(self.listing.files)
        if not reads_test:
            self.listing = self.listing.without_test()
        self._decoders: dict[Preprocessing | None, Decoder] = {}

    def join(self, stored: StoredModel) -> Joined:
        """Models that prepare pictures alike share one cache of decoded images."""
        if self.listing.fetch_item and stored.names and not self._decoders:
            self._name_indices(stored.names)
        if stored.preprocessing not in self._decoders:
            self._decoders[stored.preprocessing] = Decoder(self.listing, stored.preprocessing, self.device)
        decoder = self._decoders[stored.preprocessing]
        model = Classifier(stored.module, self._example(decoder))
        names = stored.names or self._assumed_names(model.class_count)
        if len(names) != model.class_count:
            raise InputError(
                f"The model has {model.class_count} outputs and {len(names)} class names. "
                "Give one name a line in --labels, in output order."
            )
        classes = ClassNames(names, self.label_map)
        return Joined(stored, model, classes, Images.bind(decoder, classes))

    def _name_indices(self, names: list[str]) -> None:
        """Call a Dataset's numbered labels what the first model calls them, for filters and reports."""
        classes, table = ClassNames(names), self.listing.table
        named = {f"#{index}": classes.name(index) for index in range(len(names))}
        # Labels that the label map joins, before or after the change, must keep their meaning.
        named = {index: name for index, name in named.items() if not {index, name} & self.label_map.keys()}
        table = table.assign(label=[named.get(label, label) for label in table["label"]])
        self.listing = replace(self.listing, table=table, class_names=self.listing.class_names or tuple(names))

    def _example(self, decoder: Decoder) -> torch.Tensor:
        """Two different inputs to probe the model with."""
        if decoder.preprocessing and not self.listing.fetch_item:
            shape = (2, *decoder.preprocessing.input_size)
            return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        first = decoder(torch.tensor([0]))
        return torch.cat([first, first.flip(-1) + 0.5 if first.ndim > 1 else first])

    def _assumed_names(self, count: int) -> list[str]:
        if self.listing.class_names and len(self.listing.class_names) == count:
            return list(self.listing.class_names)
        if not self.listing.fetch_item:
            self.notes.add(f"The model names no classes, so they are taken as 0 to {count - 1}. See --labels.")
        return [str(index) for index in range(count)]


def as_names(names: Names) -> list[str]:
    """One name or several. A number means the output with that index."""
    given = [] if names is None else [names] if isinstance(names, str | int) else names
    return [name if isinstance(name, str) else f"#{int(name)}" for name in given]
