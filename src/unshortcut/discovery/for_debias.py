"""Cues for `debias`: those that were discovered, and those behind DATA's own attributes."""

from collections.abc import Iterator, Sequence

import pandas as pd
import torch

from unshortcut.datasets.cues import ABSENT, PRESENT, Cue
from unshortcut.datasets.filters import matching
from unshortcut.datasets.groups import most_telling_group
from unshortcut.discovery.cues.marks import Mark
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import find_around, find_between
from unshortcut.engine.goals.validation import ENOUGH_IMAGES

MAX_VALUES = 10


def as_cue(scene: Scene, finding: Finding, conditions: dict[str, str], without: dict[str, str] | None) -> Cue:
    trait = finding.trait
    assert trait and scene.scale and finding.examples
    example = scene.pictures(finding.examples[:1])
    can_erase = trait.remove(example) is not None
    is_faithful = trait.kind != "surround"
    place = (1.0, True)
    if isinstance(trait, Mark):
        place = (int(trait.shape.sum()) / example[0, 0].numel(), not trait.moves)
    without = without if can_erase else None
    return Cue(conditions, trait.words, *place, trait, scene.scale, can_erase, is_faithful, without)


def discovered_cues(scene: Scene, findings: Sequence[Finding]) -> list[Cue]:
    return [as_cue(scene, each, {each.column: PRESENT}, {each.column: ABSENT}) for each in findings]


def cues_behind(scene: Scene, columns: Sequence[str], named: dict[str, str]) -> Iterator[Cue]:
    """Look behind each attribute's values, or behind the rows that `named` picks."""
    if scene.scale is None:
        return
    if named and not columns:
        yield from _behind(scene, named, None)
    for column in columns:
        values = list(scene.train.table[column].value_counts().index)
        first = named.get(column) or most_telling_group(scene.train, [column])[column]
        if set(values) == {PRESENT, ABSENT}:
            first = PRESENT
        cues: list[Cue] = []
        for value in list(dict.fromkeys([first, *values]))[:MAX_VALUES]:
            # Of two values, the second is only the lack of the first.
            if len(values) > 2 or not cues:
                cues += _behind(scene, {column: value}, _opposite(column, value, values))
        yield from cues or _around(scene, column)


def _opposite(column: str, value: str, values: Sequence[str]) -> dict[str, str] | None:
    return {column: next(each for each in values if each != value)} if len(values) == 2 else None


def _behind(scene: Scene, conditions: dict[str, str], without: dict[str, str] | None) -> list[Cue]:
    carries = torch.tensor(matching(scene.train.table, conditions))
    if not carries.any():
        return []
    ours, theirs = scene.train[carries], scene.train[~carries]
    # Against images of the same classes, what the classes themselves look like cancels out.
    alike = theirs.of_classes((ours.labels.bincount() >= 0.1 * len(ours)).nonzero()[:, 0].tolist())
    findings = find_between(
        scene, ours, alike if len(alike) >= ENOUGH_IMAGES else theirs, _class_behind(scene, carries)
    )
    # Only an exact mark is surely what the column means. Anything vaguer must show that the model follows it.
    return [
        as_cue(scene, each, conditions, without)
        for each in findings
        if each.is_confirmed or (isinstance(each.trait, Mark) and each.examples)
    ][:1]


def _around(scene: Scene, column: str) -> list[Cue]:
    """Swapped surroundings serve only to judge by, so they are sought only where validation needs copies."""
    codes, values = pd.factorize(scene.train.table[column])
    counts = pd.crosstab(scene.val.labels.numpy(), scene.val.table[column].to_numpy())
    if len(values) > MAX_VALUES or (counts.shape[1] >= len(values) and counts.min(axis=None) >= ENOUGH_IMAGES):
        return []
    targets = torch.tensor(codes)
    cues: list[Cue] = []
    for code, finding in find_around(scene, targets, lambda code: _class_behind(scene, targets == code)):
        if finding.is_confirmed and (len(values) > 2 or not cues):
            cues.append(as_cue(scene, finding, {column: values[code]}, _opposite(column, values[code], values)))
    return cues


def _class_behind(scene: Scene, carries: torch.Tensor) -> int:
    """The class with the largest share of such rows."""
    labels = scene.train.labels
    return int((labels.bincount(carries.double()) / labels.bincount().clamp(min=1)).argmax())
