"""The weights that a restart begins with.

With a base, what fine-tuning left unchanged stays frozen. Without one, they are random or the original's, shrunk.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel
from unshortcut.engine.training import Loss, layer_depths, seeded
from unshortcut.models.classifier import Classifier
from unshortcut.models.head import retire
from unshortcut.models.initialisation import reinitialise

NO_BASE = caveat("started-without-base")

# The share of each weight that stays when images are forgotten.
KEPT = 0.5
TEACHER_TEMPERATURE, TEACHER_WEIGHT = 2.0, 0.7


def frozen_tensors(original: Classifier, base: Classifier) -> list[str]:
    """The tensors below the head that training left as the base's, but for rounding to 16 bits."""
    ours, theirs = original.module.state_dict(keep_vars=True), base.module.state_dict()
    head = {id(each) for layer in original.output_layers for each in layer.parameters()}
    floats = {name: each for name, each in ours.items() if each.is_floating_point() and id(each) not in head}
    return [name for name, each in floats.items() if torch.allclose(each, theirs[name], rtol=2**-8, atol=1e-7)]


def unfrozen_share(model: Classifier, frozen: Collection[str]) -> float:
    """The share of the layers from the first that may train to the output."""
    depths = layer_depths(model)
    return 1 - min((depths[each] for each in _trainable(model, frozen)), default=1)


def trains_only_head(model: Classifier, frozen: Collection[str]) -> bool:
    if not model.head:
        return False
    return _trainable(model, frozen) <= {id(each) for layer in model.head.layers for each in layer.parameters()}


def _trainable(model: Classifier, frozen: Collection[str]) -> set[int]:
    return {id(each) for name, each in model.module.named_parameters() if name not in frozen and each.requires_grad}


def start_without_base(job: Job, keep: float) -> None:
    if job.classes:
        job.notes.add(
            NO_BASE,
            "No base is known, so the weights started from noise and the original taught the classes that stay. "
            "If the model was fine-tuned, name its base with --base: that is faster, more accurate and exact.",
        )
    with seeded(job.seed, job.model.device):
        if keep:
            shrink_and_perturb(job.model, keep)
            return
        job.model.restore(reinitialise(job.model.module).state_dict())
    if job.forgotten and job.model.head and job.model.head.has_bias and not job.train.task.is_multi_label:
        # A short run may not push a random row below the others.
        retire(job.model.linear_head, job.forgotten)


@torch.no_grad()
def shrink_and_perturb(model: Classifier, kept: float = KEPT) -> None:
    """Shrink and perturb (Ash and Adams, 2020): what was learned by heart goes first."""
    for weight, initial in zip(model.module.parameters(), reinitialise(model.module).parameters(), strict=True):
        if weight.ndim > 1 and weight.requires_grad and initial.any():
            weight.lerp_(initial * weight.norm() / initial.norm(), 1 - kept)


def distillation(job: Job) -> Loss:
    """The teacher sees no image of the class, and its output for the class is not read."""
    teacher, remaining = FrozenModel(job.original.model, fast=True), job.remaining.to(job.model.device)
    # Read in one fixed order, so that a resumed run is taught the same to the last bit.
    teacher.predict(job.kept.in_split("train"))

    def loss(batch: Images, logits: Tensor) -> Tensor:
        aim, student = (each[:, remaining] / TEACHER_TEMPERATURE for each in (teacher(batch).logits, logits))
        taught = TEACHER_TEMPERATURE**2 * batch.task.divergence(aim, student)
        return TEACHER_WEIGHT * taught + (1 - TEACHER_WEIGHT) * batch.task.loss(logits, batch.targets)

    return loss
