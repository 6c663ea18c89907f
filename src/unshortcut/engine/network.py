"""A model applied to `Images`: losses, the one place where gradients are reduced, and cached outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.models.classifier import Classifier, Outputs
from unshortcut.models.stages import cut_at
from unshortcut.progress import track
from unshortcut.tasks import SINGLE_LABEL

CHUNK_SIZE = 32

Gradient = list[Tensor]
Predict = Callable[[Images], Tensor]


def batch_mean(batch: Images, loss: Callable[[Images], Tensor]) -> Tensor:
    """This rank's part of the batch mean of `loss`, which gives one value or one row per image."""
    mine = ranks.share(batch)
    return loss(mine).sum(0) / len(batch) if len(mine) else loss(batch[:1]).sum(0) * 0


def gradient(loss: Tensor, parameters: Sequence[Tensor], *, keep_graph: bool = False) -> Gradient:
    """Differentiate a sum of `batch_mean` terms. Every gradient that moves weights passes through here."""
    parts = torch.autograd.grad(loss, parameters, retain_graph=keep_graph, materialize_grads=True)
    # Summed before any masking or projection, since a mean of projections is not the projection of the mean.
    return ranks.add_up(list(parts))


def map_images(images: Images, compute: Callable[[Images], Tensor], description: str = "Evaluating") -> Tensor:
    """One row of results per image, on the CPU, computed a chunk at a time and shared among the ranks."""
    parts: list[Tensor] = []
    for chunk in track(ranks.share(images).chunks(CHUNK_SIZE), description):
        part = compute(chunk).detach()
        parts.append(part.to("cpu", non_blocking=part.is_cuda))
    if images.decoder.device.type == "cuda":
        torch.cuda.synchronize(images.decoder.device)
    parts = ranks.join_shares(parts)
    return torch.cat(parts) if parts else torch.empty(0)


def divergence(teacher_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(teacher || student) per image, for methods that serve the single-label task alone."""
    return SINGLE_LABEL.divergence(teacher_logits, logits)


class Network:
    """The last `share` of a model's layers, which train. The rest runs once per image and is cached."""

    def __init__(self, model: Classifier, share: float = 1.0, *, fast: bool = True) -> None:
        self.model = model
        self._fast = fast
        self.cut = cut_at(model, share)
        self.parameters = [parameter for parameter in self.cut.later_parameters() if parameter.requires_grad]
        self._cache = RowCache()

    def activations(self, images: Images) -> Tensor:
        if self.cut.block is None:
            return images.inputs()
        return self._cache.fetch(
            images.keys, lambda missing: self.cut.before(images[missing].inputs(), fast=self._fast)
        )

    def __call__(self, images: Images) -> Outputs:
        return self.cut.after(self.activations(images), fast=self._fast)

    def logits(self, images: Images) -> Tensor:
        return self(images).logits

    def cross_entropy(self, images: Images) -> Tensor:
        return images.task.loss(self.logits(images), images.targets)

    def gradient(self, loss: Tensor, *, keep_graph: bool = False) -> Gradient:
        return gradient(loss, self.parameters, keep_graph=keep_graph)

    @torch.no_grad()
    def predict(self, images: Images) -> Tensor:
        return map_images(images, self.logits)


class FrozenModel:
    """A model that does not change, so each image goes through it once."""

    def __init__(self, model: Classifier, *, fast: bool) -> None:
        self.model = model
        self._fast = fast
        self._cache = RowCache()

    @classmethod
    def copy_of(cls, model: Classifier) -> "FrozenModel":
        return cls(model.copy(), fast=True)

    def __call__(self, batch: Images) -> Outputs:
        """For use inside a loss: this rank only, on the model's device."""
        return self._unpack(self._packed(batch))

    def outputs(self, images: Images) -> Outputs:
        """For any number of images, on the CPU."""
        packed = map_images(images, self._packed)
        return self._unpack(packed) if len(images) else Outputs(packed, packed)

    def predict(self, images: Images) -> Tensor:
        return map_images(images, lambda chunk: self(chunk).logits)

    @torch.no_grad()
    def _packed(self, batch: Images) -> Tensor:
        def compute(missing: list[int]) -> Tensor:
            return torch.cat(self.model(batch[missing].inputs(), fast=self._fast), dim=1)

        return self._cache.fetch(batch.keys, compute)

    def _unpack(self, packed: Tensor) -> Outputs:
        return Outputs(packed[:, : -self.model.class_count], packed[:, -self.model.class_count :])
