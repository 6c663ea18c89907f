"""The rows that `--images` or a filter names, with their copies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.copies import Fingerprints, Gallery, Match, find_copies, one_way_hashes
from unshortcut.datasets.filters import format_filter, parse_filter, rows_meeting, spellings
from unshortcut.datasets.image_lists import ImageNames, refuse_unmatched, resolve_names, some_of
from unshortcut.datasets.images import Images
from unshortcut.datasets.readers.csv_table import printable
from unshortcut.errors import InputError

__all__ = ["ImageNames", "NamedImages", "name_images"]

COPIES = caveat("copies-included")
OTHER_SPELLINGS = caveat("other-spellings")
KNOWN_BY_BYTES = caveat("known-by-bytes-alone")


@dataclass(frozen=True)
class NamedImages:
    """`rows` has the named rows and their sure copies. `hashes` are theirs, and those of named files outside DATA."""

    rows: Images
    hashes: list[str]
    filters: list[str]
    # The names of the rows that were not named, but found.
    copies: list[str]
    # The hashes of the look-alikes that stay: those that may be copies, and those that the user says are none.
    doubtful: list[str]
    not_copies: list[str]
    # One-way hashes, by which `copies.recognise` knows these images when they come back re-encoded.
    perceptual: list[str]
    # Each row that was matched by content, with its scores. Its `verdict` is "copy", "doubtful" or "not-a-copy".
    matches: list[dict[str, Any]]
    # How many of the pictures have no one-way hash.
    unhashed: int

    def note_unhashed(self, notes: Notes) -> None:
        if self.unhashed:
            notes.add(
                KNOWN_BY_BYTES,
                f"{self.unhashed:,} of the removed images are too plain, or too like images that stay, for a one-way "
                "hash. If they join DATA again, they are known only as the same files.",
            )


def name_images(
    among: Images,
    names: ImageNames,
    filters: Sequence[str],
    notes: Notes,
    *,
    prints: Fingerprints | None = None,
    removed: Mapping[str, str] | None = None,
    spared: Collection[str] = (),
) -> NamedImages:
    """Match by path, then by content. Any name that matches nothing is an error, unless it was removed earlier.

    `removed` gives the SHA-256 of each path that was. `spared` are hashes of rows that stay, however alike they look.
    """
    removed = removed or {}
    filters = [format_filter(parse_filter(text)) for text in filters]
    chosen = {place for text in filters for place in _filtered(among, text, notes)}
    named = None if names is None else resolve_names(among, names, removed, notes)
    chosen.update(named.rows if named else ())
    gallery, outside = (prints or Fingerprints()).of(among), Gallery.of_files(named.outside if named else [])
    found = _Found(gallery, chosen, {place for place, content in enumerate(gallery.hashes) if content in spared})
    # A file that DATA holds byte for byte is searched for below, as its row.
    in_data = {place for place, row in enumerate(gallery.fingerprints.rows_of(outside.hashes)) if row in gallery.rows}
    matches = found.add(outside, find_copies(outside, gallery, by_hash=in_data))
    _require_sure(outside, gallery, matches, found.rows, set(removed.values()))
    # A named file stands for its best match, and the other matches are copies.
    best = sorted(
        (each for each in matches if each.second in found.rows), key=lambda each: (each.exact, each.similarity)
    )
    asked = chosen | {*{match.first: match.second for match in best}.values()}
    if both := [place for place in chosen if gallery.hashes[place] in spared]:
        raise InputError(f"{some_of([gallery.names[each] for each in both])} cannot both go and be in --not-copies.")
    # A copy may show more than the named image does, and so lead to further copies.
    searched: set[int] = set()
    for _ in range(2):
        unsearched = sorted(found.rows - searched)
        searched.update(unsearched)
        found.add(gallery[unsearched], find_copies(gallery[unsearched], gallery, skip=found.rows))
    rows = sorted(found.rows)
    if copies := len(rows) - len(asked):
        shown = printable("/".join(Path(gallery.names[min(found.rows - asked)]).parts[-2:]))
        notes.add(COPIES, f"Copies of the named images count too. DATA has {copies:,}, such as {shown}.")
    staying = gallery[[place for place in range(len(gallery)) if place not in found.rows]]
    hashes = sorted({*gallery[rows].hashes, *outside.hashes, *(named.deleted if named else ())})
    going = [gallery[rows], outside]
    perceptual = one_way_hashes(going, staying)
    pictures = {
        content for each in going for content, small in zip(each.hashes, each.thumbnails, strict=True) if small.any()
    }
    alike = [gallery[found.with_verdict(verdict)].hashes for verdict in ("doubtful", "not-a-copy")]
    unasked = [*gallery[sorted(found.rows - asked)].names]
    return NamedImages(
        among[rows],
        hashes,
        filters,
        unasked,
        [*alike[0]],
        [*alike[1]],
        perceptual,
        found.matches,
        len(pictures) - len(perceptual),
    )


class _Found:
    """The rows to remove so far, and the best match of each row that was not named by its path."""

    def __init__(self, gallery: Gallery, named: set[int], spared: set[int]) -> None:
        self.rows, self._gallery, self._spared = set(named), gallery, spared
        self._best: dict[int, tuple[Match, str]] = {}

    def add(self, queries: Gallery, matches: list[Match]) -> list[Match]:
        for match in sorted(matches, key=lambda each: (each.sure, each.exact, each.similarity), reverse=True):
            if match.second not in self.rows and (match.sure or match.second not in self._best):
                self._best[match.second] = match, queries.names[match.first]
                # The same bytes are the same image, whatever the user says.
                if match.exact or (match.sure and match.second not in self._spared):
                    self.rows.add(match.second)
        return matches

    def with_verdict(self, verdict: str) -> list[int]:
        return [row for row in sorted(self._best) if self._verdict(row) == verdict]

    def _verdict(self, row: int) -> str:
        return "copy" if row in self.rows else "not-a-copy" if row in self._spared else "doubtful"

    @property
    def matches(self) -> list[dict[str, Any]]:
        return [
            {
                "file_name": printable(self._gallery.names[row]),
                "of": printable(source),
                "same_bytes": match.exact,
                "similarity": round(match.similarity, 4),
                "difference": round(match.difference, 3),
                "verdict": self._verdict(row),
            }
            for row, (match, source) in sorted(self._best.items())
        ]


def _filtered(among: Images, text: str, notes: Notes) -> set[int]:
    conditions, table = parse_filter(text), among.table
    hits = rows_meeting(table, conditions, "row")
    for column, value in conditions.items():
        if column != "label" and len(met := spellings(table[column][hits], value)) > 1:
            notes.add(
                OTHER_SPELLINGS,
                f'{column}={value} is spelled in several ways: {some_of(met)}. For one, write {column}="{value}".',
            )
    return set(hits.nonzero()[0].tolist())


def _require_sure(outside: Gallery, gallery: Gallery, matches: list[Match], going: set[int], earlier: set[str]) -> None:
    """Each named file outside DATA must match a row to remove, or have been removed earlier."""
    settled = {match.first for match in matches if match.second in going}
    lacking = [place for place, content in enumerate(outside.hashes) if place not in settled and content not in earlier]
    for match in (match for match in matches if match.first in lacking):
        file, row = printable(outside.names[match.first]), printable(gallery.names[match.second])
        raise InputError(
            f"DATA has no sure copy of {file}. It is like {row} (similarity {match.similarity:.3f}, difference "
            f"{match.difference:.2f}). If that is the same image, name it in --images too."
        )
    refuse_unmatched([outside.names[place] for place in lacking])
