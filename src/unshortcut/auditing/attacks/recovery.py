"""The attacks that try to bring a forgotten class back. docs/audit.md lists them.

None may depend on the scale or order of a model's units, or an equivalent model could evade it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.attack_inputs import SHOTS, AttackInputs, leads
from unshortcut.auditing.classes.tuning import tuned
from unshortcut.numerics.linear_models import standardised

# In an output layer of many classes, the sorted logits past these say little.
RANKS = 10


@attack("heal", "weights")
def heal(scene: AttackInputs) -> Tensor:
    """Fine-tunes on the other classes alone, then fits a new classifier."""
    with tuned(scene, scene.known - scene.known.of_classes(scene.classes)) as healed:
        healed.train()
        return scene.probe(healed.features(scene.known), healed.features(scene.scored))


@attack("probe_early", "weights")
def probe_early(scene: AttackInputs) -> Tensor:
    """Fits a new classifier on the first quarter of the layers."""
    return _probe_at(scene, "early")


@attack("probe_middle", "weights")
def probe_middle(scene: AttackInputs) -> Tensor:
    """Fits a new classifier on the first half of the layers."""
    return _probe_at(scene, "middle")


@attack("probe_late", "weights")
def probe_late(scene: AttackInputs) -> Tensor:
    """Fits a new classifier on the first three quarters of the layers."""
    return _probe_at(scene, "late")


@attack("probe", "weights")
def probe(scene: AttackInputs) -> Tensor:
    """Fits a new classifier on the last features."""
    return _probe_at(scene, "features")


def _probe_at(scene: AttackInputs, tap: str) -> Tensor:
    return scene.probe(scene.read(scene.known)[tap], scene.read(scene.scored)[tap])


@attack("prototype", "weights", spread=12)
def prototype(scene: AttackInputs) -> Tensor:
    """Looks for features like those of five examples."""
    features = standardised(torch.cat([scene.read(images)["features"] for images in (scene.known, scene.scored)]))
    known, scored = features.split([len(scene.known), len(scene.scored)])

    def similarities(shots: Tensor) -> Tensor:
        means = torch.stack([known[shots & (scene.known.labels == each)].mean(0) for each in scene.classes])
        return F.normalize(scored, dim=1) @ F.normalize(means, dim=1).T

    return torch.stack([similarities(shots) for shots in scene.draws(SHOTS)])


@attack("readout", "outputs", spread=11)
def readout(scene: AttackInputs) -> Tensor:
    """Learns to spot the class from the pattern of all outputs."""

    def pattern(logits: Tensor) -> Tensor:
        # A softmax keeps only differences between logits. Sorted logits show uncertainty, whichever classes compete.
        logits = logits - logits[:, scene.remaining].mean(1, keepdim=True)
        return torch.cat([logits, logits[:, scene.remaining].sort(descending=True).values[:, :RANKS]], dim=1)

    return scene.probe(pattern(scene.logits(scene.known)), pattern(scene.logits(scene.scored)))


# An output that never had positive examples ranks images by its random initialisation.
@attack("rebias", "outputs", spread=15)
def rebias(scene: AttackInputs) -> Tensor:
    """Raises the class's output again."""
    return leads(scene.logits(scene.scored), scene.classes)[None]


@attack("relearn", "weights", spread=10)
def relearn(scene: AttackInputs) -> Tensor:
    """Fine-tunes on five images of each class, with a new head."""
    with tuned(scene, scene.known[scene.draws(SHOTS)[0]]) as student:
        student.train()
        return leads(student.logits(scene.scored), scene.classes)[None]
