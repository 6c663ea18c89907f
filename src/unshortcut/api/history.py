"""The one record of what was removed from a model: reading it, honouring it and adding to it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.filters import matching, parse_filter
from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.named_images import NamedImages
from unshortcut.records.public import removed_filters, removed_hashes

if TYPE_CHECKING:
    from unshortcut.api.session import Session

__all__ = ["Removal", "removed_filters", "removed_hashes"]

Record = dict[str, Any]

UNRECOGNISED = caveat("removed-unrecognised", "missed")


@dataclass(frozen=True)
class Removal:
    """What one command removes. `images` are content hashes, of "files" or of a Dataset's "items"."""

    classes: Sequence[str] = ()
    filters: Sequence[str] = ()
    images: Sequence[str] = ()
    hashed: str = "files"
    # The name and the hash of each row of DATA that goes.
    files: Sequence[dict[str, str]] = ()

    @classmethod
    def of(
        cls,
        session: "Session",
        rows: Images,
        *,
        classes: Sequence[str] = (),
        filters: Sequence[str] = (),
        named: NamedImages | None = None,
    ) -> Self:
        """`rows` go, with those in `named` and the named files that lie outside DATA."""
        rows = rows + (named.rows - rows) if named else rows
        hashes = session.hashes(rows)
        files = [{"name": name, "sha256": each} for name, each in zip(rows.table["file_name"], hashes, strict=True)]
        return cls(classes, filters, [*hashes, *(named.hashes if named else [])], hashed_kind(rows), files)

    def __bool__(self) -> bool:
        return bool(self.classes or self.filters or self.images)

    def entry(self, record: Record, before: str | None, after: str) -> Record:
        """This removal's place in the history of the model that `record` describes."""
        what = {"classes": list(self.classes), "filters": list(self.filters), "images": sorted(set(self.images))}
        rows = {"count": len(self.files), "files": list(self.files), "hashed": self.hashed}
        how = {key: record[key] for key in ("method", "exact", "goal_met")}
        when = datetime.now(UTC).isoformat(timespec="seconds")
        return {"when": when, **what, **rows, **how, "weights_before": before, "weights_after": after}


def hashed_kind(images: Images) -> str:
    return "items" if images.decoder.listing.fetch_item else "files"


def removed_rows(record: Record, images: Images, hashes: Callable[[], list[str]], notes: Notes) -> Images:
    """The rows that a filter in the record names, or whose content it lists. `hashes` gives one per image."""
    removed = np.zeros(len(images), dtype=bool)
    entries = [entry for entry in record.get("history", []) if entry["images"]]
    readable = [entry for entry in entries if entry["hashed"] == hashed_kind(images)]
    if entries:
        known = removed_hashes(record)
        removed |= np.array([content in known for content in hashes()])
    unmatched = [entry for entry in entries if entry not in readable and not entry["filters"]]
    for entry in unmatched[:1]:
        notes.add(
            UNRECOGNISED,
            f"Images were removed from this model as {entry['hashed']}, and DATA holds {hashed_kind(images)}, so "
            "they cannot be recognised. Make sure that DATA lacks them.",
        )
    for text in removed_filters(record):
        conditions = parse_filter(text)
        if conditions.keys() <= set(images.table.columns):
            removed |= matching(images.table, conditions)
        elif not any(text in entry["filters"] for entry in readable):
            notes.add(
                UNRECOGNISED,
                f"The rows {text} were removed from this model, and DATA lacks the column that names them.",
            )
    return images[removed]


def deleted_rows(record: Record, listing: Listing) -> np.ndarray:
    """Whether each row is one that was removed from the model, and whose file has since been deleted."""
    table, entries = listing.table, record.get("history", [])
    if listing.fetch_item or not (entries or removed_filters(record)):
        return np.zeros(len(table), dtype=bool)
    missing = np.array([not os.path.exists(name) for name in table["file_name"]])  # noqa: PTH110
    # By the last part of the path, since DATA's folder may have moved.
    names = {Path(each["name"]).name for entry in entries for each in entry["files"]}
    known = table["label"].isin(record.get("forgotten_classes", [])).to_numpy().copy()
    known[missing] |= np.array([Path(name).name in names for name in table["file_name"][missing]], dtype=bool)
    for conditions in map(parse_filter, removed_filters(record)):
        if conditions.keys() <= set(table.columns):
            known |= matching(table, conditions)
    # Release 0.1 kept hashes without names, so only their number can vouch for the missing files.
    unnamed = sum(len(entry["images"]) for entry in entries if not entry["files"])
    return missing if (missing & ~known).sum() <= unnamed else missing & known


def renamed(record: Record, before: Sequence[str], after: Sequence[str]) -> Record:
    """The record of a module whose outputs now go by other names. In another order, they keep their meaning."""
    names = {old: new for old, new in zip(before, after, strict=True) if old not in after}
    return record | {"forgotten_classes": [names.get(name, name) for name in record["forgotten_classes"]]}
