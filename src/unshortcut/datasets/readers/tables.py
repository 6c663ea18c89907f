"""Tables that list images, in CSV, JSON Lines or Parquet, and the listing that such a table gives."""

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.listing import RESERVED_COLUMNS, Listing
from unshortcut.datasets.readers.cells import (
    as_cell,
    from_multi_hot,
    join_labels,
    tidy_attribute,
    typed_labels,
    whole_number,
)
from unshortcut.datasets.readers.csv_table import (
    MissingColumnError,
    clean_name,
    column_name,
    column_names,
    printable,
    read_csv,
    reading_text,
    refuse_blanks,
)
from unshortcut.datasets.readers.folders import is_image
from unshortcut.datasets.readers.source import Source
from unshortcut.datasets.readers.splits import read_split_column
from unshortcut.errors import InputError, first_line, require_extra

HIDDEN_ROWS = caveat("rows-of-hidden-files")
JOINED_LABEL = caveat("label-looks-joined")
_LITTER = re.compile(r"(?:^|[/\\])(?:\._[^/\\]*|\.DS_Store)$")
_SPELLED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_MAX_DEPTH = 100


def read_table(file: Path, source: Source) -> pd.DataFrame:
    """The rows as text, with the images' absolute paths in `file_name`. Labels and splits are as the file has them."""
    reader = {".jsonl": _read_json_lines, ".parquet": _read_parquet}.get(file.suffix.lower())
    content = source.content(file)
    table = reader(file, content) if reader else read_csv(file, ("file_name",), content)
    return located(table, file.absolute().parent, file, source.notes)


def located(table: pd.DataFrame, folder: Path, origin: object, notes: Notes) -> pd.DataFrame:
    """A table of text, with its names cleaned and its relative paths starting from `folder`."""
    for column in table.columns.drop("file_name"):
        table[column] = table[column].map({cell: clean_name(cell) for cell in table[column].unique()})
    refuse_blanks(table, [column for column in ("file_name", "label", "split") if column in table], origin)
    kept = table.loc[[not _LITTER.search(name) for name in table["file_name"]]]
    if litter := len(table) - len(kept):
        notes.add(
            HIDDEN_ROWS, f"Left out {litter} row(s) of {origin} that list macOS's hidden files, which are no images."
        )
    locate = _locator(folder)
    if "mask" in kept:
        # The column may as well be an attribute, with values such as yes and no.
        kept = kept.assign(mask=[printable(locate(cell)) if is_image(Path(cell)) else cell for cell in kept["mask"]])
    return kept.assign(file_name=file_column(map(locate, kept["file_name"]), kept.index))


def file_column(names: Iterable[object], index: Any) -> pd.Series:
    """pandas' own type for text cannot hold a file name that is not UTF-8."""
    return pd.Series(list(map(str, names)), index, dtype=object)


def from_frame(frame: pd.DataFrame, origin: object) -> pd.DataFrame:
    """Values of any type as the text that a CSV file would hold."""
    names = column_names(list(map(str, frame.columns)))
    if "file_name" not in names:
        raise MissingColumnError(f"{origin} has no column 'file_name': it has {names[:8]}. Give each row a file_name.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{origin} has two columns named {repeated[0]!r}. Rename or remove one.")
    frame = frame.set_axis(names, axis=1)
    if "label" in names and "labels" not in names and any(map(_is_list, frame["label"])):
        frame = frame.rename(columns={"label": "labels"})
    cells = {name: list(map(_path_cell if name == "file_name" else _cell, frame[name])) for name in frame}
    return pd.DataFrame(cells, frame.index, dtype=object)


