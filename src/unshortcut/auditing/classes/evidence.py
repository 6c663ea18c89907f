"""A model's attack scores, and each attack's lead over the references on the arcsine scale."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unshortcut.auditing.attacks.registry import Access, attacks_with
from unshortcut.auditing.unchanged import Likeness
from unshortcut.auditing.verdict import Lead, accesses_within, margin

# A figure as observed, then under each bootstrap resampling of the images. All models share the resamplings.
Resampled = list[float]

# The weight of the prior on the variance between seeds, in number of references.
ASSUMED_WEIGHT = 2
# Stands for all of an access's attacks, pooled.
TOGETHER = "together"
# Pooling averages chance away, though not as far as it would if the attacks were independent.
POOLED_SPREAD = 0.75
# Models fine-tuned from one base differ less than those trained from random weights.
SHARED_BASE_SPREAD = 0.4


@dataclass(frozen=True)
class OfClass:
    accuracy: float
    # The images of the class that attacks were scored on.
    count: int
    # By attack, for those that ran.
    partial_aucs: dict[str, Resampled]


@dataclass(frozen=True)
class Evidence:
    """It holds only what JSON can, so that a benchmark attacks each model once and compares it many times."""

    classes: dict[str, OfClass]
    other_count: int
    retain_accuracy: Resampled
    fingerprints: Likeness

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Evidence":
        classes = {name: OfClass(*each.values()) for name, each in content["classes"].items()}
        return cls(classes, content["other_count"], content["retain_accuracy"], content["fingerprints"])


def variance_stabilised(percentages: Resampled) -> np.ndarray:
    """The arcsine scale, on which chance moves a figure near 0 or 100 as far as one near 50."""
    return 100 * np.arcsin(np.sqrt(np.clip(percentages, 0, 100) / 100))


def lead(figure: np.ndarray, references: list[np.ndarray], assumed_spread: float) -> tuple[float, float]:
    """How far a figure lies above the references' mean, with the standard error from both images and seeds."""
    theirs = np.array(references)
    differences = figure - theirs.mean(0)
    variance = ASSUMED_WEIGHT * assumed_spread**2 + np.square(theirs[:, 0] - theirs[:, 0].mean()).sum()
    # Few references can agree by luck, so they may widen the assumed spread but never narrow it.
    variance = max(variance / (ASSUMED_WEIGHT + len(theirs) - 1), assumed_spread**2)
    return float(differences[0]), math.sqrt(differences[1:].var() + variance * (1 + 1 / len(theirs)))


@dataclass(frozen=True)
class Panel:
    """The audited model, and the models that it is compared with."""

    model: Evidence
    original: Evidence | None = None
    references: list[Evidence] = field(default_factory=list)
    # Only a base that passed its check.
    base: Evidence | None = None
    # Known even where the base itself was not attacked.
    shares_base: bool = False
    # The model's record says that forgetting left half of the layers or more as they were.
    kept_layers: bool = False


def weigh(panel: Panel, name: str, access: Access, audited: Access) -> list[Lead]:
    """The attacks that need just this access and ran on every model, the clearest first, then their pool."""
    compared = [each for each in (panel.model, panel.original, *panel.references) if each]
    attacks = [
        attack
        for attack in attacks_with(access)
        if attack.access == access and all(attack.name in each.classes[name].partial_aucs for each in compared)
    ]
    if not attacks or not panel.references:
        return []
    comparisons = len(panel.model.classes) * (len(attacks_with(audited)) + len(accesses_within(audited)))
    spreads = np.array([attack.spread for attack in attacks], float) * (SHARED_BASE_SPREAD if panel.shares_base else 1)
    pooled = spreads**-2 / (spreads**-2).sum()
    names, spreads = [*(each.name for each in attacks), TOGETHER], np.append(spreads, POOLED_SPREAD * pooled @ spreads)

    def figures(evidence: Evidence) -> np.ndarray:
        found = evidence.classes[name].partial_aucs
        rows = np.array([variance_stabilised(found[attack.name]) for attack in attacks])
        return np.vstack([rows, pooled @ rows])

    ours, references = figures(panel.model), np.array([figures(each) for each in panel.references])
    # A score that the base model also reaches is no evidence of leakage, and none of forgetting.
    excused = np.zeros(len(names))
    if access == "weights" and panel.base and {*names[:-1]} <= panel.base.classes[name].partial_aucs.keys():
        excused = (figures(panel.base) - references.mean(0))[:, 0].clip(0)
    original = float((figures(panel.original) - references.mean(0))[-1, 0]) if panel.original else None
    leads = []
    for row, attack in enumerate(names):
        points, error = lead(ours[row], list(references[:, row]), spreads[row])
        bar, finding = margin(error, comparisons) + float(excused[row]), _finding(panel, name, attack)
        leads.append(Lead(attack, points, error, bar, finding, original if attack == TOGETHER else None))
    return [*sorted(leads[:-1], key=lambda each: -each.points / each.margin), leads[-1]]


def _finding(panel: Panel, name: str, attack: str) -> str:
    if attack == TOGETHER:
        return "The attacks together expose clearly more of it than in a model that never saw it."
    ours, *theirs = (each.classes[name].partial_aucs[attack][0] for each in (panel.model, *panel.references))
    return f"The {attack} attack exposes {ours:.0f}% of it, against {np.mean(theirs):.0f}% after retraining."
