"""Evidence that needs no attack: a part of the model still computes what the original's did."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unshortcut.auditing.attacks.registry import Access
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.images import Images
from unshortcut.numerics.linear_models import standardised

# By tap: the normalised Gram matrix of a few images. Rescaling or reordering units leaves it as it is.
Likeness = dict[str, list[float]]

IMAGES = 24
# Layers count as unchanged if they are this much closer to the original than any retrained model's are.
UNCHANGED_RATIO = 0.15
# The default for that distance without a retrained model. Below SAME, a distance is rounding error.
DEFAULT_DISTANCE, SAME = 0.05, 1e-3
# An earlier tap holds little of any one class.
_PARTS = {"features": "All of its layers", "late": "Three quarters of its layers", "middle": "Half of its layers"}


def likeness(subject: Subject, images: Images, access: Access, outputs: Tensor | None = None) -> Likeness:
    """`outputs` are the images' scores for the classes that were removed."""
    views = {} if outputs is None else {"outputs": outputs}
    views |= subject.readings(images, *_PARTS) if access == "weights" else {}
    picked = torch.randperm(len(images), generator=subject.generator())[:IMAGES]
    rows, columns = torch.triu_indices(len(picked), len(picked), 1)
    scaled = {tap: standardised(values)[picked] for tap, values in views.items()}
    grams = {tap: (each @ each.T)[rows, columns] for tap, each in scaled.items()}
    return {tap: (each / each.norm()).round(decimals=6).tolist() for tap, each in grams.items() if each.norm() > 0}


def distance(ours: Likeness, theirs: Likeness, tap: str) -> float:
    """From 0, where the two models' layers up to this tap compute the same, to 2."""
    return math.dist(ours[tap], theirs[tap]) if ours.get(tap) and theirs.get(tap) else math.inf


def unchanged(
    model: Likeness, original: Likeness, references: Sequence[Likeness], access: Access, *, exactly: bool = False
) -> str | None:
    """`references` never saw the removed data. Layers that they share with the original, if frozen, are skipped."""
    for tap in _PARTS if access == "weights" else ["outputs"]:
        yardstick = min((distance(each, original, tap) for each in references), default=DEFAULT_DISTANCE)
        # One output ranks images alike in many honest models, so only an exact match counts there.
        limit = SAME if exactly or tap == "outputs" else UNCHANGED_RATIO * min(yardstick, 2)
        if yardstick > SAME and distance(model, original, tap) < limit:
            if tap == "outputs":
                return "Its output ranks images exactly as the original's does, so it was only lowered."
            return f"{_PARTS[tap]} still compute what the original's do."
    return None
