"""A selection of labelled images. This is all that a method sees of DATA."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.labels import ClassNames
from unshortcut.tasks import MULTI_LABEL, SINGLE_LABEL, Task


@dataclass(frozen=True, eq=False)
class Images:
    """`rows` are positions in DATA, so a tensor of `total_rows` values can be indexed by any selection."""

    decoder: Decoder
    all_labels: Tensor
    rows: Tensor
    # Changes the inputs of these rows, for counterfactual copies.
    edit: Callable[[Tensor, Tensor], Tensor] | None = None
    # For the multi-label task, whether each row of DATA carries each label.
    all_tags: Tensor | None = None

    @classmethod
    def bind(cls, decoder: Decoder, classes: ClassNames, task: Task = SINGLE_LABEL) -> Self:
        """Every row of the decoder's listing, labelled with a model's output indices."""
        labels = decoder.listing.table["label"]
        fix = "DATA has it and the model does not: join them with --label-map, or remove those rows."
        if not task.is_multi_label:
            outputs = {label: classes.index(label, fix) for label in labels.unique()}
            return cls(decoder, torch.tensor([outputs[label] for label in labels]), torch.arange(len(labels)))
        outputs = {label: classes.index(label, fix) for label in decoder.listing.label_names()}
        tags = np.zeros((len(labels), len(classes)), dtype=bool)
        for row, names in enumerate(decoder.listing.label_sets()):
            tags[row, [outputs[name] for name in names]] = True
        by_rarity = tags.sum(0).argsort(kind="stable")
        rarest = np.where(tags.any(1), by_rarity[tags[:, by_rarity].argmax(1)], by_rarity[-1])
        return cls(decoder, torch.tensor(rarest), torch.arange(len(labels)), all_tags=torch.tensor(tags))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Tensor | np.ndarray | slice | list[int]) -> Self:
        if isinstance(selection, np.ndarray):
            selection = torch.tensor(selection)
        return replace(self, rows=self.rows[selection])

    def __add__(self, other: Self) -> Self:
        if len(other) and (other.edit != self.edit or other.decoder is not self.decoder):
            raise ValueError("Only selections of one DATA, under one edit, can be joined.")
        return replace(self, rows=torch.cat([self.rows, other.rows]))

    def __sub__(self, other: Self) -> Self:
        return self[~torch.isin(self.rows, other.rows)]

    @property
    def total_rows(self) -> int:
        return len(self.all_labels)

    @property
    def labels(self) -> Tensor:
        """Output indices, on the CPU. Of several labels it is the rarest, which serves to sample evenly."""
        return self.all_labels[self.rows]

    @property
    def task(self) -> Task:
        return SINGLE_LABEL if self.all_tags is None else MULTI_LABEL

    @property
    def truth(self) -> Tensor:
        """What the task compares logits with, on the CPU."""
        return self.labels if self.all_tags is None else self.all_tags[self.rows]

    @property
    def present(self) -> list[int]:
        """The outputs that have images here."""
        return (self.labels.unique() if self.all_tags is None else self.truth.any(0).nonzero()[:, 0]).tolist()

    @property
    def targets(self) -> Tensor:
        """The truth, on the model's device."""
        return self.truth.to(self.decoder.device, non_blocking=self.decoder.device.type == "cuda")

    @property
    def table(self) -> pd.DataFrame:
        return self.decoder.listing.table.iloc[self.rows.numpy()]

    @property
    def keys(self) -> list[tuple[object, int]]:
        """What identifies each input in a cache."""
        return [(self.edit, row) for row in self.rows.tolist()]

    @property
    def keys_across_data(self) -> list[tuple[object, ...]]:
        """For a cache that serves several DATAs, as an audit's does."""
        return [(self.decoder, *key) for key in self.keys]

    def inputs(self) -> Tensor:
        """The decoded, normalised batch on the model's device. Call it on batches, not on whole splits."""
        inputs = self.decoder(self.rows)
        return self.edit(inputs, self.rows) if self.edit else inputs

    def in_split(self, split: str) -> Self:
        return self[(self.decoder.listing.table["split"] == split).to_numpy()[self.rows.numpy()]]

    def of_classes(self, classes: Sequence[int]) -> Self:
        return self[self.has(*classes)]

    def has(self, *classes: int) -> Tensor:
        """Whether each image carries any of these labels."""
        chosen = torch.tensor(classes, dtype=torch.long)
        return torch.isin(self.labels, chosen) if self.all_tags is None else self.truth[:, chosen].any(1)

    def sample(self, count: int, generator: torch.Generator) -> Self:
        return self[torch.randperm(len(self), generator=generator)[:count]]

    def sample_each(self, strata: Tensor, count: int, generator: torch.Generator) -> Self:
        """Up to `count` random images for each value in `strata`, which has one value per image."""
        return self[rank_within(strata, generator) < count]

    def sample_evenly(self, strata: Tensor, count: int, generator: torch.Generator) -> Self:
        """Up to `count` random images in all, as equally spread over `strata` as their sizes allow."""
        turn = rank_within(strata, generator) + torch.rand(len(self), generator=generator, dtype=torch.float64)
        return self[turn.argsort()[:count]]

    def chunks(self, size: int) -> "Prefetched":
        return Prefetched([self[start : start + size] for start in range(0, len(self), size)])

    def batches(self, size: int, generator: torch.Generator, part: "Part | None" = None) -> Iterator["Images"]:
        """Shuffled batches without end. Each pass is cut evenly, so that no batch is a small remainder."""
        while len(self):
            order = torch.randperm(len(self), generator=generator)
            yield from Prefetched([self[each] for each in order.tensor_split(-(-len(self) // size))], part)


Part = Callable[[Images], Images]


class Prefetched(list[Images]):
    """Batches of one DATA. While a loop works on one, the next are decoded, or the `part` of each that it will use."""

    def __init__(self, batches: Iterable[Images], part: Part | None = None) -> None:
        super().__init__(batches)
        self._part = part

    def __iter__(self) -> Iterator[Images]:
        batches = self[:]
        if batches:
            rows = [(self._part(batch) if self._part else batch).rows for batch in batches]
            for _, batch in zip(batches[0].decoder.ahead(rows), batches, strict=True):
                yield batch


def rank_within(strata: Tensor, generator: torch.Generator) -> Tensor:
    """Number the members of each stratum 0, 1, 2... in random order."""
    shuffled = torch.randperm(len(strata), generator=generator)
    ordered, order = strata[shuffled].sort(stable=True)
    ranks = torch.empty(len(strata), dtype=torch.long)
    ranks[shuffled[order]] = torch.arange(len(strata)) - torch.searchsorted(ordered, ordered)
    return ranks
