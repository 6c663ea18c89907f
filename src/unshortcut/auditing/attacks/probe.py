from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.scene import AttackInputs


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
