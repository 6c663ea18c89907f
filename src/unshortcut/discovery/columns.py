"""Findings as columns of DATA."""

from collections.abc import Container, Iterable, Sequence
from itertools import count

import numpy as np
import pandas as pd
import torch

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cues import ABSENT, PRESENT, UNREAD
from unshortcut.datasets.images import Images
from unshortcut.datasets.readers.csv_table import column_name
from unshortcut.discovery.concepts import Tested
from unshortcut.discovery.findings import Finding

SAMPLED = caveat("rows-sampled")

FILLED_ROWS = 8000


def name_columns(findings: Sequence[Finding], taken: Iterable[str]) -> None:
    """Give each finding that needs a new column a name that is free, and safe in a filter and a spreadsheet."""
    taken = set(taken)
    for finding in (each for each in findings if each.needs_column):
        plain = "".join(each if each.isalnum() else " " for each in f"{finding.column} {finding.label}")
        finding.column = free_name(column_name(plain), taken)
        taken.add(finding.column)


def free_name(stem: str, taken: Container[str]) -> str:
    return next(name for number in count(1) if (name := f"{stem}_{number}" if number > 1 else stem) not in taken)


def rows_to_fill(images: Images, generator: torch.Generator, notes: Notes) -> Images:
    """A sample that bounds the work, even over the classes and the splits."""
    if len(images) <= FILLED_ROWS:
        return images
    notes.add(SAMPLED, f"To save time, only {FILLED_ROWS:,} of {len(images):,} rows were searched for the findings.")
    is_val = torch.tensor((images.table["split"] == "val").to_numpy())
    return images.sample_evenly(2 * images.labels + is_val, FILLED_ROWS, generator)


def filled(findings: Sequence[Finding | Tested], images: Images) -> pd.DataFrame:
    """The table behind `images`, with a column per finding. Rows outside `images` are marked as unread."""
    added = [each for each in findings if each.needs_column]
    columns = {each.column: column_of(images, np.where(each.detect(images).numpy(), PRESENT, ABSENT)) for each in added}
    return images.decoder.listing.table.assign(**columns)


def column_of(images: Images, values: np.ndarray) -> np.ndarray:
    """A cell for each row of DATA, from one for each of `images`."""
    cells = np.full(images.total_rows, UNREAD, dtype=object)
    cells[images.rows.numpy()] = values.tolist()
    return cells
