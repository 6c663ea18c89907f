"""Properties: facts about the files, or columns of DATA, that predict the label. The model may or may not use them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from unshortcut.datasets.cues import UNREAD
from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import CONCEPT_COLUMN, MAX_GUESSED_VALUES, RESERVED_COLUMNS
from unshortcut.datasets.masks import subject_columns
from unshortcut.discovery.facts import FILE_FACTS, FileFacts
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.separation import best_split, split_at

SCANNED_IMAGES = 1500
MIN_IMAGES = 4
MIN_SHARE = 0.5


class Rule(NamedTuple):
    words: str
    holds: Callable[[pd.Series], pd.Series]

    def hits(self, values: pd.Series) -> Tensor:
        return torch.tensor(self.holds(values).to_numpy(dtype=bool))


def find_properties(scene: Scene) -> Iterator[Finding]:
    """For each fact, the class that it tells best."""
    known = scene.train + scene.val
    sample = known.sample_evenly(known.labels, SCANNED_IMAGES, scene.generator)
    own = sample.table.drop(columns=[*RESERVED_COLUMNS, *subject_columns(sample.decoder.listing)], errors="ignore")
    own = own.drop(columns=[each for each in own if each.startswith(CONCEPT_COLUMN)])
    outputs, sizes = sample.labels.unique(return_counts=True)
    facts_of = FileFacts()
    facts = pd.DataFrame() if sample.decoder.listing.fetch_item else facts_of(sample)
    for table in (own, facts):
        for column in table:
            values = _as_numbers(table[column]) if table is own else table[column]
            told = [
                (rule, each)
                for each in outputs[sizes >= MIN_IMAGES].tolist()
                if (rule := _rule(values, sample.labels == each))
            ]
            if not told:
                continue
            # With two classes, the rarer side of a fact is the one worth naming.
            rule, output = max(told, key=lambda pair: _merit(pair[0].hits(values), sample.labels == pair[1]))
            hits, is_ours, name = rule.hits(values), sample.labels == output, scene.name(output)
            shares = (100 * hits[is_ours].float().mean().item(), 100 * hits[~is_ours].float().mean().item())
            subject = f"column {column}" if table is own else FILE_FACTS[column]
            description = (
                f"The {subject} is {rule.words} for {shares[0]:.0f}% of the images of {name} "
                f"and for {shares[1]:.0f}% of the others."
            )
            read = facts_of if table is facts else partial(_cells, as_numbers=values.dtype.kind == "f")
            detect = partial(_holds, rule, read, column)
            finding = Finding("property", output, name, description, column, shares, detect, sample[hits & is_ours])
            finding.is_column = table is own and values.dtype.kind != "f"
            finding.evidence = {"classes_told": len(told)} | ({"fact": column} if table is facts else {})
            yield finding


def _holds(rule: Rule, read: Callable[[Images], pd.DataFrame], column: str, images: Images) -> Tensor:
    return rule.hits(read(images)[column])


def _cells(images: Images, as_numbers: bool) -> pd.DataFrame:
    return images.table.apply(_numbers) if as_numbers else images.table


def _merit(hits: Tensor, is_ours: Tensor) -> float:
    return (hits[is_ours].float().mean() - 1.01 * hits[~is_ours].float().mean()).item()


def _numbers(values: pd.Series) -> pd.Series:
    return pd.to_numeric(values, errors="coerce").astype(float)


def _as_numbers(values: pd.Series) -> pd.Series:
    """A column of many numbers, such as an age, is cut at a threshold. Any other is taken value by value."""
    numbers = _numbers(values)
    return numbers if values.nunique() > MAX_GUESSED_VALUES and numbers.notna().mean() > 0.9 else values


def _rule(values: pd.Series, is_ours: Tensor) -> Rule | None:
    """The rule that suits half of the rows best, if it also holds on the other half."""
    is_fitted = torch.zeros_like(is_ours)
    for side in (is_ours, ~is_ours):
        is_fitted[side.nonzero()[::2, 0]] = True
    if min(is_ours.sum(), (~is_ours).sum()) < MIN_IMAGES:
        return None
    ours, theirs = (values[(side & is_fitted).numpy()].dropna() for side in (is_ours, ~is_ours))
    rules = [_equal_to(value) for value in ours.value_counts().index[:3] if value != UNREAD]
    if values.dtype.kind in "if" and len(ours) and len(theirs):
        for sign in (1, -1):
            inside, outside = (sign * torch.tensor(each.to_numpy(dtype=float)) for each in (ours, theirs))
            cut = best_split(inside, outside).threshold
            rules.append(_beyond(sign * cut, sign))
    if not rules:
        return None
    best = max(rules, key=lambda rule: _merit(rule.hits(values)[is_fitted], is_ours[is_fitted]))
    hits = best.hits(values)
    return (
        best
        if split_at(0.5, hits[is_ours & ~is_fitted], hits[~is_ours & ~is_fitted]).is_wider_than(MIN_SHARE)
        else None
    )


def _equal_to(value: object) -> Rule:
    return Rule(f"“{value}”" if isinstance(value, str) else f"{value:g}", lambda values: values == value)


def _beyond(cut: float, sign: int) -> Rule:
    return Rule(f"{'over' if sign > 0 else 'under'} {cut:,.6g}", lambda values: sign * values > sign * cut)
