"""What a verdict weighs about one model, and when a difference between models is more than chance."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unshortcut.auditing.unchanged import Likeness

# A figure as observed, then under each bootstrap resampling of the images. All models share the resamplings.
Resampled = list[float]

# How many references' worth of trust the assumed spread between seeds gets, beside the measured one.
ASSUMED_WEIGHT = 2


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
