"""A model's whole record and its private store, in any form that the model comes in."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from unshortcut.engine.removable import RemovableHead
from unshortcut.errors import InputError
from unshortcut.models.carried import carried_by
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.models.stored import StoredModel
from unshortcut.records import Record
from unshortcut.records.record import Request
from unshortcut.records.store import HISTORY_FILE, Store, StoredFile, holds, store_beside
from unshortcut.records.upgrade import SUMS_FILE, sums_inside

# What `--history` takes from someone who was given the model alone.
NO_HISTORY = "none"


@dataclass(frozen=True)
class History:
    record: Record = field(default_factory=Record)
    # The store's files by name, and the folder that they were read from, unless the module carries them.
    files: dict[str, StoredFile] = field(default_factory=dict)
    folder: Path | None = None
    # Where the store lies, if it was ever written.
    location: Path | None = None
    # The model has a store that it must not be trained on without, and that was not found.
    is_missing: bool = False
    # Those of the record's requests that were made of another model, which this run replaces.
    inherited: list[Request] = field(default_factory=list)

    @classmethod
    def of(cls, store: Store, folder: Path | None) -> "History":
        return cls(store.record, store.files, folder, folder.resolve() if folder else store.folder)

    @cached_property
    def removable_head(self) -> RemovableHead | None:
        return RemovableHead.from_bytes(self.files[SUMS_FILE].read()) if SUMS_FILE in self.files else None

    def require(self) -> None:
        """Ask before training on DATA, which may still hold what was removed."""
        if self.is_missing:
            raise InputError(
                "The model has a private store, which lists the images that it was trained on or that were removed "
                "from it, and the store is not beside it. Name the store with --history PATH, so that removed images "
                "stay out. If you were given the model and DATA is other data, pass --history none."
            )

    def given_up(self) -> "History":
        """For --history none. Nothing can vouch for requests whose files are unknown, so they leave the record."""
        requests = [replace(each, count=0) if not each.images else each for each in self.record.history]
        return History(replace(self.record, store=None, history=list(filter(None, requests))))

    def lacks(self, other: "History") -> list[Request]:
        """The requests for images that `other` has on record, and this history has not."""
        ours = {(each.when, each.weights_after) for each in self.record.history}
        theirs = (each for each in other.record.history if each.count or each.hashes)
        return [
            replace(each, classes=[], class_images=[]) for each in theirs if (each.when, each.weights_after) not in ours
        ]

    def joined(self, other: "History") -> "History":
        """With the requests that it `lacks`."""
        ours, theirs, inherited = self.record, other.record, self.lacks(other)
        record = replace(
            ours,
            history=sorted([*ours.history, *inherited], key=lambda each: each.when),
            found_later=list(dict.fromkeys([*ours.found_later, *theirs.found_later])),
            screened=theirs.screened & ours.screened if ours.has_removed_rows else theirs.screened,
            earlier_stores=[*theirs.earlier_stores, *ours.earlier_stores],
        )
        return replace(self, record=record, inherited=inherited)


def read_history(source: ModelSource | None, stored: StoredModel, given: PathLike | None = None) -> History:
    """`given` is the value of --history."""
    carried = carried_by(stored.module)
    record = stored.record or (carried.record if carried else Record())
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    # The mark in the weights counts first, since a record can be left behind.
    digest = stored.mark or (record.store.digest if record.store else None)
    folder = None
    if given not in (None, NO_HISTORY):
        folder = _named_store(Path(given).expanduser(), digest, has_record=bool(record))
    elif given is None and carried and carried.store:
        return History.of(carried.store, None)
    elif given is None and (place := path or stored.address):
        folder = store_beside(Path(place).expanduser(), digest)
    if folder:
        return History.of(Store.open(folder), folder)
    sums = sums_inside(path, stored.module)
    is_required = bool(stored.mark or (record.store and record.store.required))
    return History(record, {SUMS_FILE: StoredFile.of([sums])} if sums else {}, is_missing=is_required)


def _named_store(given: Path, digest: str | None, *, has_record: bool) -> Path:
    folder = given.parent if given.name == HISTORY_FILE else given
    if not (folder / HISTORY_FILE).is_file():
        raise InputError(f"--history {given} is no private store: it lacks {HISTORY_FILE}. Name OUT.private.")
    if not digest and has_record:
        raise InputError("MODEL's record names no private store, so --history does not apply. Leave it out.")
    # A module that the user's own code loaded has no mark, and takes the store on the user's word.
    if digest and not holds(folder, digest):
        raise InputError(
            f"--history {given} is another model's store, or has been edited. Name the one that was written "
            f"with this model: the SHA-256 of its {HISTORY_FILE} is {digest}."
        )
    return folder
