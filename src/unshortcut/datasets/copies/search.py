"""Finding copies: the nearest thumbnails, then those that align, then a comparison of the pictures themselves."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from functools import cache, cached_property, lru_cache
from itertools import repeat
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unshortcut.datasets.copies.alignment import background_share, is_same_view, sampled
from unshortcut.datasets.copies.candidates import (
    BLOCK,
    CROPS,
    SAME_VIEW,
    TILTS,
    Pair,
    Views,
    aligned,
    dct_features,
    nearest,
)
from unshortcut.datasets.copies.comparison import COARSE, FINE, compare, compare_silhouettes
from unshortcut.datasets.copies.fingerprints import Gallery
from unshortcut.datasets.copies.index import shortlists
from unshortcut.datasets.copies.origin import origin_of, same_origin
from unshortcut.datasets.copies.padding import insides, unpadded
from unshortcut.progress import track

# The least correlation of the coefficients, with crops and without, and then of the aligned thumbnails' detail.
_NEAR, _NEAR_WHOLE, _ALIGNED = 0.7, 0.95, 0.88
# The inside of a padded picture has fewer pixels of its thumbnail, and so less of the detail.
_ALIGNED_INSIDE = 0.8
# A silhouette's border has this share of one tone. Its look-alikes are many, so their thumbnails must agree better.
_PLAIN_BORDER, _ALIGNED_SILHOUETTE = 0.5, 0.95
_CROWD_DCT_SIZE, _NEARER_THAN_CROWD = 14, 0.015
# Candidates for each query in the first round. A query that fills half of its round gets one eight times as long.
_FIRST_ROUND = 32
# Up to this many pictures are all scored. Of more, the index picks some.
_EXHAUSTIVE = BLOCK
# The index lists this many times as many, and more for a small request: at least this many for all its images.
_LISTED, _LEAST_LISTED = 4, 4096
# Look-alikes alone, such as forms on one template, earn further rounds only up to this many comparisons in all.
_LOOK_ALIKES = 4096
# More files than this under one stem are not one photo's versions, so there the name alone raises no doubt.
_MOST_VERSIONS = 64
# A tilted version has corners of its own, so versions are compared by this much of the middle.
_MIDDLE = torch.tensor([0.7, 0.7, 1]).diag()


class Match(NamedTuple):
    """Positions in the two galleries. An `exact` match has the same SHA-256."""

    first: int
    second: int
    exact: bool
    similarity: float = 1.0
    difference: float = 0.0
    sure: bool = True
    # It rests on what DATA says of origin. The pictures alone would have made a weaker match, or none.
    by_origin: bool = False


def find_copies(
    first: Gallery, second: Gallery, skip: Set[int] = frozenset(), by_hash: Set[int] = frozenset()
) -> list[Match]:
    """Every image in `second` that is or may be a copy of one in `first`, by its content or by its stated origin.

    The positions in `skip` are not opened, so they match by SHA-256 alone. Nor are those of `first` in `by_hash`
    searched for.
    """
    if not len(first):
        return []
    search = _Search(first, second, skip)
    pending, done, count = [each for each in search.queries if search.ours.images[each] not in by_hash], 0, _FIRST_ROUND
    while pending and done < len(search.theirs.images):
        alike, copies = Counter[int](), Counter[int]()
        for pair in search.candidates(pending, CROPS, count, _NEAR, _ALIGNED):
            alike[pair.query] += 1
            copies[pair.query] += search.compare(pair)
        matched = {query for query in copies if 4 * copies[query] >= count - done}
        crowded = [query for query in alike if 2 * alike[query] >= count - done]
        done, count = count, 8 * count
        pending = sorted(matched.union(crowded if len(crowded) * count <= _LOOK_ALIKES else ()))
    search.add_versions()
    return sorted(search.matches.values())


def find_duplicates(first: Gallery, second: Gallery) -> list[Match]:
    """For each image in `first` that has any, sure copies in `second` of the same view or origin. Not all of them."""
    search = _Search(first, second)
    settled = {match.first for match in search.matches.values()}
    queries = [query for query in search.queries if search.ours.images[query] not in settled]
    for pair in search.candidates(queries, SAME_VIEW, 2, _NEAR_WHOLE, _NEAR_WHOLE):
        search.compare(pair)
    search.add_versions()
    return sorted(match for match in search.matches.values() if match.sure)


class _Entries:
    """What is searched of some images of a gallery: each as it is, and then the inside of each that is padded."""

    def __init__(self, gallery: Gallery, images: np.ndarray) -> None:
        fingerprints, self._whole_count = gallery.fingerprints, len(images)
        padded = images[fingerprints.is_padded[gallery.rows[images]]]
        self.gallery, self.images = gallery, np.concatenate([images, padded])
        # Their positions in the copy index.
        self.indexed = fingerprints.entries[gallery.rows[self.images]]
        self.indexed[len(images) :] += 1
        self.is_plain, self._inside = cache(self._is_plain), lru_cache(8 * BLOCK)(self._find_inside)
        self.picture = lru_cache(1)(self._picture)

    def image(self, entry: int) -> int:
        return int(self.images[entry])

    def is_inside(self, entry: int) -> bool:
        return entry >= self._whole_count

    def thumbnails(self, entries: Sequence[int]) -> Tensor:
        thumbnails = self._wholes(entries)
        for place in np.flatnonzero(np.array(entries) >= self._whole_count).tolist():
            thumbnails[place] = self._inside(entries[place])[1]
        return thumbnails

    def shown(self, entry: int) -> tuple[Image.Image, Tensor]:
        return Image.fromarray(self.thumbnails([entry])[0].numpy()).convert("RGB"), torch.eye(3)

    def _wholes(self, entries: Sequence[int]) -> Tensor:
        return self.gallery.fingerprints.thumbnails(self.gallery.rows[self.images[list(entries)]])

    def _find_inside(self, entry: int) -> tuple[Tensor, Tensor]:
        """Its frame and its thumbnail."""
        return next(insides(self._wholes([entry])))[1:]

    def _picture(self, entry: int) -> tuple[Image.Image, Tensor] | None:
        picture = self.gallery.picture(self.image(entry), FINE)
        return unpadded(picture, self._inside(entry)[0] if self.is_inside(entry) else torch.eye(3)) if picture else None

    def _is_plain(self, entry: int, whole: bool = False) -> bool:
        """Whether the border of the entry, or that of its whole image, has mostly one tone."""
        thumbnail = (self._wholes if whole else self.thumbnails)([entry])[0].float()
        return background_share(torch.cat([thumbnail[[0, -1]], thumbnail.T[[0, -1]]]), 12) >= _PLAIN_BORDER


class _Search:
    """Begins with the exact matches. Files in `second` with the same content are compared once."""

    def __init__(self, first: Gallery, second: Gallery, skip: Set[int] = frozenset()) -> None:
        self._first, self._second, self._skip, self._order = first, second, skip, second.rows.argsort(kind="stable")
        self.ours = _Entries(first, np.arange(len(first)))
        self.theirs = _Entries(second, np.sort(np.unique(second.rows, return_index=True)[1]))
        self._queries = self.ours.thumbnails(range(len(self.ours.images)))
        self.queries: list[int] = self._queries.flatten(1).any(1).nonzero()[:, 0].tolist()
        self.matches = {
            (ours, theirs): Match(ours, theirs, True)
            for ours, row in enumerate(second.fingerprints.rows_of(first.hashes).tolist())
            for theirs in self._places(row)
        }
        self._seen: set[tuple[int, int]] = set()
        self._crowd = cache(self._distance_to_crowd)

    def candidates(self, queries: list[int], views: Views, count: int, near: float, least: float) -> Iterator[Pair]:
        """The new pairs of entries whose thumbnails agree once they are aligned."""
        ours, theirs, thumbnails, pairs = self.ours, self.theirs, self._queries[queries], []
        lists: Iterator[np.ndarray] = repeat(np.arange(len(theirs.images)), len(queries))
        if len(theirs.images) > _EXHAUSTIVE and queries:
            listed = max(_LISTED * count, _LEAST_LISTED // len(queries))
            lists = shortlists(thumbnails, self._second.fingerprints.index, theirs.indexed, views, listed, near)
        tracked = track(lists, "Looking for copies", len(queries))
        for pair in nearest(thumbnails, theirs.thumbnails, tracked, views, count, near):
            key = queries[pair.query], pair.position
            if key not in self._seen and not self._is_sure(ours.image(key[0]), theirs.image(pair.position)):
                pairs.append(pair._replace(query=key[0]))
                self._seen.add(key)
        for pair in aligned(ours.thumbnails, theirs.thumbnails, track(pairs, "Comparing images"), views):
            is_inside = ours.is_inside(pair.query) or theirs.is_inside(pair.position)
            is_alike = pair.score >= (_ALIGNED_INSIDE if is_inside else least)
            if is_alike and (pair.score >= _ALIGNED_SILHOUETTE or not self._is_silhouette(pair)):
                yield pair

    def compare(self, pair: Pair) -> bool:
        """Open the two pictures, and add their match if they make one."""
        image, places = self.ours.image(pair.query), self._places(self._second.rows[self.theirs.images[pair.position]])
        if set(places) <= self._skip or self._is_sure(image, places[0]):
            return True
        ours, theirs = self.ours.picture(pair.query), self.theirs.picture(pair.position)
        is_opened = bool(ours and theirs)
        if not (ours and theirs):
            ours, theirs = self.ours.shown(pair.query), self.theirs.shown(pair.position)
        (part, in_part), (whole, in_whole) = (ours, theirs) if pair.query_is_part else (theirs, ours)
        pose = in_whole @ pair.pose @ in_part.inverse()
        if self._is_silhouette(pair, theirs[0]):
            scores = compare_silhouettes(part, whole, pose, self._crowd(pair.query))
        else:
            scores = compare(part, whole, pose)
        if scores:
            scores = scores._replace(sure=scores.sure and is_opened)
            self.matches |= {(image, each): Match(image, each, False, *scores) for each in places}
        return scores is not None

    def add_versions(self) -> None:
        """Files that DATA gives one origin are in doubt at least. They are sure if their middles agree too."""
        first, second = self._first, self._second
        related = same_origin(first.names, second.names, second.pairs)
        versions = Counter(filter(None, map(origin_of, second.names if related else ())))
        # An export makes as many versions of each photo. A stem with more than that is shared by several photos.
        usual = median(versions.values()) if len(versions) > 2 else 1
        for image, group in track(related.items(), "Comparing versions"):
            others = [each for each in group if each not in self._skip and not self._is_sure(image, each)]
            scores = dict(self._middles(image, others))
            is_one_photo = len(group) <= usual + 1 and sum(bool(origin_of(second.names[e])) for e in group) <= usual
            for place, other in enumerate(others):
                score, is_edited = scores.get(place, (0.0, False))
                sure = is_one_photo and is_edited and score >= _ALIGNED
                is_doubtful = len(group) <= _MOST_VERSIONS or score >= _ALIGNED
                if sure or (is_doubtful and (image, other) not in self.matches):
                    self.matches[image, other] = Match(image, other, False, score, 0.0, sure, by_origin=True)

    def _middles(self, image: int, others: Sequence[int]) -> Iterator[tuple[int, tuple[float, bool]]]:
        """For the nearest of `others`, the similarity to the image's middle, and whether it is cropped or tilted.

        Two frames of a fixed camera agree in their thumbnails too, but show the same view.
        """
        if others:
            middle, theirs = sampled(self._queries[None, [image]], _MIDDLE)[0], self._second[list(others)].thumbnails
            ours, read = (lambda at, each=each: each[list(at)] for each in (middle, theirs))
            pairs = nearest(middle, read, [np.arange(len(others))], TILTS, _MOST_VERSIONS, 0)
            for pair in aligned(ours, read, pairs, TILTS):
                yield pair.position, (pair.score, not is_same_view(pair.pose @ _MIDDLE.inverse(), 0.03))

    def _places(self, row: int) -> list[int]:
        """The positions in `second` that have this row's content."""
        start, end = self._second.rows.searchsorted([row, row + 1], sorter=self._order)
        return self._order[start:end].tolist()

    def _is_sure(self, ours: int, theirs: int) -> bool:
        return (ours, theirs) in self.matches and self.matches[ours, theirs].sure

    @cached_property
    def _features(self) -> Tensor:
        entries = range(len(self.theirs.images))
        blocks = (self.theirs.thumbnails(entries[start : start + BLOCK]) for start in entries[::BLOCK])
        return torch.cat([dct_features(each, _CROWD_DCT_SIZE) for each in blocks])

    def _distance_to_crowd(self, query: int) -> float:
        """To the fourth-nearest look-alike. Copies are left out, so that no number of them hides one."""
        if self.ours.is_inside(query):
            # The look-alikes of an inside may have none, so it is taken to stand in a crowd.
            return 0.0
        distances = 1 - self._features @ dct_features(self._queries[[query]], _CROWD_DCT_SIZE)[0]
        return torch.cat([distances[distances > _NEARER_THAN_CROWD], torch.ones(4)]).kthvalue(4).values.item()

    def _is_silhouette(self, pair: Pair, other: Image.Image | None = None) -> bool:
        """Whether one of the two stands on a plain ground, and one is too small to show more."""
        sides = (self.ours, pair.query), (self.theirs, pair.position)
        # A square object looks like a padded photo. It is one only if the other picture has no such ground.
        if not (any(side.is_plain(at) for side, at in sides) or all(side.is_plain(at, True) for side, at in sides)):
            return False
        ours = self.ours.picture(pair.query)
        return any(max(each.size) <= COARSE for each in (ours and ours[0], other) if each)
