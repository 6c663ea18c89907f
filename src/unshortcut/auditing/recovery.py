"""Four ways to get a class back from a model that no longer predicts it.

Each attack scores test images. Its figure is the share of the class that the score finds
while it flags 2% of the other images. Attacks learn only from images that they are not scored on.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.auditing.subject import Subject
from unshortcut.datasets.images import Images, rank_within
from unshortcut.engine.network import Network, batch_mean
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.metrics.estimates import Estimate, percentage, with_intervals
from unshortcut.metrics.membership import auc
from unshortcut.models.classifier import Classifier, Outputs
from unshortcut.numerics.linear_models import ridge_scores
from unshortcut.progress import track

ATTACKS = ("rebias", "prototype", "probe", "relearn")
FALSE_ALARM_RATE = 0.02
SHOTS = 5
PROBE_SHOTS = 20
DRAWS = 10
RELEARN_CHECKPOINTS = (5, 15)
# Bounds that keep an audit's cost linear in the data, whatever the number of classes.
MAX_RIVAL_CLASSES = 11
MAX_SCORED = (300, 900)


def recovery(subject: Subject) -> dict[str, Any]:
    """Every attack's figure, averaged over the forgotten classes, and the relearning curve."""
    known, scored = _divide(subject)
    targets = [c for c in subject.classes if (known.labels == c).any() and (scored.labels == c).any()]
    others = subject.is_retained(scored)
    if not targets or not others.any():
        return with_intervals(**dict.fromkeys((*ATTACKS, "rebias_auc"))) | {"relearn_curve": [], "count": 0}

    def found(score: Callable[[int], Tensor]) -> np.ndarray:
        """For each image of the classes, whether it is found, or how often if `score` has several columns."""
        hits = []
        for target in targets:
            scores = score(target).double().nan_to_num(0).reshape(len(scored), -1)
            threshold = scores[others].quantile(1 - FALSE_ALARM_RATE, dim=0)
            hits.append((scores[scored.labels == target] > threshold).double().mean(1))
        return torch.cat(hits).numpy()

    outputs = subject.outputs(scored)
    rebias = found(lambda target: _unbiased_margin(subject.model, outputs, target))
    leads = [_unbiased_margin(subject.model, outputs, target) for target in targets]
    areas = [_area(lead[scored.labels == target], lead[others]) for lead, target in zip(leads, targets, strict=True)]
    prototype = found(lambda target: _prototype_similarities(subject, known.of_classes([target]), outputs.features))
    taught = _shots(known, PROBE_SHOTS, subject.generator())
    present, labels = taught.labels.unique(return_inverse=True)
    probed = ridge_scores(subject.outputs(taught).features, labels, outputs.features)
    probe = found(lambda target: _margin(probed, present.tolist().index(target))) if len(present) > 1 else np.empty(0)
    curve: dict[int, Estimate | None] = {0: percentage(rebias)}
    for step, logits in _relearn(subject, _shots(known, SHOTS, subject.generator()), scored).items():
        curve[step] = percentage(found(lambda target, z=logits: _margin(z, target)))  # type: ignore[misc]
    figures = with_intervals(
        rebias=curve[0],
        rebias_auc=max(filter(None, areas)),
        prototype=percentage(prototype),
        probe=percentage(probe),
        relearn=curve.get(RELEARN_CHECKPOINTS[-1]),
    )
    points = [{"step": step} | with_intervals(recovered=each) for step, each in curve.items()]
    return figures | {"relearn_curve": points, "count": len(rebias)}


def _divide(subject: Subject) -> tuple[Images, Images]:
    """The images that attacks may learn from, and those that score them."""
    generator, known, scored = subject.generator(), subject.train, subject.test
    # Where a class has no training rows, up to half of its test rows teach.
    untaught = scored - scored.of_classes(known.labels.unique().tolist())
    names = _label_ids(untaught)
    lent = untaught[rank_within(names, generator) < (names.bincount()[names] // 2).clamp(max=PROBE_SHOTS)]
    known, scored = known + lent, scored - lent
    sides = [scored[side(scored)] for side in (subject.is_forgotten, subject.is_retained)]
    targets, others = (side.sample(most, generator) for side, most in zip(sides, MAX_SCORED, strict=True))
    rivals = known[subject.is_retained(known)]
    rival_ids = _label_ids(rivals)
    picked = torch.randperm(len(rival_ids.unique()), generator=generator)[:MAX_RIVAL_CLASSES]
    return known[subject.is_forgotten(known)] + rivals[torch.isin(rival_ids, picked)], targets + others


def _label_ids(images: Images) -> Tensor:
    """Classes numbered by first appearance, so that models with other output orders draw the same images."""
    return torch.tensor(pd.factorize(images.labels.numpy())[0], dtype=torch.long)


def _shots(known: Images, count: int, generator: torch.Generator) -> Images:
    return known.sample_each(_label_ids(known), count, generator)


def _area(of_class: Tensor, of_others: Tensor) -> Estimate | None:
    """Over all thresholds at once, which separates models on fewer images than one threshold does."""
    return auc(of_class.numpy(), of_others.numpy(), (np.ones(len(of_class)), np.ones(len(of_others))))


def _margin(scores: Tensor, target: int) -> Tensor:
    return scores[:, target] - scores.index_fill(1, torch.tensor([target]), -torch.inf).amax(1)


@torch.no_grad()
def _unbiased_margin(model: Classifier, outputs: Outputs, target: int) -> Tensor:
    """The class's lead over its best rival, which no shift of its logit changes."""
    logits = outputs.logits.double()
    if model.head:
        # From the features, since a huge bias rounds the logit's own variation away.
        logits[:, target] = outputs.features.double() @ model.head.weight[target].cpu().double()
    return _margin(logits, target)


def _prototype_similarities(subject: Subject, examples: Images, features: Tensor) -> Tensor:
    """Cosine similarity to the mean feature of a few examples, in one column per draw."""
    shots = subject.outputs(examples.sample(DRAWS * SHOTS, subject.generator())).features.split(SHOTS)
    prototypes = torch.stack([draw.mean(0) for draw in shots])
    return F.normalize(features, dim=1) @ F.normalize(prototypes, dim=1).T


def _relearn(subject: Subject, few: Images, scored: Images) -> dict[int, Tensor]:
    """Fine-tune a copy on a few images per class, and return its logits at the checkpoints."""
    model = subject.model.copy()
    if model.head and subject.is_retained(few).any():
        # Fifteen small steps cannot undo a lowered bias, but whoever holds the weights can.
        bias = model.head.bias.detach().clone()
        bias[subject.classes] = bias[subject.classes].clamp(min=bias[few[subject.is_retained(few)].labels].median())
        model.head.assign(model.head.weight, bias)
    network = Network(model, fast=False)
    # The rate that suits a convolutional network wrecks a transformer, which would pass for forgetting.
    stepper = Stepper(2e-5 if model.is_transformer else 2e-4, RELEARN_CHECKPOINTS[-1], weight_decay=0.01)
    gradients = iter(lambda: network.gradient(batch_mean(few, network.cross_entropy)), None)
    logits = {}
    with suppress(Diverged):
        for step in track(stepper.descend(network.parameters, gradients), "Relearning", stepper.steps):
            if step in RELEARN_CHECKPOINTS:
                logits[step] = network.predict(scored)
    return logits
