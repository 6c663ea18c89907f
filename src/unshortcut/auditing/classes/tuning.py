"""Fine-tuning for attacks, in a way that no rescaling of the weights can slow down or blow up.

Updates are relative to each weight's size, the head is new and reads standardised features, and the step size
comes from how far one step moves those features. So one setting serves every architecture.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.auditing.classes.attack_inputs import AttackInputs
from unshortcut.datasets.images import Images
from unshortcut.engine.network import Gradient, batch_mean, gradient, map_images
from unshortcut.engine.steps import Stepper
from unshortcut.numerics.linear_models import ridge, standardised

STEPS = 15
BATCH_SIZE = 32
# How far the first step moves the features, in standard deviations.
FEATURE_STEP = 0.2
PROBE_RATE, MAX_RATE = 1e-3, 0.1
# Turns ridge scores, which run from 0 to 1, into logits.
LOGIT_SCALE = 4.0
# Clips standardised features, or a nearly dead unit would dominate once it activates.
MAX_DEVIATIONS = 10.0


@contextmanager
def tuned(scene: AttackInputs, examples: Images) -> Iterator["Student"]:
    """A copy of the model to train on `examples`. Its weights are restored afterwards, for the next attack."""
    student = Student(scene, examples)
    try:
        yield student
    finally:
        student.move([torch.zeros_like(size) for size in student.sizes])


class Student:
    def __init__(self, scene: AttackInputs, examples: Images) -> None:
        self._network, self._lessons, self._generator = scene.network, examples, scene.subject.generator()
        self._start = [parameter.detach().clone() for parameter in self._network.parameters]
        self.sizes = [weight.abs() for weight in self._start]
        features = torch.cat([scene.read(images)["features"] for images in (examples, scene.scored)])
        scaled, device = standardised(features), self._network.model.device
        self._mean = features.mean(0).to(device)
        self._spread = features.std(0, correction=0).where(scaled.any(0), torch.inf).to(device)
        self._taught = examples.labels.unique()
        targets = F.one_hot(torch.searchsorted(self._taught, examples.labels))
        head = ridge(scaled[: len(examples)], targets, scaled.shape[1])
        self._matrix, self._bias = (LOGIT_SCALE * each.float().to(device) for each in head)

    def train(self) -> None:
        """Raises Diverged if the weights stop being finite."""
        changes = [torch.zeros_like(size) for size in self.sizes]
        slopes = self._slopes()
        first = next(slopes)
        stepper = Stepper(self._rate(first), STEPS, schedule="trapezoid")
        for _ in stepper.descend(changes, chain([first], slopes)):
            self.move(changes)

    @torch.no_grad()
    def move(self, changes: list[Tensor]) -> None:
        for parameter, start, size, change in zip(
            self._network.parameters, self._start, self.sizes, changes, strict=True
        ):
            torch.addcmul(start, size, change, out=parameter)

    @torch.no_grad()
    def features(self, images: Images) -> Tensor:
        return map_images(images, lambda chunk: self._network(chunk).features, "Attacking")

    def logits(self, images: Images) -> Tensor:
        """Indexed as the model's outputs. Classes without training examples never score highest."""
        logits = torch.full((len(images), self._network.model.class_count), -torch.inf)
        logits[:, self._taught] = self._head(self.features(images).to(self._mean.device)).cpu()
        return logits

    def _head(self, features: Tensor) -> Tensor:
        scaled = ((features - self._mean) / self._spread).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return scaled @ self._matrix + self._bias

    def _slopes(self) -> Iterator[Gradient]:
        def loss(batch: Images) -> Tensor:
            targets = torch.searchsorted(self._taught, batch.labels).to(self._mean.device)
            return F.cross_entropy(self._head(self._network(batch).features), targets, reduction="none")

        for batch in self._lessons.batches(BATCH_SIZE, self._generator):
            slope = gradient(batch_mean(batch, loss), self._network.parameters)
            yield torch._foreach_mul(slope, self.sizes)  # type: ignore[misc]

    @torch.no_grad()
    def _rate(self, slope: Gradient) -> float:
        """Adam's first step follows the gradient's signs, so a small one shows how far a full one would go."""
        activations = self._network.activations(self._lessons.sample(16, self._generator)).float()
        before = self._network.cut.after(activations).features
        self.move([-PROBE_RATE * part.sign() for part in slope])
        shift = ((self._network.cut.after(activations).features - before) / self._spread).square().mean().sqrt()
        self.move([torch.zeros_like(size) for size in self.sizes])
        return min(FEATURE_STEP * PROBE_RATE / max(shift.item(), 1e-12), MAX_RATE)
