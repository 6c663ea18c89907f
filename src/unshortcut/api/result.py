"""What `train`, `forget` and `debias` return, and the record that they store."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from torch import nn

import unshortcut
from unshortcut import records
from unshortcut.api.history import Removal
from unshortcut.api.session import BoundModel, Session
from unshortcut.engine import ranks
from unshortcut.engine.removable import Ledger, carry_ledger
from unshortcut.models.carried import attach
from unshortcut.models.dropped import without_outputs
from unshortcut.models.stored import weights_hash


@dataclass(frozen=True)
class Result:
    """The new model in eval mode, its record, and the folder that holds both if `out` was given."""

    model: nn.Module
    record: dict[str, Any]
    out: Path | None

    @property
    def goal_met(self) -> bool:
        return bool(self.record["goal_met"])

    def __repr__(self) -> str:
        shown = f"method={self.record['method']!r}, goal_met={self.goal_met}, out={self.out and str(self.out)!r}"
        return f"Result(model={type(self.model).__name__}(...), {shown})"


def finish(
    session: Session,
    bound: BoundModel,
    fields: dict[str, Any],
    removal: Removal,
    drop: Collection[int] = (),
    ledger: Ledger | None = None,
) -> Result:
    """Add `removal` to the model's history, take out its dropped outputs and those in `drop`, and store it."""
    stored, names, dropped = bound.stored, bound.classes.names, sorted({*bound.dropped, *drop})
    if dropped:
        stored = without_outputs(stored, bound.model, names, dropped)
    module = bound.model.release()
    record = {"format_version": records.FORMAT_VERSION, **fields, "task": bound.images.task.name}
    record |= {"class_count": len(names), "dropped_outputs": [{"index": i, "name": names[i]} for i in dropped]}
    missed = [*fields["missed"], *session.notes.missed]
    record |= {"goal_met": not missed, "missed": missed}
    record["history"] = list(stored.record.get("history", []))
    if removal:
        record["history"].append(removal.entry(record, record["hashes"]["weights"], weights_hash(module)))
    record |= {**session.notes.described, "device": str(session.device), "versions": library_versions()}
    if session.output:
        ranks.wait_for_all()
        if ranks.is_rank_zero():
            with session.output.writing() as folder:
                record |= stored.format.save(module, folder)
                if ledger:
                    ledger.save(folder)
                records.write_json(folder / records.RECORD_FILE, record)
        ranks.wait_for_all()
    carry_ledger(module, ledger)
    attach(module, stored, record, names)
    return Result(module, record, session.output.path if session.output else None)


def library_versions() -> dict[str, str]:
    versions = {"unshortcut": unshortcut.__version__}
    for package in ("torch", "timm", "transformers", "peft", "pillow"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
