"""The test of a suspicion: carry the cue onto images of other classes, and count the predictions that follow it."""

import torch
from torch import Tensor

from unshortcut.discovery.findings import SHOWN_IMAGES, Exhibit, Finding
from unshortcut.discovery.scene import Scene

TESTED_IMAGES = 160
MIN_STANDARD_ERRORS = 3.5


def run_experiment(scene: Scene, finding: Finding) -> None:
    """Fill in the finding's effect, status, evidence and exhibits."""
    trait, output = finding.trait, finding.output
    assert trait and finding.detect and finding.examples
    others = scene.unseen_first(lambda images: images[images.labels != output], TESTED_IMAGES)
    others = others[~finding.detect(others)] if len(others) else others
    if not len(others):
        return
    plain = scene.pictures(others)
    draws = torch.randint(2**30, (len(plain),), generator=scene.generator)
    versions = {"untouched": plain, "with_cue": trait.add(plain, draws), "with_control": trait.control(plain, draws)}
    predicted = {name: scene.predictions(pictures) for name, pictures in versions.items()}
    follows = {name: (each == output).float() for name, each in predicted.items()}
    # A control that drives predictions away from the class must not add to the effect.
    change = follows["with_cue"] - max(follows["untouched"], follows["with_control"], key=torch.sum)
    finding.effect = 100 * change.mean().item()
    is_clear = change.sum() >= MIN_STANDARD_ERRORS * change.norm()
    finding.is_confirmed = bool(is_clear) and finding.effect >= trait.least_effect
    finding.evidence["carried"] = {"count": len(plain)} | {name: _percent(each) for name, each in follows.items()}

    carriers = scene.pictures(finding.examples)
    before = scene.predictions(carriers)
    finding.exhibits = [Exhibit("Images that show it", carriers[:SHOWN_IMAGES], before[:SHOWN_IMAGES])]
    if (cleaned := trait.remove(carriers)) is not None:
        after = scene.predictions(cleaned)
        finding.evidence["removed"] = {"count": len(carriers), "before": _percent(before == output)}
        finding.evidence["removed"]["after"] = _percent(after == output)
        finding.exhibits.append(Exhibit("The same, with it taken away", cleaned[:SHOWN_IMAGES], after[:SHOWN_IMAGES]))
    titles = ("Images of other classes", "The same, with it added", "The same, with the control instead")
    # The first images, not the best: the sample is random, so the report shows the effect at its true rate.
    finding.exhibits += [
        Exhibit(title, pictures[:SHOWN_IMAGES].clamp(0, 1), predicted[name][:SHOWN_IMAGES])
        for title, (name, pictures) in zip(titles, versions.items(), strict=True)
    ]


def _percent(hits: Tensor) -> float:
    return round(100 * hits.float().mean().item(), 1)
