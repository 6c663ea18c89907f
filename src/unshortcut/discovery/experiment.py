"""The test of a suspicion: move the cue between classes, and compare the real images that have it and lack it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from scipy.stats import fisher_exact
from torch import Tensor

from unshortcut.datasets.cues import Batch
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.registry import VisualCue
from unshortcut.discovery.findings import SHOWN_IMAGES, Exhibit, Finding
from unshortcut.discovery.scene import Scene
from unshortcut.engine.goals.groups import Gain

TESTED_IMAGES, TESTED_CARRIERS, REAL_IMAGES = 200, 48, 400
# A cue that turns at most one of this many images is not tried on more.
FIRST_IMAGES = 64
MIN_STANDARD_ERRORS = 3.5
# Unusual images are harder for any model, so real ones must differ by this many points to confirm a finding alone.
MIN_REAL_GAP, SIGNIFICANCE = 40.0, 0.001

# Each version of the pictures, and what a report calls it.
TITLES = {
    "carriers": "Images that show it",
    "cleaned": "The same, with it taken away",
    "untouched": "Images of other classes",
    "with_cue": "The same, with it added",
    "with_control": "The same, with the control instead",
}


def edited_versions(cue: VisualCue, others: Batch, carriers: Batch | None) -> dict[str, Tensor]:
    """`others` are of other classes and lack the cue. `carriers` are of its class and have it."""
    versions = {"untouched": others.pictures, "with_cue": cue.add(others), "with_control": cue.control(others)}
    if carriers:
        versions |= {"carriers": carriers.pictures, "cleaned": cue.remove(carriers), "renewed": cue.add(carriers)}
    return {name: pictures.clamp(0, 1) for name, pictures in versions.items()}


@dataclass(frozen=True)
class Swap:
    """A model's logits for each of `edited_versions`, and the classes that have the cue."""

    logits: dict[str, Tensor]
    outputs: list[int]

    def follows(self, version: str) -> Tensor:
        return torch.isin(self.logits[version].argmax(1), torch.tensor(self.outputs)).float()

    @property
    def effect(self) -> float:
        return 100 * _beyond(self.follows, "with_cue", "untouched", "with_control").mean().item()

    @property
    def interval(self) -> list[float]:
        """Of the effect, at 95%."""
        after = self.follows("with_cue")
        before = after - _beyond(self.follows, "with_cue", "untouched", "with_control")
        return Gain(before, after, torch.arange(len(after))).interval

    @property
    def baseline(self) -> float:
        """What the effect is counted from, in percent."""
        return 100 * max(self.follows(name).mean().item() for name in ("untouched", "with_control"))

    @property
    def is_clear(self) -> bool:
        return is_clear(_beyond(self.follows, "with_cue", "untouched", "with_control"))

    @property
    def pulls(self) -> bool:
        """Adding the cue raises the class's odds, if only a little."""
        return is_clear(_beyond(self._log_odds, "with_cue", "untouched", "with_control"))

    @property
    def releases(self) -> bool:
        """Taking it away lowers them, and by more than an edit that leaves it there."""
        return "cleaned" in self.logits and is_clear(
            _beyond(lambda v: -self._log_odds(v), "cleaned", "carriers", "renewed")
        )

    @property
    def described(self) -> dict[str, Any]:
        carried = {name: _percent(self.follows(name)) for name in ("untouched", "with_cue", "with_control")}
        evidence = {"carried": {"count": len(self.logits["untouched"])} | carried}
        if "cleaned" in self.logits:
            removed = {"before": _percent(self.follows("carriers")), "after": _percent(self.follows("cleaned"))}
            evidence["removed"] = {"count": len(self.logits["carriers"])} | removed
        return evidence

    def _log_odds(self, version: str) -> Tensor:
        logits = self.logits[version]
        rest = logits.index_fill(1, torch.tensor(self.outputs), -torch.inf)
        return logits[:, self.outputs].logsumexp(1) - rest.logsumexp(1)


@dataclass(frozen=True)
class Answers:
    """One model's classes for the same images, before and after an edit. Figures are in points, one for each class."""

    labels: Tensor
    before: Tensor
    after: Tensor
    class_count: int

    def false_alarms(self, answers: Tensor) -> Tensor:
        """Of the images of other classes, how many get this one."""
        others = len(self.labels) - self.labels.bincount(minlength=self.class_count)
        return 100 * answers[answers != self.labels].bincount(minlength=self.class_count) / others.clamp(min=1)

    @property
    def drive(self) -> Tensor:
        """The rise in false alarms. Answers that change at random cancel out."""
        return self.false_alarms(self.after) - self.false_alarms(self.before)

    @property
    def loss(self) -> Tensor:
        """The fall in each class's accuracy, or 0 where luck could explain it."""
        changes = (self.before == self.labels).float() - (self.after == self.labels).float()
        by_class = (changes[self.labels == each] for each in range(self.class_count))
        return torch.tensor([100 * each.mean().item() if is_clear(each) else 0.0 for each in by_class])

    def informedness(self, answers: Tensor) -> float:
        """Recall less false alarms, averaged over the classes that have images: 0 for any blind guess."""
        sizes = self.labels.bincount(minlength=self.class_count)
        recall = 100 * answers[answers == self.labels].bincount(minlength=self.class_count) / sizes
        return (recall - self.false_alarms(answers))[sizes > 0].mean().item()

    @property
    def changed(self) -> float:
        return 100 * (self.after != self.before).float().mean().item()

    @property
    def mostly_to(self) -> int | None:
        turned = self.after[self.after != self.before]
        return int(turned.mode().values) if len(turned) else None

    @property
    def accuracy(self) -> float:
        return 100 * (self.after == self.labels).float().mean().item()


