"""Finalising and saving a model. Every verb that makes one ends here."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.readers.csv_table import write_csv
from unshortcut.datasets.stamps import STAMPS_FILE
from unshortcut.models.carried import attach
from unshortcut.models.dropped import without_outputs
from unshortcut.models.stored import weights_hash
from unshortcut.pipeline.claims import claims
from unshortcut.pipeline.provenance import Made, library_versions, provenance_of
from unshortcut.records import Json, Record
from unshortcut.records.provenance import Provenance
from unshortcut.records.record import DroppedOutput
from unshortcut.records.store import Store, StoredFile
from unshortcut.records.upgrade import SUMS_FILE
from unshortcut.session import BoundModel, Session
from unshortcut.session.output import save_model

STORE_UNWRITTEN = caveat("store-unwritten")


class Finished(NamedTuple):
    model: nn.Module
    record: Json
    out: Path | None


def finish(session: Session, bound: BoundModel, made: Made, drop: Collection[int] = ()) -> Finished:
    """Decide the result's claims, take out its dropped outputs and those in `drop`, and store it."""
    output, removal, names = session.output, made.removal, bound.classes.names
    provenance, dropped = provenance_of(session, bound, made), sorted({*bound.dropped, *drop})
    assert provenance.rows
    removal.require_honoured(None if provenance.origin == "edited" else provenance.rows.hashes)
    is_required = bool(made.removable_head or bound.record.has_removed_rows or removal.request.hashes)
    if is_required:
        output.reserve_store()
    elif problem := output.try_reserving_store():
        # A store that no later verb needs is not worth losing the model for.
        session.notes.add(STORE_UNWRITTEN, f"Only the public part of the record was written: {problem}")
    stored = replace(bound.stored, module=made.model.module)
    if dropped:
        stored = without_outputs(stored, made.model, names, dropped)
    stored = replace(stored, module=made.model.release())
    record = record_of(session, bound, made, provenance, session.notes, stored.module)
    record = replace(record, dropped_outputs=[DroppedOutput(index, names[index]) for index in dropped])
    store = None
    if output.store or not output.folder:
        store = Store.of(record, _files(session, made, record), is_required=is_required)
        store.folder = output.store.path if output.store else None
    content = store.content if store else record.to_json()

    def write(out: Path, private: Path | None = None) -> None:
        content.update(save_model(stored, content, store, out, private))
        for name, table in made.attachments.items():
            if private:
                write_csv(table, private / name)

    output.write(write)
    attach(stored, content, names, store)
    return Finished(stored.module, content, output.path)


def record_of(
    session: Session, bound: BoundModel, made: Made, provenance: Provenance, notes: Notes, module: nn.Module
) -> Record:
    """The whole record of `module`. Evidence against its claims is added to `notes`."""
    earlier, removal = bound.record, made.removal
    is_exact, doubts = claims(provenance, removal.coverage, removal.forgotten)
    notes.extend(doubts)
    missed, rows = [*made.record.missed, *notes.missed], None if provenance.origin == "edited" else provenance.rows
    request = replace(
        removal.request,
        method=made.record.method,
        exact=is_exact,
        goal_met=not missed,
        weights_before=made.record.hashes.weights,
        weights_after=weights_hash(module),
    )
    stores = filter(None, [*earlier.earlier_stores, bound.history.location])
    replaced = session.output.store and session.output.store.path
    return replace(
        made.record,
        provenance=provenance,
        exact=is_exact,
        missed=missed,
        caveats=notes.caveats,
        task=bound.images.task.name,
        decoding=bound.images.decoder.decoding,
        trained_rows=rows.train_count if rows else earlier.trained_rows,
        class_count=len(bound.classes.names),
        forgotten_classes=list(map(bound.classes.name, removal.forgotten)),
        history=[*removal.earlier, *([request] if request else [])],
        found_later=removal.coverage.found_later,
        screened=removal.coverage.screened,
        earlier_stores=list(
            dict.fromkeys(str(each) for each in map(Path, stores) if each.exists() and each != replaced)
        ),
        report=made.record.report | {"device": str(session.device), "versions": library_versions()},
    )


def _files(session: Session, made: Made, record: Record) -> dict[str, StoredFile]:
    prints, files = session.data.prints, {}
    if made.removable_head:
        files[SUMS_FILE] = made.removable_head.to_bytes()
        # A later request may come with only its own images, and must still be searched for in the rest.
        prints.of(made.rows)
    # A fingerprint is close to a thumbnail, so a removed image's goes with it.
    known = record.screened | (record.provenance.rows.hashes if record.provenance.rows else set())
    known = known - made.removal.coverage.hashes - made.removal.coverage.unsettled.keys()
    files[STAMPS_FILE] = session.data.stamps.saved(known)
    return {name: StoredFile.of([raw]) for name, raw in files.items() if raw} | prints.saved(known)
