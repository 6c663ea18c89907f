"""DATA for one run: its rows, and what identifies each whatever its name."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

from unshortcut.caveats import Notes
from unshortcut.datasets.copies import Fingerprints, Gallery, hashes_of, item_hashes_of
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.image_lists import ImageNames, opens, refuse_unmatched, resolve_names
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.stamps import Stamps
from unshortcut.models.loading import PathLike
from unshortcut.preprocessing import Preprocessing
from unshortcut.records.provenance import UNLABELLED, TrainingRows
from unshortcut.records.record import Decoding

DataSource: TypeAlias = PathLike | pd.DataFrame | Dataset[Any] | Mapping[str, Dataset[Any] | pd.DataFrame]


class Data:
    """Unless the verb `reads_test`, `listing` lacks the test rows."""

    def __init__(
        self, listing: Listing, label_map: Mapping[str, str], device: torch.device, notes: Notes, *, reads_test: bool
    ) -> None:
        self.listing = listing if reads_test else listing.without_test()
        self.label_map, self.reads_test = dict(label_map), reads_test
        self.prints, self.stamps = Fingerprints(self.hashes), Stamps()
        # The hashes of what --not-copies names.
        self.not_copies: set[str] = set()
        # The removed files that DATA lists and that were deleted, with their hashes where those are on record.
        self.deleted: dict[str, str | None] = {}
        self._tests = replace(listing, table=listing.table[(listing.table["split"] == "test") & (not reads_test)])
        # The files of --unlabelled. Set them before a model is opened.
        self.unlabelled: list[str] = []
        self._device, self._notes = device, notes
        self._decoders: dict[tuple[Preprocessing | None, Decoding], Decoder] = {}
        self._hashes: dict[str, str] = {}
        self._of_items: set[str] = set()

    @cached_property
    def files(self) -> Images:
        """The rows of `listing`, then the test rows that it lacks, then the unlabelled files. They need no model."""
        tests = self._tests.table
        # A test row that no verb learns from is no reason to stop, whatever is wrong with its file.
        tests = tests[np.array([bool(self._tests.items) or opens(Path(name)) for name in tests["file_name"]], bool)]
        table = pd.concat([self.listing.table, tests]).fillna("") if len(tests) else self.listing.table
        listing = replace(self.listing, table=table).with_files(self.unlabelled, UNLABELLED)
        count = len(listing.table)
        return Images(Decoder(listing, None, self._device), torch.zeros(count, dtype=torch.long), torch.arange(count))

    def decoder(self, preprocessing: Preprocessing | None, decoding: Decoding) -> Decoder:
        """Models that prepare pictures alike share one cache of decoded images."""
        if (key := (preprocessing, decoding)) not in self._decoders:
            self._decoders[key] = Decoder(self.listing, preprocessing, self._device, decoding, self._notes)
        return self._decoders[key]

    def hashes(self, images: Images) -> list[str]:
        """Each is computed once."""
        names = images.table["file_name"].tolist()
        places = [place for place, name in enumerate(names) if name not in self._hashes]
        hashes = hashes_of(images[places], self.stamps)
        if self._of_items and images.decoder.listing.items:
            pairs = zip(item_hashes_of(images[places]), hashes, strict=True)
            hashes = [stored if stored in self._of_items else own for stored, own in pairs]
        self._hashes |= zip((names[place] for place in places), hashes, strict=True)
        return [self._hashes[name] for name in names]

    def accept_item_hashes(self, stored: Iterable[str]) -> None:
        """A Dataset's images keep these hashes, if they give them after their transform."""
        self._of_items.update(stored)

    def holding(self, images: Images, contents: Collection[str]) -> Images:
        """Those of `images` whose content has one of these hashes."""
        return images[[at for at, each in enumerate(self.hashes(images) if contents else ()) if each in contents]]

    def in_content_order(self, images: Images) -> Images:
        """The same in any DATA that holds these images, whatever their names and whichever rows stand among them."""
        keys = list(zip(self.hashes(images), images.labels.tolist(), images.table["split"].tolist(), strict=True))
        return images[sorted(range(len(keys)), key=keys.__getitem__)]

    def listed(self, images: Images) -> TrainingRows:
        return TrainingRows(sorted(zip(self.hashes(images), label_keys(images), images.table["split"], strict=True)))

    def leave_out(self, deleted: dict[str, str | None]) -> None:
        self.deleted, table = deleted, self.listing.table
        self.listing = replace(self.listing, table=table[~table["file_name"].isin(list(deleted))])

    def spare(self, names: ImageNames) -> None:
        """Take these images to be no copies, however much they look like removed ones."""
        named = resolve_names(self.files, names, {}, self._notes)
        outside, held = Gallery.of_files(named.outside), set(self.hashes(self.files))
        refuse_unmatched([name for name, each in zip(outside.names, outside.hashes, strict=True) if each not in held])
        self.not_copies = {*outside.hashes, *self.hashes(self.files[named.rows])}

    def name_indices(self, names: Sequence[str]) -> None:
        """Call a Dataset's numbered labels what the model calls them, for filters and reports."""
        classes = ClassNames(list(names))
        named = {f"#{index}": classes.name(index) for index in range(len(names))}
        # Labels that the label map joins, before or after the change, must keep their meaning.
        named = {index: name for index, name in named.items() if not {index, name} & self.label_map.keys()}
        self.listing = replace(self.listing.renamed(named), class_names=self.listing.class_names or tuple(names))
        self._tests = self._tests.renamed(named)
        vars(self).pop("files", None)


def label_keys(images: Images) -> list[str]:
    if images.task.is_multi_label:
        return [str(tags.nonzero()[:, 0].tolist()).replace(",", "") for tags in images.truth]
    return list(map(str, images.labels.tolist()))