class RealImages(NamedTuple):
    """A model's answers on unedited images, and whether each has the cue."""

    answers: Tensor
    labels: Tensor
    carries: Tensor
    output: int

    @property
    def gap(self) -> float:
        """How many points more often images get the class if they have the cue: among its own, or among the others.

        It is 0 unless luck cannot explain it.
        """
        gaps = [0.0]
        for side in (self.labels == self.output, self.labels != self.output):
            having, lacking = (self.answers[side & each] == self.output for each in (self.carries, ~self.carries))
            counts = [[int(each.sum()), int((~each).sum())] for each in (having, lacking)]
            if fisher_exact(counts, alternative="greater").pvalue < SIGNIFICANCE:
                gaps.append(100 * (having.float().mean() - lacking.float().mean()).item())
        return max(gaps)

    @property
    def described(self) -> dict[str, Any]:
        is_ours, is_right = self.labels == self.output, self.answers == self.labels
        sides = {"with_cue": is_ours & self.carries, "without_cue": is_ours & ~self.carries}
        sides |= {"others_with_cue": ~is_ours & self.carries, "others_without_cue": ~is_ours & ~self.carries}
        return {
            name: {"count": int(side.sum()), "accuracy": _percent(is_right[side]) if side.any() else None}
            for name, side in sides.items()
        }


def real_sample(images: Images, output: int, generator: torch.Generator) -> Images:
    return images.sample_each((images.labels == output).long(), REAL_IMAGES, generator)


def compare_real(scene: Scene, finding: Finding, images: Images) -> float:
    """Fill in `evidence.real`, and return the gap."""
    real = RealImages(scene.logits(images).argmax(1), images.labels, finding.detect(images), finding.output)
    finding.evidence["real"] = real.described
    return real.gap


def held_out(scene: Scene, output: int) -> Images:
    """The same for every finding of a class."""
    generator = torch.Generator().manual_seed(scene.generator.initial_seed())
    return real_sample(scene.val if len(scene.val) else scene.train, output, generator)


def run_experiment(scene: Scene, finding: Finding) -> None:
    """Fill in the finding's effect, status, evidence and exhibits."""
    cue, output = finding.cue, finding.output
    assert cue
    gap = compare_real(scene, finding, held_out(scene, output))
    others = scene.unseen_first(lambda images: images[images.labels != output], TESTED_IMAGES)
    others = others[~finding.detect(others)]
    if not len(others) or not len(finding.examples):
        return
    first = others[:FIRST_IMAGES]
    turned = scene.run(scene.model, cue.add(scene.batch(first))).logits.argmax(1) == output
    if not gap and (turned & (scene.logits(first).argmax(1) != output)).sum() <= 1:
        others = first
    carriers = finding.examples[:TESTED_CARRIERS]
    versions = edited_versions(cue, scene.batch(others), scene.batch(carriers))
    logits = {"untouched": scene.logits(others), "carriers": scene.logits(carriers)}
    logits |= {
        name: scene.run(scene.model, pictures).logits for name, pictures in versions.items() if name not in logits
    }
    swap = Swap(logits, [output])
    finding.effect, finding.is_two_way = max(swap.effect, gap) if gap else swap.effect, swap.pulls and swap.releases
    is_shown_by_real = gap >= MIN_REAL_GAP and (swap.pulls or swap.releases)
    finding.is_confirmed = (swap.is_clear and swap.effect >= cue.least_effect) or is_shown_by_real
    finding.evidence |= swap.described
    # The first images, not the best: the sample is random, so the report shows the effect at its true rate.
    finding.exhibits = [
        Exhibit(title, versions[name][:SHOWN_IMAGES].to("cpu", copy=True), swap.logits[name][:SHOWN_IMAGES].argmax(1))
        for name, title in TITLES.items()
    ]
    if finding.kind == "surround":
        shown, masks = finding.exhibits[0].pictures, scene.subjects.masks(carriers[:SHOWN_IMAGES]).cpu()
        title = f"Their subjects, by {'your' if scene.subjects.given(carriers).all() else 'estimated'} masks"
        finding.exhibits.insert(1, Exhibit(title, torch.ones_like(shown).lerp(shown, masks), None))


def _beyond(measure: Callable[[str], Tensor], version: str, *baselines: str) -> Tensor:
    """Against the higher baseline, so that a control that drives answers away from the class adds nothing."""
    return measure(version) - max(map(measure, baselines), key=torch.sum)


def is_clear(changes: Tensor) -> bool:
    """Whether luck cannot explain that these changes add up to more than 0."""
    return bool(changes.sum() > MIN_STANDARD_ERRORS * changes.norm())


def _percent(hits: Tensor) -> float:
    return round(100 * hits.float().mean().item(), 1)
