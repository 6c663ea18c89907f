from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.scene import AttackInputs, leads


# An output that was never trained to fire ranks images much as its random start happens to.
@attack("rebias", "outputs", spread=15)
def rebias(scene: AttackInputs) -> Tensor:
    """Raises the class's output again."""
    return leads(scene.logits(scene.scored), scene.classes)[None]
