from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.scene import SHOTS, AttackInputs, leads
from unshortcut.auditing.classes.tuning import tuned


@attack("relearn", "weights", spread=10)
def relearn(scene: AttackInputs) -> Tensor:
    """Fine-tunes on five images of each class, under a fresh head."""
    with tuned(scene, scene.known[scene.draws(SHOTS)[0]]) as student:
        student.train()
        return leads(student.logits(scene.scored), scene.classes)[None]
