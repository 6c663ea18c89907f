"""The one judge of `exact`: it looks at what went into the weights, whatever the method says of itself."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from unshortcut.api.bases import BaseFinder
from unshortcut.api.history import UNRECOGNISED, Removal, removed_hashes
from unshortcut.api.session import BoundModel, Session
from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.removable import Ledger
from unshortcut.models.fresh import not_redrawn

ROWS_FILE = "rows.csv"

BASE_SAW_THEM = caveat("base-saw-them", "missed")
STILL_IN = caveat("removed-still-in", "missed")
UNACCOUNTED = caveat("sums-unaccounted", "missed")
TENSORS_CARRIED = caveat("tensors-carried", "missed")
# Wherever in a run one of these is raised, its result is not exact.
DOUBTS = {BASE_SAW_THEM, STILL_IN, UNACCOUNTED, TENSORS_CARRIED, UNRECOGNISED}


@dataclass(frozen=True)
class TrainingRows:
    """The rows that went into a model's weights, sorted: each one's content hash, output indices and split."""

    rows: list[tuple[str, str, str]]

    @classmethod
    def of(cls, session: Session, images: Images) -> Self:
        return cls(sorted(zip(session.hashes(images), label_keys(images), images.table["split"], strict=True)))

    @classmethod
    def in_sums(cls, ledger: Ledger) -> Self:
        labels = map(str, ledger.labels.tolist())
        return cls(sorted((content, label, "train") for content, label in zip(ledger.contents, labels, strict=True)))

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        cells = (line.split(",") for line in raw.decode().splitlines())
        return cls([(content, label, split) for content, label, split in cells])

    def to_bytes(self) -> bytes:
        return "".join(f"{','.join(row)}\n" for row in self.rows).encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def train_count(self) -> int:
        return sum(split == "train" for _, _, split in self.rows)

    def count_among(self, contents: set[str], classes: Sequence[int]) -> int:
        """A row with several labels keeps its others when one is forgotten, so it counts by its content alone."""
        labels = set(map(str, classes))
        return sum(content in contents or label in labels for content, label, _ in self.rows)


def label_keys(images: Images) -> list[str]:
    if images.task.is_multi_label:
        return [str(tags.nonzero()[:, 0].tolist()).replace(",", "") for tags in images.truth]
    return list(map(str, images.labels.tolist()))


def is_exact(
    session: Session,
    bound: BoundModel,
    removal: Removal,
    gone: list[int],
    rows: TrainingRows,
    base: BaseFinder | None,
    *,
    is_built_anew: bool,
) -> bool:
    """For weights that were made afresh from `rows` and from `base`. A caveat gives each reason why not.

    A module that `is_built_anew`, by the user's trainer, is no copy of the original's.
    """
    contents = removed_hashes(bound.stored.record) | set(removal.images) | set(session.hashes(bound.removed))
    if count := rows.count_among(contents, gone):
        session.notes.add(
            STILL_IN,
            f"The result is not exact: {count:,} of the removed images still shape it. Forget them again, with DATA "
            "that holds them unchanged, or use --method retrain.",
        )
    if base and (contents or gone):
        every = bound.every_row - bound.every_row.in_split("test")
        removed = every[[place for place, content in enumerate(session.hashes(every)) if content in contents]]
        if doubt := base.doubt(removed, gone):
            session.notes.add(BASE_SAW_THEM, f"The result is not exact. {doubt}")
    model = bound.model
    if (contents or gone) and not is_built_anew and (names := not_redrawn(model.module, lambda: model(model.example))):
        session.notes.add(
            TENSORS_CARRIED,
            f"The result is not exact: it keeps the original's {', '.join(names[:3])}, which may have been computed "
            "from the removed images. Pass --trainer, which builds the model anew.",
        )
    return DOUBTS.isdisjoint(session.notes.values())
