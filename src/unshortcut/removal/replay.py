"""Proving an exact result: make it again from the base, the rows that stay, the plan and the seed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.models.bases.descent import Weights
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import repeatable
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.provenance import environment
from unshortcut.pipeline.recipes import rebuild
from unshortcut.session import BoundModel, Session
from unshortcut.session.data import label_keys

# The relative distance that rounding explains: in any tensor, and in a head that was solved from subtracted sums.
ROUNDING, ROUNDING_OF_SUMS = 1e-6, 1e-4


@dataclass(frozen=True)
class Replay:
    """`matches` is None where the same bits could not be expected. `model` is then a reference for the attacks."""

    matches: bool | None
    distance: float | None
    reason: str
    model: Classifier | None = None
    # The rows that it trained on or consulted.
    rows: Images | None = None
    # What speaks against a trainer whose code was not checked when the result was made.
    doubts: Sequence[str] = ()

    @property
    def described(self) -> dict[str, Any]:
        return {"matches": self.matches, "distance": self.distance, "reason": self.reason}


def replay(session: Session, bound: BoundModel, base: BaseFinder, removed_rows: Images) -> Replay:
    """`removed_rows` are the rows that are claimed to be removed. Neither they nor the original are read."""
    record, made = bound.record, bound.record.provenance
    if (plan := made.plan) is None:
        if not record.exact:
            raise InputError("MODEL's record names no exact result, so there is nothing to replay. Use --retrain 1.")
        return Replay(None, None, "The record does not say how the result was made. Compare it with --retrain 1.")
    if not (start := plan.get("start")):
        return Replay(False, None, "The record's account of how the result was made is incomplete.")
    seed, expected = made.seed, made.environment
    trainer = session.trainer if start == "trainer" else None
    if start == "trainer" and not trainer:
        raise InputError(
            f"The model was made by a trainer, {made.trainer or 'your own'}. Name it with --trainer to replay it."
        )
    if start == "base" and base() is None and not base.has_changed:
        raise InputError("The replay starts from the model's base, which was not found. Name it with --base.")
    if start == "base" and base.digest != made.base.digest:
        return Replay(False, None, "The base is not the one that the record names.")
    if made.origin == "summed" and (record.debiased or plan.get("stages")) and not bound.history.removable_head:
        return Replay(None, None, "Only the private store lists each row's group, and the core rows. See --history.")
    rows = _rows_that_stay(session, bound, removed_rows)
    found = session.data.listed(rows)
    # A public record has no digest of its rows. Other rows of the same number then give other weights.
    if len(found.rows) != made.row_count or made.rows_digest not in (None, found.digest):
        return Replay(
            False,
            None,
            f"The record names {made.row_count} rows, and they are not the {len(found.rows)} that stay in DATA. "
            "Either some of the removed images trained the model, or DATA has changed since.",
        )

    def again() -> Classifier:
        with repeatable(seed, session.device):
            if trainer:
                return trainer.train(bound.model, rows, seed)
            return rebuild(session.data, bound, base() if start == "base" else None, rows, plan, seed)

    doubts: list[str] = []
    edited = trainer is not None and trainer.code.digest != plan.get("code")
    if trainer and (edited or not plan.get("checked")):
        model, doubts, _ = trainer.checked(bound.model, rows, bound.removed + removed_rows, seed, base.weights)
    else:
        model = again()
    apart = distance(bound, model.module.state_dict())

    def ended(matches: bool | None, reason: str) -> Replay:
        return Replay(matches, apart, reason, model, rows, doubts)

    if apart <= (ROUNDING_OF_SUMS if record.is_removable and not trainer else ROUNDING):
        return ended(True, "Running it again from the rows that stay gave the model's weights.")
    if changed := [key for key, value in environment(session.device).items() if expected.get(key) != value]:
        return ended(
            None, f"The result was made with another {' and '.join(changed)}, so the same bits cannot be expected."
        )
    if trainer and trainer.timed_kernels:
        return ended(None, "The trainer runs with cudnn.benchmark, so the same bits cannot be expected.")
    if trainer or session.device.type != "cpu":
        # A process keeps choices that the next may make otherwise, such as cuDNN's kernels and the order of sets.
        second = trainer.weights_from_new_process(rows, seed) if trainer else again().module.state_dict()
        if second is None:
            return ended(
                None,
                "Running it again gave other weights. The trainer could not be run in a new process, so it is "
                "unknown whether it gives the same in every one.",
            )
        if distance(replace(bound, model=model), second) > ROUNDING:
            return ended(None, "Two runs with one seed differ, so this training cannot be repeated.")
    return ended(
        False, "Running it again gave other weights." + (" The trainer's code has changed since." if edited else "")
    )


@torch.no_grad()
def distance(bound: BoundModel, theirs: Weights) -> float:
    """The largest relative difference in any tensor, so that a change to one small layer is not averaged away."""
    ours = bound.model.module.state_dict()
    if {name: each.shape for name, each in ours.items()} != {name: each.shape for name, each in theirs.items()}:
        return 1.0
    # A dropped output is not in the stored model, and what stands in for it was never trained.
    layers = bound.model.linear_head.layers if bound.dropped else ()
    heads = {tensor.data_ptr() for layer in layers for tensor in layer.parameters()}
    kept = [index for index in range(bound.model.class_count) if index not in bound.dropped]
    # The file may hold fewer bits than training gave.
    stored_as = [torch.float32, *(each for each in (torch.float16, torch.bfloat16) if _all_fit(ours, each, heads))][-1]
    largest = 0.0
    for name, tensor in ours.items():
        other = theirs[name].to(tensor.device)
        if tensor.data_ptr() in heads:
            tensor, other = tensor[kept], other[kept]
        tensor, other = tensor.double(), (other.to(stored_as) if other.is_floating_point() else other).double()
        largest = max(largest, ((tensor - other).norm() / (tensor.norm() + other.norm() + 1e-30)).nan_to_num(1).item())
    return largest


def _all_fit(state: dict[str, torch.Tensor], dtype: torch.dtype, passed_over: set[int]) -> bool:
    weights = [each for each in state.values() if each.is_floating_point() and each.data_ptr() not in passed_over]
    return all(torch.equal(each, each.to(dtype).to(each.dtype)) for each in weights)


def _rows_that_stay(session: Session, bound: BoundModel, removed_rows: Images) -> Images:
    """With the store's list of rows, DATA may since have grown or been split anew."""
    rows = bound.every_row - bound.removed - removed_rows
    rows -= rows.of_classes(bound.forgotten_earlier)
    if not (made := bound.record.provenance).rows:
        train = rows.in_split("train")
        return session.data.in_content_order(train if len(train) == made.row_count else train + rows.in_split("val"))
    wanted = defaultdict(list)
    for content, label, split in made.rows.rows:
        wanted[content, label].append(split)
    keys = zip(session.data.hashes(rows), label_keys(rows), strict=True)
    splits = {row: wanted[key].pop() for row, key in zip(rows.rows.tolist(), keys, strict=True) if wanted[key]}
    listing, decoder = rows.decoder.listing, rows.decoder
    column = [splits.get(row, split) for row, split in enumerate(listing.table["split"])]
    if column != list(listing.table["split"]):
        listing = replace(listing, table=listing.table.assign(split=column))
        decoder = Decoder(listing, decoder.preprocessing, decoder.device, decoder.decoding)
    return session.data.in_content_order(
        replace(rows, decoder=decoder, rows=torch.tensor(list(splits), dtype=torch.long))
    )
