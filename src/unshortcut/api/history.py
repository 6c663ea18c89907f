"""The one record of what was removed from a model: reading it, honouring it and adding to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from unshortcut.caveats import Notes
from unshortcut.datasets.filters import matching, parse_filter
from unshortcut.datasets.images import Images

Record = dict[str, Any]


@dataclass(frozen=True)
class Removal:
    """What one command removes. `images` are content hashes, of "files" or of a Dataset's "items"."""

    classes: Sequence[str] = ()
    filters: Sequence[str] = ()
    images: Sequence[str] = ()
    hashed: str = "files"

    def __bool__(self) -> bool:
        return bool(self.classes or self.filters or self.images)

    def entry(self, record: Record, before: str | None, after: str) -> Record:
        """This removal's place in the history of the model that `record` describes."""
        what = {"classes": list(self.classes), "filters": list(self.filters), "images": sorted(set(self.images))}
        how = {key: record[key] for key in ("method", "exact", "goal_met")}
        when = datetime.now(UTC).isoformat(timespec="seconds")
        return {"when": when, **what, "hashed": self.hashed, **how, "weights_before": before, "weights_after": after}


def hashed_kind(images: Images) -> str:
    return "items" if images.decoder.listing.fetch_item else "files"


def removed_filters(record: Record) -> list[str]:
    earlier = [text for entry in record.get("history", []) for text in entry["filters"]]
    return list(dict.fromkeys([*(record.get("recipe") or {}).get("without", []), *earlier]))


def removed_hashes(record: Record) -> set[str]:
    return {content for entry in record.get("history", []) for content in entry["images"]}


def removed_rows(record: Record, images: Images, hashes: Callable[[], list[str]], notes: Notes) -> Images:
    """The rows that a filter in the record names, or whose content it lists. `hashes` gives one per image."""
    removed = np.zeros(len(images), dtype=bool)
    entries = [entry for entry in record.get("history", []) if entry["images"]]
    readable = [entry for entry in entries if entry["hashed"] == hashed_kind(images)]
    if readable:
        known = removed_hashes(record)
        removed |= np.array([content in known for content in hashes()])
    unmatched = [entry for entry in entries if entry not in readable and not entry["filters"]]
    for entry in unmatched[:1]:
        notes.add(
            f"Images were removed from this model as {entry['hashed']}, and DATA holds {hashed_kind(images)}, so "
            "they cannot be recognised. Make sure that DATA lacks them."
        )
    for text in removed_filters(record):
        conditions = parse_filter(text)
        if conditions.keys() <= set(images.table.columns):
            removed |= matching(images.table, conditions)
        elif not any(text in entry["filters"] for entry in readable):
            notes.add(f"The rows {text} were removed from this model, and DATA lacks the column that names them.")
    return images[removed]


def renamed(record: Record, before: Sequence[str], after: Sequence[str]) -> Record:
    """The record of a module whose outputs now go by other names. In another order, they keep their meaning."""
    names = {old: new for old, new in zip(before, after, strict=True) if old not in after}
    return record | {"forgotten_classes": [names.get(name, name) for name in record["forgotten_classes"]]}
