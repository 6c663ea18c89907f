"""For each class, the concepts that move the model most. Which of them are shortcuts, only the user can say."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.caveats import Notes
from unshortcut.datasets.images import Images
from unshortcut.datasets.listing import CONCEPT_COLUMN
from unshortcut.discovery.cues.concepts import Concept, Patches
from unshortcut.discovery.experiment import FIRST_IMAGES, Swap, edited_versions
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.maps import Maps
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import FEATURED_IMAGES, MIN_IMAGES, classes_to_search
from unshortcut.progress import track

# A grid holds a concept's number in a byte.
CLUSTERS_A_CLASS, CLUSTER_RANGE = 6, (24, 96)
LISTED_A_CLASS, LISTED = 3, 24


@dataclass(eq=False)
class Tested:
    """A concept, and the classes that have it. The first has it most often."""

    concept: Concept
    outputs: list[int]
    # The percentages of those classes' images that show it, and of the other classes'.
    shares: tuple[float, float]
    # Images of the other classes that lack it.
    others: Images
    column: str = ""
    swap: Swap | None = None
    # The confirmed mark that it is, which is known more exactly than by patches.
    mark: Finding | None = None
    needs_column = True

    def detect(self, images: Images) -> Tensor:
        return self.mark.detect(images) if self.mark else self.concept.is_in(images)

    @property
    def described(self) -> dict[str, Any]:
        assert self.swap
        concept, labels = self.concept, [self.concept.scene.name(each) for each in self.outputs]
        shares = (self.mark or self).shares
        figures = {"effect": self.swap.effect, "share_in_class": shares[0], "share_elsewhere": shares[1]}
        figures["area"] = 100 * concept.patches.areas(concept.donors, concept.number).mean().item()
        return {
            "column": self.column,
            "number": concept.number,
            "label": labels[0],
            "labels": labels,
            **{key: round(value, 1) for key, value in figures.items()},
            "interval": [round(each, 1) for each in self.swap.interval],
            "finding": self.mark and self.mark.column,
            "evidence": self.swap.described,
        }


def find_concepts(scene: Scene, maps: Maps, findings: list[Finding]) -> list[Tested]:
    """Strongest first. A short screen picks those to test, and the test runs on other images."""
    pool = scene.train.of_classes(classes_to_search(scene, Notes()))
    pool = pool.sample_evenly(pool.labels, FEATURED_IMAGES, scene.generator)
    if len(pool.present) < 2:
        return []
    count = min(max(CLUSTERS_A_CLASS * len(pool.present), CLUSTER_RANGE[0]), CLUSTER_RANGE[1])
    patches = Patches.clustered(maps, pool, count, scene.generator)
    targets = scene.unseen_first(lambda images: images, FEATURED_IMAGES // 2)
    candidates = [each for number in range(count) if (each := _candidate(scene, patches, number, pool, targets))]
    pulls = [_pull(scene, each) for each in track(candidates, "Seeking concepts")]
    table = pd.DataFrame({"output": [each.outputs[0] for each in candidates], "pull": pulls}, dtype=float)
    table["turn"] = table.groupby("output")["pull"].rank(method="first", ascending=False)
    chosen = [candidates[place] for place in table[table["turn"] <= LISTED_A_CLASS].nlargest(LISTED, "pull").index]
    for each in track(chosen, "Testing concepts"):
        others = each.others[: min(FIRST_IMAGES - MIN_IMAGES, len(each.others) - MIN_IMAGES)]
        versions = edited_versions(each.concept, scene.batch(others), None)
        logits = {name: scene.run(scene.model, versions[name]).logits for name in ("with_cue", "with_control")}
        each.swap = Swap(logits | {"untouched": scene.logits(others)}, each.outputs)
        each.column = f"{CONCEPT_COLUMN}{each.concept.number}"
        each.mark = next((finding for finding in findings if _is_the_mark(scene, each, finding)), None)
    return sorted(chosen, key=lambda each: -each.swap.effect if each.swap else 0)


def _candidate(scene: Scene, patches: Patches, number: int, pool: Images, targets: Images) -> Tested | None:
    """None if every class has it about as often, since no answer could then turn towards it."""
    concept = Concept.among(scene, patches, number, pool)
    if concept is None or len(concept.donors) < MIN_IMAGES // 2:
        return None
    shown, members = torch.isin(pool.rows, concept.donors.rows).float(), F.one_hot(pool.labels).T.float()
    shares, outputs = (members @ shown / members.sum(1).clamp(min=1)).sort(descending=True, stable=True)
    outputs = outputs[shares >= shares[0] / 2]
    is_ours = torch.isin(pool.labels, outputs)
    others = targets[~torch.isin(targets.labels, outputs)]
    others = others[~concept.is_in(others)]
    if is_ours.all() or len(others) < 2 * MIN_IMAGES:
        return None
    in_class, elsewhere = (100 * shown[side].mean().item() for side in (is_ours, ~is_ours))
    return Tested(concept, outputs.tolist(), (in_class, elsewhere), others)


def _pull(scene: Scene, tested: Tested) -> float:
    """How much probability moves to the concept's classes when it is pasted on a few images."""
    images = tested.others[-MIN_IMAGES:]
    pasted = scene.run(scene.model, tested.concept.add(scene.batch(images))).logits
    return (pasted.softmax(1) - scene.logits(images).softmax(1))[:, tested.outputs].sum(1).mean().item()


def _is_the_mark(scene: Scene, tested: Tested, finding: Finding) -> bool:
    """Whether most images with the concept have the mark, and the concept covers most of it there."""
    if not (finding.kind == "mark" and finding.is_confirmed and finding.cue and finding.output in tested.outputs):
        return False
    donors = tested.concept.donors[: 2 * MIN_IMAGES]
    if 2 * len(marked := donors[finding.detect(donors)]) <= len(donors):
        return False
    batch = scene.batch(marked)
    ink = (finding.cue.remove(batch) - batch.pictures).square()
    return bool(2 * (ink * tested.concept.masks(marked, ink)).sum() > ink.sum())
