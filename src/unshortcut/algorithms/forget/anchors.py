"""The anchors of `anchored`: real or synthetic activations of the other classes, at the cut."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshortcut.datasets.images import Images
from unshortcut.engine.goals.stand_ins import disguised, scrambled
from unshortcut.engine.job import Job
from unshortcut.engine.network import CHUNK_SIZE, Gradient, Network, map_images
from unshortcut.engine.steps import Stepper
from unshortcut.progress import track

# With more classes, each gets too few anchors to constrain it.
MAX_SYNTHETIC_CLASSES = 20
# A step of synthesis, as a share of the activations' spread.
SYNTHESIS_RATE = 0.2


@dataclass(frozen=True)
class Anchors:
    kind: str
    activations: Tensor
    labels: Tensor
    features: Tensor

    @classmethod
    @torch.no_grad()
    def at(cls, kind: str, network: Network, activations: Tensor, labels: Tensor) -> "Anchors":
        features = [network.cut.after(chunk, fast=True).features for chunk in activations.split(CHUNK_SIZE)]
        return cls(kind, activations, labels.to(activations.device), torch.cat(features))


def unseen_classes(job: Job) -> Tensor:
    """The remaining classes that DATA has no images of."""
    return job.remaining[~torch.isin(job.remaining, job.retain.labels)]


def gather_anchors(job: Job, network: Network, to_forget: Images, real: int, made_up: int, steps: int) -> Anchors:
    """Real anchors where DATA has images, and synthetic ones for the classes that it lacks."""
    unseen, parts = unseen_classes(job), []
    if len(job.retain):
        # A fixed number, so that the cost does not grow with DATA.
        images = job.retain.sample_evenly(job.retain.labels, real, job.generator)
        parts.append(Anchors.at("real", network, _activations(network, images), images.labels))
    if len(unseen) > MAX_SYNTHETIC_CLASSES:
        copies = Anchors.at(
            "disguised", network, _activations(network, disguised(to_forget[:made_up], 2)), to_forget.labels
        )
        with torch.no_grad():
            labels = job.mask_forgotten(job.model.linear_head(copies.features)).argmax(1)
        parts.append(replace(copies, labels=labels))
    elif len(unseen):
        count = max(made_up * len(unseen) // len(job.remaining), len(unseen))
        parts.append(_synthetic_anchors(job, network, to_forget, unseen[torch.arange(count) % len(unseen)], steps))
    joined = (torch.cat([getattr(part, name) for part in parts]) for name in ("activations", "labels", "features"))
    return Anchors(" and ".join(part.kind for part in parts), *joined)


def _activations(network: Network, images: Images) -> Tensor:
    return map_images(images, network.activations, "Reading anchors").to(network.model.device)


def _synthetic_anchors(job: Job, network: Network, to_forget: Images, labels: Tensor, steps: int) -> Anchors:
    """Activations of the class's images, scrambled, then tuned until the model gives them `labels`."""
    labels, inputs = labels.to(job.model.device), to_forget[: len(labels)].inputs()
    inputs = scrambled(inputs[torch.arange(len(labels)) % len(inputs)], job.generator)
    real = torch.cat([network.cut.before(chunk, fast=True) for chunk in inputs.split(CHUNK_SIZE)])
    anchors = real.float().clone().requires_grad_()
    has_tokens = job.model.is_transformer or real.ndim == 2
    # A transformer's few huge channels would dominate a plain standard deviation.
    spread = real.float().flatten(0, -2).std(0).median() if has_tokens else real.float().std()
    stepper = Stepper(SYNTHESIS_RATE * spread.nan_to_num(1).item(), steps, betas=(0.5, 0.99))
    is_rectified = bool(real.min() >= 0)
    for _ in track(stepper.descend([anchors], _synthesis_gradients(network, anchors, labels)), "Making anchors", steps):
        if is_rectified:
            anchors.data.clamp_(min=0)
    return Anchors.at("synthetic", network, anchors.detach().to(real.dtype), labels)


def _synthesis_gradients(network: Network, anchors: Tensor, labels: Tensor) -> Iterator[Gradient]:
    """Cross-entropy, plus the distance from the stored statistics at each BatchNorm, if there are any."""
    gaps: list[Tensor] = []

    def compare(norm: nn.BatchNorm2d, args: tuple[Tensor, ...]) -> None:
        if norm.running_mean is not None and norm.running_var is not None:
            variance, mean = torch.var_mean(args[0].float(), (0, 2, 3), correction=0)
            stored = (norm.running_var + norm.eps).sqrt()
            gaps.append(
                (((mean - norm.running_mean) / stored) ** 2 + ((variance + norm.eps).sqrt() / stored - 1) ** 2).mean()
            )

    while True:
        gaps.clear()
        with ExitStack() as stack:
            for module in network.cut.later_modules():
                if isinstance(module, nn.BatchNorm2d):
                    stack.enter_context(module.register_forward_pre_hook(compare))
            loss = F.cross_entropy(network.cut.after(anchors, fast=True).logits, labels)
        yield list(torch.autograd.grad(loss + sum(gaps) / max(len(gaps), 1), [anchors]))
