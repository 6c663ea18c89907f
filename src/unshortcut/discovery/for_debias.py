"""Cues for `debias`: those that were discovered, and those behind DATA's own attributes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pandas as pd
import torch

from unshortcut.datasets.cues import ABSENT, PRESENT, Cue
from unshortcut.datasets.filters import matching
from unshortcut.datasets.groups import most_telling_group
from unshortcut.discovery.conclusions import ALIKE, correlation
from unshortcut.discovery.cues.marks import Mark
from unshortcut.discovery.cues.registry import CUE_KINDS, CueKind
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import FEATURED_IMAGES, find_between, sides_of
from unshortcut.engine.goals.validation import ENOUGH_IMAGES

MAX_VALUES = 10


def as_cues(scene: Scene, findings: Sequence[Finding], conditions: dict[str, str]) -> list[Cue]:
    return [
        Cue(
            conditions,
            each.cue_kind.name,
            each.cue.words,
            each.cue,
            scene.scale,
            each.is_two_way,
            each.cue_kind.is_exact,
            each.cue_kind.is_required,
        )
        for each in findings
        if each.cue and each.cue_kind and scene.scale
    ]


def column_for(scene: Scene, finding: Finding, columns: Sequence[str]) -> dict[str, str] | None:
    """The value of one of DATA's own columns that picks the same images as the finding."""
    sample = scene.train.sample_evenly(scene.train.labels, FEATURED_IMAGES, scene.generator)
    choices = [{column: value} for column in columns for value in sample.table[column].unique()]
    return next(
        (
            each
            for each in choices
            if correlation(finding.detect(sample), torch.tensor(matching(sample.table, each))) >= ALIKE
        ),
        None,
    )


def stored_cues(scene: Scene, finding: dict[str, Any], kinds: Collection[CueKind]) -> list[Cue]:
    """Learn a stored finding's cues again from its column, which the user may have corrected."""
    conditions = {finding["column"]: PRESENT}
    carries = torch.tensor(matching(scene.train.table, conditions))
    if scene.scale is None or not carries.any() or carries.all():
        return []
    sides = sides_of(scene, scene.train, carries, is_known=True)
    return as_cues(scene, find_between(sides, _class_behind(scene, carries), kinds), conditions)


def cues_behind(scene: Scene, columns: Sequence[str], named: dict[str, str]) -> Iterator[Cue]:
    """Look behind each attribute's values, or behind the rows that `named` picks."""
    if scene.scale is None:
        return
    exact = [kind for kind in CUE_KINDS.values() if kind.is_exact]
    if named and not columns:
        yield from _behind(scene, named, exact)
    for column in columns:
        values = list(scene.train.table[column].value_counts().index)
        first = named.get(column) or most_telling_group(scene.train.table, [column])[column]
        first = PRESENT if set(values) == {PRESENT, ABSENT} else first
        # Rough copies are worth their time only where real images are too few to learn from and to judge by.
        counts = pd.crosstab(scene.val.labels.numpy(), scene.val.table[column].to_numpy())
        has_enough = counts.shape[1] >= len(values) and counts.min(axis=None) >= ENOUGH_IMAGES
        cues: list[Cue] = []
        for kinds in (exact, [] if has_enough else [kind for kind in CUE_KINDS.values() if not kind.is_exact]):
            for value in [] if cues or not kinds else list(dict.fromkeys([first, *values]))[:MAX_VALUES]:
                # Of two values, the second is only the lack of the first.
                if len(values) > 2 or not cues:
                    cues += _behind(scene, {column: value}, kinds)
        yield from cues


def _behind(scene: Scene, conditions: dict[str, str], kinds: Collection[CueKind]) -> list[Cue]:
    train, carries = scene.train, torch.tensor(matching(scene.train.table, conditions))
    if not carries.any():
        return []
    # Against images of the same classes, what the classes themselves look like cancels out.
    is_alike = train.has(*(train.labels[carries].bincount() >= 0.1 * carries.sum()).nonzero()[:, 0].tolist())
    kept = carries | is_alike if (is_alike & ~carries).sum() >= ENOUGH_IMAGES else torch.ones_like(carries)
    findings = find_between(sides_of(scene, train[kept], carries[kept]), _class_behind(scene, carries), kinds)
    # Only a mark is surely what the column means. Anything vaguer must show that the model follows it.
    sure = [each for each in findings if each.is_confirmed or (isinstance(each.cue, Mark) and len(each.examples))]
    return as_cues(scene, sure, conditions)


def _class_behind(scene: Scene, carries: torch.Tensor) -> int:
    """The class with the largest share of such rows."""
    labels = scene.train.labels
    return int((labels.bincount(carries.double()) / labels.bincount().clamp(min=1)).argmax())
