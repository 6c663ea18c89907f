"""Findings as columns of DATA."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cues import ABSENT, PRESENT, UNREAD
from unshortcut.datasets.images import Images
from unshortcut.datasets.readers.csv_table import column_name
from unshortcut.discovery.findings import Finding

SAMPLED = caveat("rows-sampled")

FILLED_ROWS = 8000


def name_columns(findings: Sequence[Finding], taken: Iterable[str]) -> None:
    """Give each finding that needs a new column a name that is free, and safe in a filter and a spreadsheet."""
    taken = set(taken)
    for finding in (each for each in findings if not each.is_column):
        plain = "".join(each if each.isalnum() else " " for each in f"{finding.column} {finding.label}")
        finding.column = stem = column_name(plain)
        number = 1
        while finding.column in taken:
            number += 1
            finding.column = f"{stem}_{number}"
        taken.add(finding.column)


def rows_to_fill(images: Images, generator: torch.Generator, notes: Notes) -> Images:
    """A sample that bounds the work, even over the classes and the splits."""
    if len(images) <= FILLED_ROWS:
        return images
    notes.add(SAMPLED, f"To save time, only {FILLED_ROWS:,} of {len(images):,} rows were searched for the findings.")
    is_val = torch.tensor((images.table["split"] == "val").to_numpy())
    return images.sample_evenly(2 * images.labels + is_val, FILLED_ROWS, generator)


def filled(findings: Sequence[Finding], images: Images) -> pd.DataFrame:
    """The table behind `images`, with a column per finding. Rows outside `images` are marked as unread."""
    table = images.decoder.listing.table.copy()
    for finding in findings:
        if not finding.is_column:
            values = np.full(len(table), UNREAD, dtype=object)
            values[images.rows.numpy()] = np.where(finding.detect(images).numpy(), PRESENT, ABSENT)
            table[finding.column] = values
    return table
