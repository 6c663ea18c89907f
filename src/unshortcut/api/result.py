"""What `train`, `forget` and `debias` return, and the record that they store."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from torch import nn

import unshortcut
from unshortcut import records
from unshortcut.api.session import Joined, Session
from unshortcut.engine import ranks


@dataclass(frozen=True)
class Result:
    """The new model in eval mode, its record, and the folder that holds both if `out` was given."""

    model: nn.Module
    record: dict[str, Any]
    out: Path | None

    @property
    def goal_met(self) -> bool:
        return bool(self.record["goal_met"])


def finish(session: Session, joined: Joined, fields: dict[str, Any]) -> Result:
    record = {"format_version": records.FORMAT_VERSION, **fields}
    record |= {"notes": list(session.notes), "device": str(session.device), "versions": library_versions()}
    module = joined.model.release()
    if session.output is None:
        return Result(module, record, None)
    ranks.wait_for_all()
    if ranks.is_leader():
        with session.output.writing() as folder:
            record |= joined.stored.format.save(module, folder)
            records.write_json(folder / records.RECORD_FILE, record)
    ranks.wait_for_all()
    return Result(module, record, session.output.path)


def library_versions() -> dict[str, str]:
    versions = {"unshortcut": unshortcut.__version__}
    for package in ("torch", "timm", "transformers", "peft", "pillow"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
