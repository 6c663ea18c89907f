"""Decides `exact`, from what went into the weights and what the requests cover. No other code does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unshortcut.caveats import Caveat, caveat
from unshortcut.datasets.image_lists import some_of
from unshortcut.records.provenance import Provenance, TrainingRows
from unshortcut.session.coverage import Coverage

BASE_SAW_THEM = caveat("base-saw-them", "missed")
STILL_IN = caveat("removed-still-in", "missed")
DOUBTFUL_COPIES = caveat("doubtful-copies", "missed")

_SETTLE = "Look at them, and run this again with each among the images to remove, or in --not-copies to keep it."


class Claims(NamedTuple):
    exact: bool
    # Each of these is a missed goal.
    doubts: list[Caveat]


def claims(provenance: Provenance, coverage: Coverage, forgotten: Sequence[int]) -> Claims:
    """`forgotten` are the forgotten outputs."""
    rows, is_retrained = provenance.rows or TrainingRows([]), provenance.origin != "edited"
    doubts = [*coverage.doubts, *(_against(provenance, rows, coverage, forgotten) if is_retrained else ())]
    if inside := sorted(name for content, name in coverage.unsettled.items() if content in rows.hashes):
        text = f"{len(inside):,} images may be copies of removed ones, and were left in: {some_of(inside)}. {_SETTLE}"
        doubts.append(DOUBTFUL_COPIES.says(text))
    is_exact = is_retrained and not doubts
    if held := sorted(coverage.unsettled[content] for content in coverage.waiting - rows.hashes):
        text = f"{len(held):,} of DATA's images may be copies of removed ones, and were held out: {some_of(held)}."
        doubts.append(DOUBTFUL_COPIES.says(f"{text} {_SETTLE}"))
    return Claims(is_exact, doubts)


def _against(
    provenance: Provenance, rows: TrainingRows, coverage: Coverage, forgotten: Sequence[int]
) -> Iterator[Caveat]:
    yield from provenance.doubts
    if count := rows.count_among(coverage.hashes, forgotten):
        yield STILL_IN.says(
            f"The result is not exact: {count:,} of the removed images still shape it. Forget them again, with DATA "
            "that holds them unchanged, or use --method retrain."
        )
    if provenance.starts_from_base and (count := len(provenance.base.saw & coverage.hashes)):
        yield BASE_SAW_THEM.says(
            f"The result is not exact: the base's own record lists {count:,} of the removed images among its rows. "
            "Name weights from before any training on DATA with --base, or pass --base none."
        )
