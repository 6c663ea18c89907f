"""Starting again where no base is known: from noise with the original as a teacher, or from shrunken weights."""

import torch
from torch import Tensor

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel
from unshortcut.engine.training import Loss, seeded
from unshortcut.models.classifier import Classifier
from unshortcut.models.head import retire
from unshortcut.models.initialisation import reinitialise

NO_BASE = caveat("started-without-base")

# The share of each weight that stays when images are forgotten.
KEPT = 0.5
TEACHER_TEMPERATURE, TEACHER_WEIGHT = 2.0, 0.7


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
