from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.scene import AttackInputs
from unshortcut.auditing.classes.tuning import tuned


@attack("heal", "weights")
def heal(scene: AttackInputs) -> Tensor:
    """Fine-tunes on the other classes alone, then fits a new classifier."""
    with tuned(scene, scene.known - scene.known.of_classes(scene.classes)) as healed:
        healed.train()
        return scene.probe(healed.features(scene.known), healed.features(scene.scored))
