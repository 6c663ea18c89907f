"""The verdict on removed images, from the membership attacks' results."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from unshortcut.auditing.attacks.registry import Access
from unshortcut.auditing.verdict import (
    ONE_SIDED,
    Findings,
    Lead,
    Verdict,
    accesses_within,
    damage,
    judge,
    margin,
    summary,
)
from unshortcut.metrics.estimates import Estimate

# To pass, the AUC must be shown to lie this near to 0.5.
TOLERANCE = 0.1
# Train and test images always differ a little, so an AUC this near to 0.5 is never evidence of a leak.
MIN_MARGIN = 0.05
# The AUC both ways, the spread and the tail, before and after healing.
COMPARISONS = 8
MIN_IMAGES, MIN_TO_EXPOSE = 20, 10
# Too many images stand out when they are this share of all, and chance is this unlikely to explain them.
TAIL_SHARE, TAIL_CHANCE = 0.05, 0.001


@dataclass(frozen=True)
class MembershipResult:
    auc: Estimate
    # The AUC of the scores' sizes. It is high when some images lie above the references and others below.
    spread_auc: float
    tpr_at_1: float
    tpr_at_1_below: float
    exposed_count: int
    tail_chance: float

    def figures(self) -> dict[str, Any]:
        shown = ("spread_auc", "tpr_at_1", "tpr_at_1_below", "exposed_count")
        area, *interval = (round(each, 3) for each in self.auc)
        return {"auc": area, "auc_interval": interval} | {key: getattr(self, key) for key in shown}


@dataclass(frozen=True)
class ImageEvidence:
    count: int
    # The standard error of an AUC under chance.
    error: float
    access: Access
    # The model answers as the original does, or as a reference does, to rounding.
    is_original: bool = False
    is_reference: bool = False
    unchanged_layers: str | None = None
    now: MembershipResult | None = None
    healed: MembershipResult | None = None
    original: MembershipResult | None = None
    accuracy: float | None = None
    reference_accuracy: float | None = None
    accuracy_error: float = 0.0

    @property
    def allowance(self) -> float:
        return min(max(MIN_MARGIN, margin(self.error, COMPARISONS)), 0.5)

    def figures(self) -> dict[str, Any]:
        now = self.now.figures() if self.now else {"auc": None, "tpr_at_1": None}
        others = {
            "healed": self.healed and self.healed.figures(),
            "original": self.original and self.original.figures(),
        }
        accuracies = {"accuracy": self.accuracy, "reference_accuracy": self.reference_accuracy}
        return {"count": self.count, **now, "allowance": self.allowance, "tolerance": TOLERANCE, **others, **accuracies}


def verdict_on(evidence: ImageEvidence, proof: Verdict | None, obstacle: str | None) -> dict[str, Any]:
    """audit.json's `verdict`, `reason`, `access` and `reasons`."""
    lost, ours, theirs = None, evidence.accuracy, evidence.reference_accuracy
    if ours is not None and theirs is not None:
        lost = damage("test images", ours, theirs, evidence.accuracy_error, "retrained")
    same = evidence.is_original and evidence.count >= MIN_IMAGES and not evidence.is_reference
    as_original = "The model answers exactly as the original does, so nothing was removed." if same else None
    obstacle = obstacle or _too_few(evidence)
    found = {"outputs": Findings(None, proof, as_original, _leads(evidence, evidence.now, "The model"), lost, obstacle)}
    if evidence.now and not evidence.healed:
        obstacle = obstacle or "The attack that fine-tunes the model could not run."
    healed = _leads(evidence, evidence.healed, "After a short fine-tune on other images, the model")
    found["weights"] = Findings(None, proof, evidence.unchanged_layers, healed, lost, obstacle)
    return summary({access: judge(found[access]) for access in accesses_within(evidence.access)})


def _too_few(evidence: ImageEvidence) -> str | None:
    is_precise = evidence.is_reference or ONE_SIDED * evidence.error < TOLERANCE
    if evidence.count >= MIN_IMAGES and is_precise:
        return None
    return (
        "There are too few images for an attack to rule out a leak: that takes about 100, and several times as many "
        f"unseen ones of their classes. {evidence.count:,} could be tested."
    )


def _leads(evidence: ImageEvidence, attack: MembershipResult | None, model: str) -> list[Lead]:
    if not attack or evidence.count < MIN_TO_EXPOSE:
        return []
    area, error, allowance = attack.auc.value, evidence.error, evidence.allowance
    shifted = (
        f"{model} is {'more' if area > 0.5 else 'less'} sure of these images than one that never saw them, "
        f"which gives them away: the AUC is {area:.2f}, where guessing gives 0.50."
    )
    scattered = (
        f"{model} answers on these images further from one that never saw them than chance explains: "
        f"{attack.exposed_count} of {evidence.count:,} stand out."
    )
    original = abs(evidence.original.auc.value - 0.5) if evidence.original else None
    # Equal answers leave nothing to estimate.
    tolerance = math.inf if evidence.is_reference else TOLERANCE
    tail = _standard_errors(attack.tail_chance) if attack.exposed_count > TAIL_SHARE * evidence.count else 0.0
    return [
        Lead("auc", abs(area - 0.5), error, allowance, shifted, original, tolerance),
        Lead("spread", attack.spread_auc - 0.5, error, allowance + MIN_MARGIN, scattered),
        Lead("tail", tail, 1.0, _standard_errors(TAIL_CHANCE), scattered),
    ]


def _standard_errors(chance: float) -> float:
    return -NormalDist().inv_cdf(min(max(chance, 1e-300), 0.5))
