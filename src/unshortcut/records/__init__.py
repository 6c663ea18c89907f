"""Reading and writing what users keep: records, their private stores, audits and benchmark results."""

import os
from pathlib import Path
from typing import Any

from unshortcut.records.files import (
    AUDIT_FILE,
    FORMAT_VERSION,
    RECORD_FILE,
    RESULTS_FILE,
    read_json,
    read_versioned,
    to_json,
    write_json,
)
from unshortcut.records.public import public_part
from unshortcut.records.store import Store, digest_in, store_beside

__all__ = [
    "AUDIT_FILE",
    "FORMAT_VERSION",
    "RECORD_FILE",
    "RESULTS_FILE",
    "public_part",
    "read",
    "read_json",
    "to_json",
    "write_json",
]


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Open a stored record, audit or benchmark result.

    A model's record comes whole if its private store lies beside it, and otherwise in its public form.

    Args:
        path: The JSON file, or the folder that holds it.

    Example:
        >>> unshortcut.read(model)["method"]
        'train'
    """
    file = Path(path)
    if file.is_dir():
        stored = (file / name for name in (RECORD_FILE, AUDIT_FILE, RESULTS_FILE))
        file = next((each for each in stored if each.exists()), file / RECORD_FILE)
    content = read_versioned(file)
    folder = store_beside(file, digest) if (digest := digest_in(content)) else None
    return content | Store.open(folder, with_files=False).record if folder else content
