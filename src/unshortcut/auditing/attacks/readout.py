import torch
from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.scene import AttackInputs

# In an output layer of many classes, the sorted logits past these say little.
RANKS = 10


@attack("readout", "outputs", spread=11)
def readout(scene: AttackInputs) -> Tensor:
    """Learns to spot the class from the pattern of all outputs."""

    def pattern(logits: Tensor) -> Tensor:
        # A softmax keeps only differences between logits. Sorting shows hesitation, whichever classes it is between.
        logits = logits - logits[:, scene.remaining].mean(1, keepdim=True)
        return torch.cat([logits, logits[:, scene.remaining].sort(descending=True).values[:, :RANKS]], dim=1)

    return scene.probe(pattern(scene.logits(scene.known)), pattern(scene.logits(scene.scored)))
