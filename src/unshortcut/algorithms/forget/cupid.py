"""CUPID (Kwon et al., 2026). docs/methods.md gives our reading of what the paper leaves open."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from unshortcut.algorithms.registry import method
from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, Network, batch_mean
from unshortcut.engine.search import StepOptions, tune
from unshortcut.engine.sharpness import RADIUS, sharpness
from unshortcut.numerics.curvature import gauss_newton_diagonal, hutchinson_diagonal
from unshortcut.numerics.tensors import dot, top_share
from unshortcut.options import bounded
from unshortcut.progress import track

HUTCHINSON_DRAWS = 8
NO_PARTITION = caveat("cupid-equal-sharpness")


@dataclass(frozen=True)
class CupidOptions(StepOptions):
    # The rows of the paper's ablation: each adds a stage to the one before.
    stages: Literal["none", "partition", "pathway", "all"] = "all"
    components: Literal["both", "causal", "bias"] = "both"
    # "raw" takes each image's sharpness as it is, where the others scale it to a mean of 1.
    weighting: Literal["sample", "batch", "raw", "none"] = "sample"
    # The percentage of the sharpest images that form the causal set.
    k: float = bounded(5.0, above=0, most=100)
    eta: float = bounded(RADIUS, above=0)
    mask_share: float = bounded(0.5, most=1)
    sharpness: Literal["fast", "exact"] = "fast"
    hessian: Literal["gauss-newton", "hutchinson", "squared-gradient"] = "gauss-newton"
    hessian_images: int = bounded(64, least=1)
    refresh: Literal["step", "once"] = "step"


@method("cupid", "forget")
def cupid(job: Job, options: CupidOptions) -> Outcome:
    """Split the class by sharpness, and unlearn along separate causal and bias pathways (Kwon et al., 2026)."""
    network = job.network(options.layers)
    if options.stages == "none":
        return tune(job, network, lambda: _ascent(job, network, job.to_forget, options), options)
    omega = sharpness(job.model, job.to_forget, options.eta, exact=options.sharpness == "exact")
    if len(omega) > 1 and omega.min() == omega.max():
        job.notes.add(NO_PARTITION, "Every image is equally sharp, so CUPID's causal set is just the first images.")
    causal = job.to_forget[sharpest(omega, options.k)]
    pathway = None if options.stages == "partition" else causal_pathway(job, network, causal, options)
    if options.stages != "all":
        outcome = tune(job, network, lambda: _ascent(job, network, causal, options), options, mask=pathway)
    else:
        assert pathway is not None
        weights = torch.zeros(job.to_forget.total_rows)
        weights[job.to_forget.rows] = omega.float() if options.weighting == "raw" else sample_weights(omega)
        mask = {"both": None, "causal": pathway, "bias": [~part for part in pathway]}[options.components]
        outcome = tune(
            job,
            network,
            lambda: _targeted_ascent(job, network, causal, pathway, weights, options),
            options,
            mask=mask,
        )
    outcome.details = {"causal_images": len(causal), "images": _partition(job.to_forget, omega, len(causal))}
    return outcome


def _partition(images: Images, omega: Tensor, causal_count: int) -> list[dict[str, Any]]:
    """Each image of the class with its partition and sharpness, the sharpest first."""
    order = sharpest(omega, 100)
    table, values = images[order].table, omega[order].tolist()
    return [
        {"file_name": name, "label": label, "partition": "causal" if place < causal_count else "bias"}
        | {"sharpness": value if math.isfinite(value) else None}
        for place, (name, label, value) in enumerate(zip(table["file_name"], table["label"], values, strict=True))
    ]


def sharpest(omega: Tensor, percent: float) -> Tensor:
    """Stage 1: the positions of the causal set."""
    return omega.argsort(descending=True, stable=True)[: math.ceil(percent * len(omega) / 100)]


def sample_weights(omega: Tensor) -> Tensor:
    """Sharpness scaled to a mean of 1. Raw values are tiny, and would switch the causal term off."""
    positive = omega.clamp(min=0)
    return (positive / positive.mean() if positive.any() else torch.ones_like(omega)).float()


def causal_pathway(job: Job, network: Network, causal: Images, options: CupidOptions) -> list[Tensor]:
    """Stage 2: the weights with the highest saliency, theta^2 * H_jj / 2, on the causal set."""
    causal, parameters = causal.sample(options.hessian_images, job.generator), network.parameters
    diagonal = [torch.zeros_like(parameter) for parameter in parameters]
    for batch in track(causal.chunks(16 if options.hessian == "hutchinson" else 1), "Finding the causal pathway"):
        # Fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            logits = job.model(batch.inputs()).logits
        if options.hessian == "gauss-newton":
            part = gauss_newton_diagonal(logits[0], parameters, job.generator)
        elif options.hessian == "hutchinson":
            part = hutchinson_diagonal(logits, batch.targets, parameters, job.generator, HUTCHINSON_DRAWS)
        else:
            loss = F.cross_entropy(logits.double(), batch.targets)
            part = [each.square() for each in torch.autograd.grad(loss, parameters, materialize_grads=True)]
        torch._foreach_add_(diagonal, part)
    # Only the ranking matters, so the constant factors are left out.
    saliency = [weight.detach().square() * part.clamp(min=0) for weight, part in zip(parameters, diagonal, strict=True)]
    return top_share(saliency, options.mask_share)


def targeted_update(to_forget: Gradient, weighted: Gradient, causal: Gradient, pathway: list[Tensor]) -> Gradient:
    """Stage 3: the weighted gradient's projection on the causal one inside the pathway, the rest outside."""
    length = dot(causal, causal).item()
    along, weighted_along = (
        dot(each, causal).item() / length if length > 1e-30 else 0.0 for each in (to_forget, weighted)
    )
    return [
        torch.where(inside, weighted_along * direction, whole.sub(direction, alpha=along))
        for whole, direction, inside in zip(to_forget, causal, pathway, strict=True)
    ]


def _ascent(job: Job, network: Network, images: Images, options: CupidOptions) -> Iterator[Gradient]:
    for batch in job.batches(images, options.batch_size):
        yield network.gradient(-batch_mean(batch, network.cross_entropy))


def _targeted_ascent(
    job: Job, network: Network, causal: Images, pathway: list[Tensor], weights: Tensor, options: CupidOptions
) -> Iterator[Gradient]:
    def plain_and_weighted(batch: Images) -> Tensor:
        losses = -F.cross_entropy(network.logits(batch), batch.targets, reduction="none")
        return torch.stack([losses, losses * weights[batch.rows].to(losses.device)], dim=1)

    is_by_image = options.weighting in ("sample", "raw")
    causal_gradients, direction = _ascent(job, network, causal, options), None
    for batch in job.batches(job.to_forget, options.batch_size):
        if direction is None or options.refresh == "step":
            direction = next(causal_gradients)
        plain, weighted = batch_mean(batch, plain_and_weighted)
        whole = network.gradient(plain, keep_graph=is_by_image)
        if is_by_image:
            scaled = network.gradient(weighted)
        else:
            scale = weights[batch.rows].mean().item() if options.weighting == "batch" else 1.0
            scaled = [part * scale for part in whole]
        yield targeted_update(whole, scaled, direction, pathway)
