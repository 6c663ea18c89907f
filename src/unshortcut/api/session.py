"""What every verb does first: choose the device, open the data and the models, and join them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import Dataset

from unshortcut.api.history import removed_rows, renamed
from unshortcut.api.shared import DEFAULTS, Shared
from unshortcut.api.tasks import task_of, with_negative
from unshortcut.caveats import Kind, Notes
from unshortcut.datasets.copies import hashes_of
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames, read_label_map
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.readers.paths import read_listing
from unshortcut.datasets.readers.torch_datasets import list_datasets
from unshortcut.engine import ranks
from unshortcut.errors import InputError
from unshortcut.models.carried import Carried, carried_by
from unshortcut.models.classifier import Classifier
from unshortcut.models.dropped import with_outputs
from unshortcut.models.hardware import choose_device
from unshortcut.models.loading import ModelHints, ModelSource, PathLike, load_model
from unshortcut.models.stored import StoredModel, weights_hash
from unshortcut.outputs import OutputFolder
from unshortcut.preprocessing import Preprocessing

DataSource = PathLike | Dataset[Any] | Mapping[str, Dataset[Any]]
Names = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class BoundModel:
    """A model, and DATA as that model sees it."""

    stored: StoredModel
    model: Classifier
    classes: ClassNames
    # For a verb that learns, the rows that it may use. For one that reads test rows, all of them.
    images: Images
    # The rows that the record lists as removed, by a filter or by their content.
    removed: Images
    # The hash of the weights as they came in, if dropped outputs have since been put back.
    stored_hash: str | None = None

    @property
    def every_row(self) -> Images:
        return replace(self.images, rows=torch.arange(self.images.total_rows))

    @property
    def dropped(self) -> list[int]:
        """The outputs that the stored model lacks. `model` has them, and never predicts them."""
        return [each["index"] for each in self.stored.record.get("dropped_outputs", [])]

    def outputs_named(self, names: Iterable[str]) -> list[int]:
        return list(dict.fromkeys(self.classes.index(name) for name in names))

    @property
    def forgotten_earlier(self) -> list[int]:
        return [self.classes.output(name) for name in self.stored.record.get("forgotten_classes", [])]


class Session:
    def __init__(
        self,
        data: DataSource,
        shared: Shared,
        *,
        out: PathLike | None = None,
        private: PathLike | None = None,
        other_inputs: Iterable[object] = (),
        reads_test: bool = False,
        multi_label: bool = False,
    ) -> None:
        if strays := shared.keys() - DEFAULTS.keys():
            raise TypeError(f"Unexpected keyword argument {min(strays)!r}.")
        given: dict[str, Any] = {**DEFAULTS, **shared}
        self.notes, self.seed = Notes(), given["seed"]
        self.hints = ModelHints(given["arch"], given["labels"], given["size"], given["preprocess"])
        # The flags that a suggested command must repeat.
        self.flags = {
            f"--{name.replace('_', '-')}": given[name]
            for name in ("arch", "labels", "size", "preprocess", "label_map", "history")
        }
        inputs = [data, *self.flags.values(), *other_inputs]
        self.output = None if out is None else OutputFolder(out, given["overwrite"], inputs)
        self.device = ranks.join(choose_device(given["device"]))
        self.label_map = read_label_map(given["label_map"])
        self.listing: Listing = read_listing(data) if isinstance(data, str | os.PathLike) else list_datasets(data)
        self.notes |= dict.fromkeys(self.listing.notes, Kind("untyped", "info"))
        if self.output:
            self.output.protect(self.listing.files)
        if not reads_test:
            self.listing = self.listing.without_test()
        self._reads_test, self._serves_multi_label = reads_test, multi_label
        self._hashes: dict[int, str] = {}
        self._decoders: dict[Preprocessing | None, Decoder] = {}

    def open(self, model: ModelSource) -> BoundModel:
        return self.join(load_model(model, self.hints, self.notes))

    def join(self, stored: StoredModel) -> BoundModel:
        """Models that prepare pictures alike share one cache of decoded images."""
        carried = None if stored.record else carried_by(stored.module)
        stored = self._with_carried(stored, carried) if carried else stored
        dropped = {each["index"]: each["name"] for each in stored.record.get("dropped_outputs", [])}
        if dropped and stored.names and len(stored.names) + len(dropped) == stored.record["class_count"]:
            kept = iter(stored.names)
            whole = [dropped.get(index) or next(kept) for index in range(stored.record["class_count"])]
            stored = replace(stored, names=whole)
        if self.listing.fetch_item and stored.names and not self._decoders:
            self._name_indices(with_negative(stored.names, self.listing) or [])
        if stored.preprocessing not in self._decoders:
            self._decoders[stored.preprocessing] = Decoder(self.listing, stored.preprocessing, self.device)
        decoder = self._decoders[stored.preprocessing]
        model = Classifier(stored.module, self._example(decoder))
        stored_hash = None
        if dropped and model.class_count + len(dropped) == stored.record["class_count"]:
            stored_hash = weights_hash(model.module)
            stored = with_outputs(
                stored, model, stored.names or self._assumed_names(stored.record["class_count"]), dropped
            )
            model = Classifier(stored.module, model.example)
        task = task_of(model, self.listing, serves_multi_label=self._serves_multi_label, only_queries=self._reads_test)
        names = with_negative(stored.names, self.listing) or self._assumed_names(model.class_count)
        if len(names) != model.class_count:
            raise InputError(
                f"The model has {model.class_count} outputs and {len(names)} class names. "
                "Give one name a line in --labels, in output order."
            )
        classes = ClassNames(names, self.listing.by_number(names, self.notes) | self.label_map)
        if carried and len(carried.names) == len(names):
            stored = replace(stored, record=renamed(stored.record, carried.names, classes.names))
        elif carried:
            # The module has had another head put on it, so only the removed rows still apply.
            stored = replace(stored, record=stored.record | {"forgotten_classes": [], "dropped_outputs": []})
        images = Images.bind(decoder, classes, task)
        removed = removed_rows(stored.record, images, lambda: self.hashes(images), self.notes)
        if len(removed) and not self._reads_test:
            self.notes.add(f"Left out {len(removed):,} of DATA's rows, which were removed from the model earlier.")
            images -= removed
        return BoundModel(stored, model, classes, images, removed, stored_hash)

    def hashes(self, images: Images) -> list[str]:
        """The content hash of each image, computed once."""
        rows = images.rows.tolist()
        fresh = [place for place, row in enumerate(rows) if row not in self._hashes]
        self._hashes |= zip((rows[place] for place in fresh), hashes_of(images[fresh]), strict=True)
        return [self._hashes[row] for row in rows]

    def in_content_order(self, images: Images) -> Images:
        """The same in any DATA that holds these images, whatever their names and whichever rows stand among them."""
        keys = list(zip(self.hashes(images), images.labels.tolist(), images.table["split"], strict=True))
        return images[sorted(range(len(keys)), key=keys.__getitem__)]

    def _with_carried(self, stored: StoredModel, carried: Carried) -> StoredModel:
        """What the caller says of a module comes first, then what it was returned with."""
        labels = {self.label_map.get(label, label) for label in self.listing.label_names()}
        is_known = all(label in carried.names or label.startswith("#") for label in labels)
        is_named = carried.names != [str(index) for index in range(len(carried.names))]
        return replace(
            stored,
            record=carried.record,
            names=stored.names or (carried.names if is_known and is_named else None),
            preprocessing=stored.preprocessing or carried.preprocessing,
        )

    def _name_indices(self, names: list[str]) -> None:
        """Call a Dataset's numbered labels what the first model calls them, for filters and reports."""
        classes = ClassNames(names)
        named = {f"#{index}": classes.name(index) for index in range(len(names))}
        # Labels that the label map joins, before or after the change, must keep their meaning.
        named = {index: name for index, name in named.items() if not {index, name} & self.label_map.keys()}
        self.listing = replace(self.listing.renamed(named), class_names=self.listing.class_names or tuple(names))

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
