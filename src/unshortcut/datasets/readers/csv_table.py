"""CSV files as spreadsheets save them. Every cell stays text."""

import csv
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pandas as pd

from unshortcut.errors import InputError, first_line

MAX_ROWS = 5_000_000
MAX_BYTES = 2**30


class MissingColumnError(InputError):
    """The file may be a sound table, of something else."""


def clean_name(text: str) -> str:
    """One spelling per name: macOS stores accents decomposed, and cells gather spaces."""
    return unicodedata.normalize("NFC", text.strip())


def column_name(text: str) -> str:
    return "_".join(clean_name(text).lower().split())


def read_csv(file: Path, required: Sequence[str], aliases: Callable[[list[str]], list[str]] = list) -> pd.DataFrame:
    """Return the filled rows, indexed by line number, under lower-case column names that `aliases` may change."""
    with reading_text(file, "'CSV UTF-8'") as text:
        first = next((line for line in text if line.strip(",;\t \r\n")), "")
        text.seek(0)
        delimiter = max(",;\t", key=first.count)
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return _to_table(file, ((line, cells) for line, cells in stripped if any(cells)), required, aliases, delimiter)


@contextmanager
def reading_text(file: Path, save_as: str) -> Iterator[TextIO]:
    """Open a table that is within the limits, and blame it for what goes wrong in reading it."""
    try:
        _refuse_oversized(file)
        with file.open(newline="", encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as {save_as}.") from error
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}.") from error


def refuse_blanks(table: pd.DataFrame, columns: Sequence[str], origin: object) -> None:
    for column in columns:
        blank = table.index[table[column] == ""]
        if len(blank):
            raise InputError(f"{origin}, row {blank[0]}: column {column!r} is blank. Fill it in or remove the row.")


def _refuse_oversized(file: Path) -> None:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES:,} bytes. Use a sample of its rows.")
    # Text mode turns every kind of line end into one.
    with file.open(encoding="latin-1") as text:
        lines = sum(block.count("\n") for block in iter(lambda: text.read(2**20), ""))
    if lines - 1 > MAX_ROWS:
        raise InputError(f"{file} is over the limit of {MAX_ROWS:,} rows. Use a sample of its rows.")


def _to_table(
    file: Path,
    rows: Iterator[tuple[int, list[str]]],
    required: Sequence[str],
    aliases: Callable[[list[str]], list[str]],
    delimiter: str,
) -> pd.DataFrame:
    header_line, header = next(rows, (1, []))
    names = aliases([column_name(cell) for cell in header])
    for name in required:
        if name not in names:
            raise MissingColumnError(
                f"{file} has no column {name!r}: its header, row {header_line}, reads {header[:8]}. "
                f"The first filled row must name the columns {', '.join(required)}."
            )
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{file} has two columns named {name!r}. Rename or remove one.")
    cells_by_line = {}
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{file}, row {line}: more cells than the header has columns. "
                "Put quotes around a cell that holds the separator."
            )
        wrapped = (part for cell in cells if "\n" in cell or "\r" in cell for part in cell.splitlines()[1:])
        if any(part.count(delimiter) >= len(names) - 1 for part in wrapped):
            raise InputError(f"{file}, row {line}: a cell swallows other rows. Close the quote above it.")
        cells_by_line[line] = cells[: len(names)] + [""] * (len(names) - len(cells))
    if not cells_by_line:
        raise InputError(f"{file} has a header and no rows.")
    table = pd.DataFrame(list(cells_by_line.values()), index=list(cells_by_line), columns=names, dtype=object)
    table = table[[name for name in names if name]]
    refuse_blanks(table, required, file)
    return table
