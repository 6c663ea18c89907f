"""Which images are copies of which. docs/copies.md describes the steps and gives their error rates."""

from unshortcut.datasets.copies.fingerprints import Fingerprints, Gallery, hashes_of, item_hashes_of
from unshortcut.datasets.copies.one_way import one_way_hashes, recognise
from unshortcut.datasets.copies.origin import origin_of, same_origin
from unshortcut.datasets.copies.search import Match, find_copies, find_duplicates

__all__ = [
    "Fingerprints",
    "Gallery",
    "Match",
    "find_copies",
    "find_duplicates",
    "hashes_of",
    "item_hashes_of",
    "one_way_hashes",
    "origin_of",
    "recognise",
    "same_origin",
]