def listing_of(table: pd.DataFrame, origin: object, notes: Notes) -> Listing:
    """From a table that has `file_name`, and `label` or `labels`."""
    if table.empty:
        raise InputError(f"{origin} lists no images.")
    multi_label = False
    if "label" not in table:
        cells, multi_label = _label_cells(table["labels"], origin)
        table = table.assign(labels=cells).rename(columns={"labels": "label"})
    if joined := _looks_joined(set(table["label"]), multi_label):
        advice = "For several, name the column labels and write them as cat|dog."
        notes.add(JOINED_LABEL, f"{joined!r} is read as one label. {advice}")
    table = table.assign(split=read_split_column(table["split"], origin) if "split" in table else "train")
    for column in table.columns.difference(RESERVED_COLUMNS[:3]):
        table[column] = tidy_attribute(table[column])
    return Listing(table, str(origin), multi_label=multi_label, notes=notes)


def no_labels(origin: object, table: pd.DataFrame) -> InputError:
    return InputError(
        f"{origin} has no column 'label': it has {list(table)[:8]}. "
        "Name the column of classes label, or labels if an image may have several."
    )


def _looks_joined(labels: set[str], multi_label: bool) -> str | None:
    """A label that is made of others, as "cat;dog" is."""
    for label in sorted(labels):
        parts = set(re.split(r"\s*[,;]\s*" if multi_label else r"\s*[,;|\s]\s*", label))
        if len(parts) > 1 and parts <= labels:
            return label
    return None


def _label_cells(cells: pd.Series, origin: object) -> tuple[list[str], bool]:
    """The column `labels` as a listing's labels, and whether any row has more or fewer than one."""
    lists = list(map(typed_labels, cells))
    if (positions := from_multi_hot(lists)) is not None:
        lists = [[f"#{index}" for index in each] for each in positions]
    if not any(lists):
        raise InputError(f"{origin}: column 'labels' is blank in every row. Fill it in, as in cat|dog.")
    return [join_labels(map(whole_number, each)) for each in lists], any(len(set(each)) != 1 for each in lists)


def _is_list(value: Any) -> bool:
    return pd.api.types.is_list_like(value) and getattr(value, "ndim", 1) > 0


def _cell(value: Any) -> str:
    if not _is_list(value):
        return as_cell(value)
    value = value.tolist() if hasattr(value, "tolist") else value if isinstance(value, dict) else list(value)
    return json.dumps(value, default=str)


def _path_cell(value: Any) -> str:
    return os.fsdecode(value).strip() if isinstance(value, str | bytes | os.PathLike) else as_cell(value)


def _read_json_lines(file: Path, content: bytes | None) -> pd.DataFrame:
    records = {}
    with reading_text(file, "UTF-8", content) as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError) as error:
                record = error
            if not isinstance(record, dict):
                raise InputError(f"{file}, row {number}, is not a JSON object. Write one whole object on each line.")
            if record:
                records[number] = {column_name(key): value for key, value in record.items()}
    return from_frame(pd.DataFrame(list(records.values()), list(records), dtype=object), file)


def _read_parquet(file: Path, content: bytes | None) -> pd.DataFrame:
    require_extra("pyarrow", "parquet", f"Reading {file}")
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.read_table(file if content is None else io.BytesIO(content))
    except ArrowException as error:
        raise InputError(f"Cannot read {file} as Parquet: {first_line(error)}.") from error
    return from_frame(pd.DataFrame(table.to_pydict(), range(1, len(table) + 1), dtype=object), file)


def _locator(folder: Path) -> Callable[[str], str]:
    """Finds a file that was named on Windows or a Mac, where case and the form of an accent make no difference."""

    start = str(folder)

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
        # Text is several times as fast as Path, and gives the same for a name without `.` or `..` in it.
        joined = os.path.join(start, name)  # noqa: PTH118
        if os.path.lexists(joined):
            return joined if os.path.normpath(joined) == joined else str(folder / name)
        # As `write_csv` spells a name that is not UTF-8.
        name = _SPELLED_BYTE.sub(lambda byte: chr(int(byte[1], 16)), name)
        path = folder / name.replace("\\", "/")
        return str(respelled(path) if len(path.parts) <= _MAX_DEPTH else path)

    return locate
