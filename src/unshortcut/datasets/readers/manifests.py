"""Tables that list images: a CSV manifest, or Hugging Face's metadata in CSV, JSON Lines or Parquet."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from unshortcut.caveats import Notes
from unshortcut.datasets.readers.cells import as_cell, from_multi_hot, join_labels, typed_labels, whole_number
from unshortcut.datasets.readers.csv_table import (
    MissingColumnError,
    clean_name,
    column_name,
    read_csv,
    reading_text,
    refuse_blanks,
)
from unshortcut.errors import InputError, first_line, require_extra

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_MAX_DEPTH = 100


def read_table(file: Path, notes: Notes) -> pd.DataFrame:
    """The rows as text, with the images' absolute paths in `file_name`. Labels and splits are as the file has them."""
    reader = {".jsonl": _read_json_lines, ".parquet": _read_parquet}.get(file.suffix.lower())
    table = reader(file) if reader else read_csv(file, ("file_name",), aliases=_file_column)
    for column in table.columns.drop("file_name"):
        table[column] = table[column].map(clean_name)
    refuse_blanks(table, [column for column in ("file_name", "label", "split") if column in table], file)
    litter = table["file_name"].str.contains(r"(?:^|[/\\])(?:\._[^/\\]*|\.DS_Store)$")
    if litter.any():
        notes.add(f"Left out {litter.sum()} row(s) of {file} that list macOS's hidden files, which are no images.")
    locate = _locator(file.absolute().parent)
    return table[~litter].assign(file_name=[locate(name) for name in table["file_name"][~litter]])


def label_cells(cells: pd.Series, origin: object) -> tuple[list[str], bool]:
    """The column `labels` as a listing's labels, and whether any row has more or fewer than one."""
    lists = list(map(typed_labels, cells))
    if (positions := from_multi_hot(lists)) is not None:
        lists = [[f"#{index}" for index in each] for each in positions]
    if not any(lists):
        raise InputError(f"{origin}: column 'labels' is blank in every row. Fill it in, as in cat|dog.")
    return [join_labels(map(whole_number, each)) for each in lists], any(len(set(each)) != 1 for each in lists)


def _file_column(names: list[str]) -> list[str]:
    """Hugging Face also takes `image_file_name`, and the like."""
    others = [name for name in names if name.endswith("_file_name") or name == "filename"]
    return names if "file_name" in names or len(others) != 1 else ["file_name" if n in others else n for n in names]


def _read_json_lines(file: Path) -> pd.DataFrame:
    records = {}
    with reading_text(file, "UTF-8") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError) as error:
                record = error
            if not isinstance(record, dict):
                raise InputError(f"{file}, row {number}, is not a JSON object. Write one whole object on each line.")
            if record:
                records[number] = record
    return _from_records(records, file)


def _read_parquet(file: Path) -> pd.DataFrame:
    require_extra("pyarrow", "parquet", f"Reading {file}")
    from pyarrow import ArrowException, parquet

    try:
        return _from_records(dict(enumerate(parquet.read_table(file).to_pylist(), 1)), file)
    except ArrowException as error:
        raise InputError(f"Cannot read {file} as Parquet: {first_line(error)}.") from error


def _from_records(records: dict[int, dict[str, Any]], file: Path) -> pd.DataFrame:
    def cell(value: Any) -> str:
        return json.dumps(value, default=str) if isinstance(value, list | dict) else as_cell(value)

    rows = [{column_name(key): value for key, value in record.items()} for record in records.values()]
    table = pd.DataFrame(
        [{key: cell(value) for key, value in row.items()} for row in rows], list(records), dtype=object
    )
    table = table.fillna("").set_axis(_file_column(list(table)), axis=1)
    if "file_name" not in table:
        raise MissingColumnError(
            f"{file} has no column 'file_name': it has {list(table)[:8]}. Give each row a file_name."
        )
    if any(isinstance(row.get("label"), list) for row in rows) and "labels" not in table:
        return table.rename(columns={"label": "labels"})
    return table


def _locator(folder: Path) -> Callable[[str], str]:
    """Finds a file that was named on Windows or a Mac, where case and the form of an accent make no difference."""

    @cache
    def spellings(parent: Path) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in os.listdir(parent) if os.path.isdir(parent) else ():  # noqa: PTH112, PTH208
            found[clean_name(name).casefold()].append(name)
        return found

    @cache
    def respelled(path: Path) -> Path:
        if path == path.parent or os.path.lexists(path):
            return path
        parent = respelled(path.parent)
        names = (
            [] if os.path.lexists(parent / path.name) else spellings(parent).get(clean_name(path.name).casefold(), [])
        )
        return parent / (names[0] if len(names) == 1 else path.name)

    def locate(name: str) -> str:
        if os.path.lexists(folder / name):
            return str(folder / name)
        path = folder / name.replace("\\", "/")
        return str(respelled(path) if len(path.parts) <= _MAX_DEPTH else path)

    return locate
