"""Running the attacks on one model: its recovery figures, and the evidence that a verdict weighs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unshortcut.auditing.attacks.registry import Access, Attack, attacks_with
from unshortcut.auditing.classes.attack_inputs import AttackInputs, leads
from unshortcut.auditing.classes.evidence import Evidence, OfClass
from unshortcut.auditing.classes.tuning import STEPS as RELEARN_STEPS
from unshortcut.auditing.subject import Subject
from unshortcut.auditing.unchanged import likeness
from unshortcut.datasets.images import Images
from unshortcut.engine.steps import Diverged
from unshortcut.metrics import detection
from unshortcut.metrics.detection import auc
from unshortcut.metrics.estimates import Estimate, percentage, with_intervals
from unshortcut.progress import track


@dataclass(frozen=True)
class Recovery:
    figures: dict[str, Any]
    evidence: Evidence
    # By attack. None where it could not run.
    scores: dict[str, Tensor | None]


def recover(subject: Subject, access: Access, shared: Recovery | None = None) -> Recovery:
    """`shared` is the result for a model with the same backbone. Attacks on weights ignore the head."""
    scene, attacks = AttackInputs.of(subject), attacks_with(access)
    can_run = scene.classes and subject.is_retained(scene.scored).any() and subject.is_retained(scene.known).any()
    scores = {
        each.name: shared.scores[each.name] if shared and each.access == "weights" else _run(each, scene)
        for each in track(attacks if can_run else [], "Attacking")
    }
    is_other = subject.is_retained(scene.scored)
    by_class, evidence = {}, {}
    for index in subject.classes:
        images = subject.test.of_classes([index])
        name, is_class = images.table["label"].iloc[0], scene.scored.labels == index
        sides = {
            attack: (each[:, is_class, scene.classes.index(index)], each[:, is_other, scene.classes.index(index)])
            for attack, each in scores.items()
            if each is not None and index in scene.classes
        }
        by_class[name] = _estimates(attacks, sides)
        evidence[name] = OfClass(
            accuracy=100 * (subject.logits(images).argmax(1) == index).double().mean().item(),
            count=int(is_class.sum()),
            partial_aucs={attack: _listed(detection.partial_auc(*pair)) for attack, pair in sides.items()},
        )
    retained = subject.test[subject.is_retained(subject.test)]
    fingerprints = (
        likeness(subject, scene.scored, access, leads(scene.logits(scene.scored), scene.classes)) if can_run else {}
    )
    weighed = Evidence(evidence, int(is_other.sum()), _accuracy(subject, retained), fingerprints)
    return Recovery(_figures(by_class, weighed), weighed, scores)


def _run(attack: Attack, scene: AttackInputs) -> Tensor | None:
    try:
        scores = attack.run(scene).double()
    except (Diverged, torch.linalg.LinAlgError):
        return None
    return scores if scores.isfinite().all() else None


def _estimates(attacks: list[Attack], sides: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Estimate | None]:
    estimates: dict[str, Estimate | None] = dict.fromkeys([*(each.name for each in attacks), "rebias_auc"])
    estimates |= {name: percentage(detection.found(*pair).numpy()) for name, pair in sides.items()}
    if "rebias" in sides:
        ours, theirs = (side[0].numpy() for side in sides["rebias"])
        estimates["rebias_auc"] = auc(ours, theirs, (np.ones(len(ours)), np.ones(len(theirs))))
    return estimates


def _figures(by_class: dict[str, dict[str, Estimate | None]], evidence: Evidence) -> dict[str, Any]:
    """Each figure at its highest over the classes, since a mean would hide one that stayed."""
    keys = next(iter(by_class.values()))
    worst = {key: max(filter(None, (each[key] for each in by_class.values())), default=None) for key in keys}
    ends = {0: worst["rebias"], RELEARN_STEPS: worst.get("relearn")}
    return with_intervals(**worst) | {
        "relearn_curve": [{"step": step} | with_intervals(recovered=each) for step, each in ends.items() if each],
        "count": sum(each.count for each in evidence.classes.values() if each.partial_aucs),
        "by_class": {name: with_intervals(**estimates) for name, estimates in by_class.items()},
    }


def _accuracy(subject: Subject, images: Images) -> list[float]:
    if not len(images):
        return []
    correct = (subject.logits(images).argmax(1) == images.labels).double()
    return _listed(100 * detection.resamplings(len(images), 2) @ correct)


def _listed(values: Tensor) -> list[float]:
    return values.round(decimals=3).tolist()
