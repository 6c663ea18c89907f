import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.auditing.attacks.registry import attack
from unshortcut.auditing.classes.scene import SHOTS, AttackInputs
from unshortcut.numerics.linear_models import standardised


@attack("prototype", "weights", spread=12)
def prototype(scene: AttackInputs) -> Tensor:
    """Looks for features like those of five examples."""
    features = standardised(torch.cat([scene.read(images)["features"] for images in (scene.known, scene.scored)]))
    known, scored = features.split([len(scene.known), len(scene.scored)])

    def similarities(shots: Tensor) -> Tensor:
        means = torch.stack([known[shots & (scene.known.labels == each)].mean(0) for each in scene.classes])
        return F.normalize(scored, dim=1) @ F.normalize(means, dim=1).T

    return torch.stack([similarities(shots) for shots in scene.draws(SHOTS)])
