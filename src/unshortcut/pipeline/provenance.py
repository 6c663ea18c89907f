"""What went into a model's weights: rows, base, plan, and the software and hardware."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import pandas as pd
import torch

import unshortcut
from unshortcut.caveats import Caveat, caveat
from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.removable import RemovableHead
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import has_bfloat16
from unshortcut.models.initialisation import not_redrawn
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.claims import BASE_SAW_THEM
from unshortcut.pipeline.requests import Removal
from unshortcut.records import Json, Record
from unshortcut.records.provenance import UNLABELLED, BasePin, Origin, Provenance, TrainingRows
from unshortcut.session import BoundModel, Session

TENSORS_CARRIED = caveat("tensors-carried", "missed")


@dataclass(frozen=True, kw_only=True)
class Made:
    """What a verb hands to `finish`. Without a `plan` or a `removable_head`, the weights are an edit."""

    model: Classifier
    # What the verb knows of the new record. It has no say in the claims.
    record: Record
    removal: Removal
    # The rows that it learned from or consulted.
    rows: Images
    # Likewise the hashes of unlabelled images, which only an edit learns from.
    unlabelled: Sequence[str] = ()
    # Files for the owner, by name. They go beside the private store's own, and may be edited.
    attachments: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    plan: Json | None
    seed: int
    removable_head: RemovableHead | None = None
    base: BasePin
    # The base itself, if the weights started from it and it can be examined.
    started_from: BaseFinder | None = None
    consulted: Sequence[str] = ()
    doubts: Sequence[Caveat] = ()

    @property
    def origin(self) -> Origin:
        if self.removable_head or not self.plan:
            return "summed" if self.removable_head else "edited"
        return "trainer" if self.plan["start"] == "trainer" else "trained"


def provenance_of(session: Session, bound: BoundModel, made: Made) -> Provenance:
    rows = _rows(session, bound, made)
    return Provenance(
        origin=made.origin,
        base=made.base,
        plan=made.plan,
        seed=made.seed,
        consulted=made.consulted,
        environment=environment(session.device),
        rows=rows,
        rows_digest=rows.digest,
        row_count=len(rows.rows),
        doubts=[] if made.origin == "edited" else [*made.doubts, *_doubts(bound, made)],
    )


def _rows(session: Session, bound: BoundModel, made: Made) -> TrainingRows:
    if head := made.removable_head:
        pairs = zip(head.contents, head.entries["label"].tolist(), strict=True)
        return TrainingRows(sorted((content, sys.intern(str(label)), "train") for content, label in pairs))
    rows, earlier = session.data.listed(made.rows), bound.record.provenance.rows
    if made.origin != "edited":
        return rows
    rows = TrainingRows([*rows.rows, *((content, "", UNLABELLED) for content in {*made.unlabelled})])
    # An edit keeps whatever went into the original. Its requests list what it was meant to lose.
    every = [*rows.rows, *(row for row in (earlier.rows if earlier else ()) if row[0] not in rows.hashes)]
    return TrainingRows(sorted(row for row in every if row[0] not in made.removal.coverage.hashes))


def _doubts(bound: BoundModel, made: Made) -> Iterator[Caveat]:
    """The two ways in which removed images can reach weights that did not train on them."""
    removal, base, model = made.removal, made.started_from, made.model
    has_removals = bool(removal.coverage.hashes or removal.forgotten)
    # A base that came as a module cannot be had again when the sums change, so it is checked in advance.
    if base and (has_removals or (made.removable_head and made.base.name is None)):
        removed = bound.rows_at(removal.coverage.removed)
        if doubt := base.doubt(removed - removed.in_split("test"), removal.forgotten):
            yield BASE_SAW_THEM.says(f"The result is not exact. {doubt}")
    if has_removals and made.origin != "trainer" and (names := not_redrawn(model.module, lambda: model(model.example))):
        yield TENSORS_CARRIED.says(
            f"The result is not exact: it keeps the original's {', '.join(names[:3])}, which may have been computed "
            "from the removed images. Pass --trainer, which builds the model anew."
        )


def library_versions() -> dict[str, str]:
    found = {package: _version(package) for package in ("torch", "timm", "transformers", "peft", "pillow")}
    return {"unshortcut": unshortcut.__version__} | {package: each for package, each in found.items() if each}


@cache
def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def environment(device: torch.device) -> dict[str, str | int]:
    """The keys are words for a sentence: "The result was made with another ..."."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return {
        "processor": f"{device.type} {name}{' with bfloat16' if has_bfloat16(device) else ''}",
        "number of threads": torch.get_num_threads(),
        "number of processes": ranks.count(),
        **{f"version of {package}": number for package, number in library_versions().items()},
    }
