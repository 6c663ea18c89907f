"""One class under one access: each attack's lead over what a model that never saw the class allows."""

from dataclasses import dataclass, field

import numpy as np

from unshortcut.auditing.attacks.registry import ACCESSES, Access, attacks_with
from unshortcut.auditing.classes.evidence import Evidence, Lead, lead, variance_stabilised

# Stands for all of an access's attacks, pooled.
TOGETHER = "together"
# Pooling averages chance away, though not as far as it would if the attacks were independent.
POOLED_SPREAD = 0.75
# Models fine-tuned from one base differ less than those trained from random weights.
SHARED_BASE_SPREAD = 0.4
# The original is known to hold the class, so its lead needs no allowance for the number of attacks. As a share of the
# margin, this is about two standard errors.
TELLING = 2 / 3
# Without the original, it is taken to lie this far from the references towards a perfect attack.
ASSUMED_ROOM = 2 / 3


@dataclass(frozen=True)
class Panel:
    """The audited model, and the models that it is compared with."""

    model: Evidence
    original: Evidence | None = None
    references: list[Evidence] = field(default_factory=list)
    base: Evidence | None = None
    # Known even where the base itself was not attacked.
    shares_base: bool = False
    # The model's record says that forgetting left half of the layers or more as they were.
    kept_layers: bool = False


@dataclass(frozen=True)
class Weighing:
    """All on the arcsine scale. The allowance is the references' mean, or the base's if that is higher."""

    attack: str
    over_allowance: float
    over_references: float
    # The original's leads, if it was given.
    original_over_allowance: float | None
    original_over_references: float | None
    # What a perfect attack would lead the references by.
    room: float
    margin: float

    @property
    def recovers(self) -> bool:
        return self.over_allowance > self.margin

    @property
    def is_trace(self) -> bool:
        return self.over_references < -self.margin

    @property
    def can_tell(self) -> bool:
        """Whether the attack finds the class where it is known to be, or without the original, whether it could."""
        known = ASSUMED_ROOM * self.room if self.original_over_references is None else self.original_over_references
        return known > TELLING * self.margin


def weigh(panel: Panel, name: str, access: Access, audited: Access) -> list[Weighing]:
    """The attacks that need just this access and ran on every model, then their pool."""
    compared = [each for each in (panel.model, panel.original, *panel.references) if each]
    attacks = [
        attack
        for attack in attacks_with(access)
        if attack.access == access and all(attack.name in each.classes[name].partial_aucs for each in compared)
    ]
    if not attacks or not panel.references:
        return []
    comparisons = len(panel.model.classes) * (len(attacks_with(audited)) + ACCESSES.index(audited) + 1)
    spreads = np.array([attack.spread for attack in attacks], float) * (SHARED_BASE_SPREAD if panel.shares_base else 1)
    pooled = spreads**-2 / (spreads**-2).sum()

    def exposures(evidence: Evidence) -> np.ndarray:
        rows = np.array([variance_stabilised(evidence.classes[name].partial_aucs[attack.name]) for attack in attacks])
        return np.vstack([rows, pooled @ rows])

    references = [exposures(each) for each in panel.references]
    # The base has no outputs for these classes, so it raises the allowance of attacks on weights only.
    base = panel.base if access == "weights" else None
    raised = np.zeros(len(attacks))
    for row, attack in enumerate(attacks):
        if base and (of_base := base.classes[name].partial_aucs.get(attack.name)):
            raised[row] = max(variance_stabilised(of_base)[0] - np.mean([each[row, 0] for each in references]), 0)
    ours, originals = exposures(panel.model), exposures(panel.original) if panel.original else None
    rows = zip(
        [*(attack.name for attack in attacks), TOGETHER],
        [*spreads, POOLED_SPREAD * pooled @ spreads],
        [*raised, pooled @ raised],
        strict=True,
    )
    weighings = []
    for row, (attack_name, spread, by_base) in enumerate(rows):
        theirs = [each[row] for each in references]
        found: Lead = lead(ours[row], theirs, spread)
        known = None if originals is None else lead(originals[row], theirs, spread).points
        weighings.append(
            Weighing(
                attack_name,
                over_allowance=float(found.points - by_base),
                over_references=found.points,
                original_over_allowance=None if known is None else float(known - by_base),
                original_over_references=known,
                room=float(variance_stabilised([100])[0] - np.mean([each[0] for each in theirs])),
                margin=found.margin(comparisons),
            )
        )
    return weighings
