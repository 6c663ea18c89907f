"""Telling train, val and test from the names that people give them."""

import re
from collections.abc import Collection, Iterable

import pandas as pd

from unshortcut.errors import unknown

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}


def is_split_word(name: str) -> bool:
    return name.lower() in _WORDS


def splits_named(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that holds one split's word, as `seg_train`, `val2017` and `TestSet` do.

    `eval` is test, as at Hugging Face, unless there is a test and no val.
    """
    found = {}
    for name in names:
        words = (re.sub("(set|data)$", "", word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
        meant = {_WORDS[word] for word in words if word in _WORDS}
        if len(meant) == 1:
            found[name] = meant.pop()
    evaluation = "val" if "test" in found.values() and "val" not in found.values() else "test"
    return {name: evaluation if split == "eval" else split for name, split in found.items()}


def splits_of_keys(keys: Iterable[object]) -> dict[str, str]:
    """For the keys of a dict that holds DATA, each of which must name a split."""
    names = list(map(str, keys))
    splits = splits_named(names)
    for name in names:
        if name not in splits:
            raise unknown("split", name, ("train", "val", "test"), "Pass a dict of the splits to use.")
    return splits


def split_folders(names: Collection[str]) -> dict[str, str]:
    """Like `splits_named`, among sibling folders that may as well be classes, such as `bullet_train`."""
    found = splits_named(names)
    if len(names) == 1 or (len(set(found.values())) > 1 and 2 * len(found) >= len(names)):
        return found
    return {name: split for name, split in found.items() if is_split_word(name)}


def read_split_column(cells: pd.Series, origin: object) -> pd.Series:
    splits = cells.map(splits_named(filter(is_split_word, cells.unique())))
    if splits.isna().any():
        row = splits.index[splits.isna()][0]
        raise unknown(f"split in {origin}, row {row}:", cells[row], ("train", "val", "test"))
    return splits
