"""The `anchored` method, which is not from a paper. docs/methods.md gives its limits.

A retrained model scatters an unseen class among the classes that it resembles, so this moves the class's features
there. The early layers are frozen and run once. The last ones train towards the targets, while anchors hold the other
classes in place.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from unshortcut.algorithms.forget.anchors import MAX_SYNTHETIC_CLASSES, Anchors, gather_anchors, unseen_classes
from unshortcut.algorithms.registry import method
from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.goals.stand_ins import CLEAN_DRIFT, disguised, drift
from unshortcut.engine.job import Job
from unshortcut.engine.network import Gradient, Network, batch_mean, gradient, map_images
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.engine.verdict import judge_of
from unshortcut.models.classifier import WEIGHT_LAYERS
from unshortcut.models.head import retire
from unshortcut.options import bounded
from unshortcut.progress import track

PROBE_RATE = 1e-3
MIN_STRENGTH = 1 / 64
MIN_PROGRESS = 0.05
BETAS = (0.6, 0.99)
# The extra weight of feature errors that change the remaining classes' logits.
LOGIT_WEIGHT = 0.3
# The names that timm, transformers and torch give their attention modules, as against whole blocks.
_ATTENTION = re.compile("(Attention|Attn)(?!Block|Layer)")

ATTENTION_KEPT = caveat("attention-unchanged")
# `anchored` protects outputs alone, and these two still remove the class's output.
WEAKENED = caveat("features-partly-moved")
HEAD_ONLY = caveat("head-is-only-layer")


@dataclass(frozen=True)
class AnchoredOptions:
    # The learning rate, relative to each tensor's norm. By default it is derived from `pace`.
    lr: float | None = bounded(None)
    # How far one full step moves the features, as a share of the class's distance from the others.
    pace: float = bounded(0.7)
    steps: int = bounded(16, least=1)
    batch_size: int = bounded(32, least=1)
    layers: float = bounded(0.1, above=0, most=1)
    forget_images: int = bounded(160, least=1)
    retain_images: int = bounded(256, least=1)
    # 0 targets each image's runner-up class. 1 first subtracts the class's mean preference.
    spread: float = bounded(0.3, most=1)
    # How far the target lies towards the runner-up class's mean feature.
    gain: float = bounded(1.2)
    # The share of an image's difference from its class's mean that stays.
    keep: float = bounded(0.4)
    # The weight of the anchors' drift.
    hold: float = bounded(2.0)
    anchors: int = bounded(80, least=1)
    anchor_steps: int = bounded(10, least=1)


@method("anchored", "forget", needs=("head",), strict=True)
def anchored(job: Job, options: AnchoredOptions) -> Outcome:
    """The default for outputs: move the class's features among other classes', and keep those fixed."""
    # If most classes have no images to anchor or validate on, drift is the proxy for their accuracy.
    is_blind = len(unseen_classes(job)) > MAX_SYNTHETIC_CLASSES
    network = job.network(options.layers)
    to_forget = job.to_forget.sample_evenly(job.to_forget.labels, options.forget_images, job.generator)
    with torch.no_grad():
        features = map_images(to_forget, lambda chunk: network(chunk).features).to(job.model.device)
        logits = job.model.linear_head(features)
    anchors = gather_anchors(job, network, to_forget, options.retain_images, options.anchors, options.anchor_steps)
    if job.model.is_transformer and len(unseen_classes(job)):
        job.notes.add(
            ATTENTION_KEPT,
            "DATA lacks classes that stay, so synthetic anchors stood in for them, and the attention layers were left "
            "as they are. Those classes' accuracy was not measured. Add images of them to have it checked.",
        )
    targets = target_features(features, logits, to_forget.labels.to(features.device), anchors, options)
    is_harmless = _drift_test(job, network, to_forget) if is_blind else _accuracy_test(job, network)
    start = [parameter.detach().clone() for parameter in network.parameters]
    try:
        rate = _move(job, network, to_forget, features, targets, anchors, options)
    except Diverged:
        job.reset()
        reason = "The steps diverged, so the weights were rolled back to the original's. Lower lr."
        return Outcome(replace(job.goal.check(network.predict), missed=[reason]))
    if rate is not None and _stayed_put(network, to_forget[:16], features[:16], targets[:16]):
        # If the features did not move, rewriting the head would only hide the class.
        reason = "The class is still there: its features barely moved. Raise lr or pace."
        return Outcome(replace(job.goal.check(network.predict), missed=[reason]))
    retire(job.model.linear_head, job.forgotten)
    check, strength = _back_off(job, network, start, is_harmless, may_weaken=options.lr is None)
    if strength < 1:
        job.notes.add(
            WEAKENED,
            f"To spare the other classes, {strength:.0%} of the change to the features was kept. The class's output "
            "is gone, but its features may remain: add images of the other classes to DATA, and audit the result.",
        )
    return Outcome(check, {"lr": rate}, details={"anchors": anchors.kind, "strength": strength})


@torch.no_grad()
def _stayed_put(network: Network, images: Images, before: Tensor, targets: Tensor) -> bool:
    return bool((network(images).features - before).norm() < MIN_PROGRESS * (targets - before).norm())


def _drift_test(job: Job, network: Network, to_forget: Images) -> Callable[[], bool]:
    stand_ins = disguised(to_forget[:32])
    before = network.predict(stand_ins)
    return lambda: drift(before, network.predict(stand_ins), job.forgotten) <= CLEAN_DRIFT


def _accuracy_test(job: Job, network: Network) -> Callable[[], bool]:
    judge, max_loss = judge_of(job, job.val, is_retrained=False), job.limits.own_max_loss

    def is_harmless() -> bool:
        hits = judge.hits(network.predict(judge.images))
        # Where nothing was lost, a weaker change would not narrow the interval.
        is_bounded = hits.change().value >= 0 or judge.possible_loss(hits).points <= max_loss
        return is_bounded and judge.shown_loss(hits, network.predict).points <= max_loss

    return is_harmless


def _back_off(
    job: Job, network: Network, start: list[Tensor], is_harmless: Callable[[], bool], may_weaken: bool
) -> tuple[Check, float]:
    """Halve the weight update until the other classes pass their check. Returns the fraction kept."""
    head = {id(parameter) for layer in job.model.linear_head.layers for parameter in layer.parameters()}
    strength = 1.0
    while may_weaken and strength > MIN_STRENGTH:
        if is_harmless() and not (check := job.goal.check(network.predict)).collapsed:
            return check, strength
        strength /= 2
        with torch.no_grad():
            for parameter, old in zip(network.parameters, start, strict=True):
                parameter.lerp_(old, 0.0 if id(parameter) in head else 0.5)
    return job.goal.check(network.predict), strength


def target_features(
    features: Tensor, logits: Tensor, labels: Tensor, anchors: Anchors, options: AnchoredOptions
) -> Tensor:
    """Each image's target: near its runner-up class's mean, plus part of its own residual."""
    middle, rivals = anchors.features.mean(0), anchors.labels.unique()
    offsets = torch.stack([anchors.features[anchors.labels == rival].mean(0) for rival in rivals]) - middle
    same_class = (labels[:, None] == labels).float()
    class_mean = same_class / same_class.sum(1, keepdim=True)
    # Without this centring, most images would go to one class and stand out there.
    nearest = (logits - options.spread * class_mean @ logits)[:, rivals].argmax(1)
    targets = middle + options.gain * offsets[nearest] + options.keep * (features - class_mean @ features)
    return targets.clamp(min=0) if features.min() >= 0 else targets


def _move(
    job: Job,
    network: Network,
    to_forget: Images,
    features: Tensor,
    targets: Tensor,
    anchors: Anchors,
    options: AnchoredOptions,
) -> float | None:
    """Train the last stage towards the targets. Returns the learning rate, or None if it has no weights."""
    head = job.model.linear_head
    weights = _trained_weights(job, network)
    if not weights:
        job.notes.add(HEAD_ONLY, "The model has no layer before its head to train, so only the head was changed.")
        return None
    scales = [weight.detach().square().mean().sqrt().item() for weight in weights]
    unit = (features - anchors.features.mean(0)).square().mean().clamp(min=1e-12)
    distance = _distance(head.weight.detach()[job.remaining], anchors.features, unit)
    place = torch.zeros(to_forget.total_rows, dtype=torch.long)
    place[to_forget.rows] = torch.arange(len(to_forget))

    def gradients() -> Iterator[Gradient]:
        for batch in job.batches(to_forget, options.batch_size):
            # Each image brings its share of a batch of anchors, so that all pass through the stage together.
            each = max(1, options.batch_size // len(batch))
            order = torch.randperm(len(anchors.labels), generator=job.generator)
            partners = torch.zeros(to_forget.total_rows, each, dtype=torch.long)
            partners[batch.rows] = order[torch.arange(len(batch) * each) % len(order)].view(-1, each)

            def loss(mine: Images, partners: Tensor = partners) -> Tensor:
                held = partners[mine.rows].flatten()
                both = torch.cat([network.activations(mine), anchors.activations[held]])
                moved, kept = network.cut.after(both, fast=True).features.split([len(mine), len(held)])
                drifted = distance(kept - anchors.features[held]).view(len(mine), -1).mean(1)
                return distance(moved - targets[place[mine.rows]]) + options.hold * drifted

            yield gradient(batch_mean(batch, loss), weights)

    directions = _directions(gradients())
    first = next(directions)
    rate = options.lr
    if rate is None:
        probe = torch.cat([network.activations(to_forget[:8]), anchors.activations[:8]]).float()
        rate = options.pace * unit.sqrt().item() / _sensitivity(network, probe, weights, scales, first)
    stepper = Stepper(rate, options.steps, "plain", schedule="trapezoid", scales=scales)
    list(track(stepper.descend(weights, chain([first], directions)), "Moving features", options.steps))
    return rate


def _directions(gradients: Iterator[Gradient]) -> Iterator[Gradient]:
    """Adam's steps, with one second moment for each tensor.

    With one for each weight, those on inputs that the class barely uses would move as far as any, and those inputs
    are the other classes'.
    """
    means: list[Tensor] = []
    squares: list[Tensor] = []
    for step, parts in enumerate(gradients, 1):
        # The weights of this gradient in the two moving averages, corrected for their bias.
        first, second = ((1 - beta) / (1 - beta**step) for beta in BETAS)
        sizes = [part.square().mean() for part in parts]
        means = [mean.lerp(part, first) for mean, part in zip(means or parts, parts, strict=True)]
        squares = [square.lerp(size, second) for square, size in zip(squares or sizes, sizes, strict=True)]
        yield [mean / square.sqrt().clamp(min=1e-12) for mean, square in zip(means, squares, strict=True)]


def _trained_weights(job: Job, network: Network) -> list[Tensor]:
    """The last stage's weight matrices, without the head's.

    A synthetic anchor has the right logits but unrealistic token statistics, so it cannot show what a change
    to attention does to real images. Where DATA lacks a class, only the layers that take one token at a time train.
    """
    modules = list(job.model.module.modules())
    trainable = {id(each) for each in network.parameters} - {id(each.weight) for each in job.model.linear_head.layers}
    layers = [layer for layer in modules if isinstance(layer, WEIGHT_LAYERS) and id(layer.weight) in trainable]
    if job.model.is_transformer and len(unseen_classes(job)):
        attention = {part for each in modules if _ATTENTION.search(type(each).__name__) for part in each.modules()}
        layers = [layer for layer in layers if layer not in attention] or layers
    return [layer.weight for layer in layers]


def _distance(rows: Tensor, anchor_features: Tensor, unit: Tensor) -> Callable[[Tensor], Tensor]:
    """Squared error per image, in features and in the logits of the head's `rows`, each in its own unit."""
    rows = rows - rows.mean(0)
    logit_unit = ((anchor_features - anchor_features.mean(0)) @ rows.T).square().mean().clamp(min=1e-6)
    return lambda error: error.square().mean(1) / unit + LOGIT_WEIGHT * (error @ rows.T).square().mean(1) / logit_unit


@torch.no_grad()
def _sensitivity(network: Network, probe: Tensor, weights: list[Tensor], scales: list[float], step: Gradient) -> float:
    """How far this step would move the features, per unit of learning rate."""
    before, saved = network.cut.after(probe).features, [weight.clone() for weight in weights]
    for weight, scale, part in zip(weights, scales, step, strict=True):
        weight.sub_(part, alpha=PROBE_RATE * scale)
    shift = (network.cut.after(probe).features - before).square().mean().sqrt().item()
    torch._foreach_copy_(weights, saved)
    return max(shift, 1e-12) / PROBE_RATE
