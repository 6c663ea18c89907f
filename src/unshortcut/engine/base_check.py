"""Tests of whether a base model was trained on the images to remove.

Neither test needs the original model or the removed images, so a replay can repeat them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.images import Images, rank_within
from unshortcut.engine.network import map_images
from unshortcut.metrics.detection import auc, chance_error, matching_weights
from unshortcut.models.bases.descent import is_related
from unshortcut.models.classifier import Classifier
from unshortcut.models.taps import Taps

# With more classes than this, a sample has too few images of each.
MAX_CLASSES = 20
KEPT_IMAGES, REMOVED_IMAGES, UNSEEN_IMAGES = 250, 150, 350
FOLDS = 4
# In standard errors. By chance, one test in 700 goes beyond it.
SIGNIFICANT = 3.0
# How far the AUC must lie above the early layers'. The removed images may be easier than most, so they need more.
MIN_GAP, MIN_GAP_OF_REMOVED = 0.05, 0.25


@dataclass(frozen=True)
class Activations:
    """The base's activations on some images, on the CPU."""

    early: Tensor
    features: Tensor
    logits: Tensor
    labels: Tensor
    # One column for each class.
    truth: Tensor


def knowledge_of(
    base: Classifier, heads: Sequence[Tensor], own_head: Tensor | None, kept: Images, removed: Images, unseen: Images
) -> str | None:
    """What shows that `base` was trained on the model's training images, if anything does.

    `heads` are the matrices that may be the base's own head, and `own_head` is the model's.
    """
    generator = torch.Generator().manual_seed(0)
    classes = list(dict.fromkeys([*removed.present, *kept.present]))[:MAX_CLASSES]
    kept, removed, unseen = (
        (chosen := images.of_classes(classes)).sample_evenly(chosen.labels, count, generator)
        for images, count in ((kept, KEPT_IMAGES), (removed, REMOVED_IMAGES), (unseen, UNSEEN_IMAGES))
    )
    if not len(kept) + len(removed):
        return None
    taps = Taps(base)
    seen = _read(taps, kept + removed)
    if own_head is None:
        # A model without a linear head, such as a prototype classifier, takes its last layer from the base too.
        predicts = _is_mostly_right(seen.logits, seen.truth)
    else:
        predicts = any(_predicts_labels(head, own_head, seen) for head in heads)
    if predicts:
        return "its own head predicts DATA's labels, as that of an earlier checkpoint of the model would"
    if len(unseen) < 2 * FOLDS:
        return None
    others, is_removed = _read(taps, unseen), np.arange(len(seen.labels)) >= len(kept)
    margins = {depth: _margins(depth, seen, others, generator) for depth in ("early", "features")}
    for tested, name, least in (
        (np.ones_like(is_removed), "the training images", MIN_GAP),
        (is_removed, "the removed images", MIN_GAP_OF_REMOVED),
    ):
        weights = matching_weights(seen.labels.numpy()[tested], others.labels.numpy())
        early, last = (auc(members[tested], rest, weights) for members, rest in margins.values())
        if early is None or last is None:
            continue
        # Easy images score high in the early layers too, which do not memorise.
        expected = 0.5 if torch.equal(seen.early, seen.features) else max(early.value, 0.5)
        if last.value - expected > max(least, SIGNIFICANT * chance_error(weights)):
            return f"its features tell {name} from unseen ones, with a membership AUC of {last.value:.2f}"
    return None


def _read(taps: Taps, images: Images) -> Activations:
    depths = ("early", "features", "logits")
    widths = [taps(taps.model.example)[depth].shape[1] for depth in depths]

    def compute(chunk: Images) -> Tensor:
        read = taps(chunk.inputs())
        return torch.cat([read[depth] for depth in depths], dim=1)

    early, features, logits = map_images(images, compute, "Checking the base").double().split(widths, dim=1)
    truth = images.truth if images.task.is_multi_label else F.one_hot(images.labels, taps.model.class_count)
    return Activations(early, features, logits, images.labels, truth.double())


def _predicts_labels(head: Tensor, own_head: Tensor, seen: Activations) -> bool:
    """A head that was never trained is no sign, even where the model's descends from it."""
    if head.shape[1] != own_head.shape[1]:
        return False
    shared = min(len(head), len(own_head))
    descends = is_related(head[:shared], own_head[:shared])
    if not descends and len(head) != len(own_head):
        return False
    # A distilled model has two heads with concatenated inputs. A single logit is the second class's.
    features = seen.features[:, -head.shape[1] :] - seen.features[:, -head.shape[1] :].mean(0)
    head = F.pad(head, (0, 0, 1, 0)) if len(own_head) == 1 == len(head) else head[:shared]
    head, truth = head.double(), seen.truth[:, : len(head)]
    # The covariance of the logits with the labels, term by term. For random weights, each sign is a coin's toss.
    terms = head * (truth.T @ features)
    score = float(terms.sum() / terms.norm().clamp_min(1e-300))
    if descends and score > SIGNIFICANT:
        return True
    return score > SIGNIFICANT - 1 and _is_mostly_right(features @ head.T, truth)


def _is_mostly_right(logits: Tensor, truth: Tensor) -> bool:
    """Whether the mean recall is nearer to perfect than to chance."""
    present = truth.any(0)
    picked = F.one_hot(logits.masked_fill(~present, -torch.inf).argmax(1), len(present))
    recalls = (picked * truth).sum(0)[present] / truth.sum(0)[present]
    return float(recalls.mean()) > (1 + 1 / max(len(recalls), 1)) / 2


def _margins(
    depth: str, seen: Activations, unseen: Activations, generator: torch.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """By how much each image lies nearer to its class's mean than to any other's.

    The means are of other unseen images, so they favour a training image only if the base does.
    """
    sides = [
        (getattr(side, depth), side.labels, rank_within(side.labels, generator) % FOLDS) for side in (seen, unseen)
    ]
    margins = [torch.zeros(len(labels), dtype=torch.float64) for _, labels, _ in sides]
    for fold in range(FOLDS):
        values, labels, folds = sides[1]
        known, members = values[folds != fold], F.one_hot(labels[folds != fold], seen.truth.shape[1]).double()
        if len(known) < 2:
            continue
        centre, spread = known.mean(0), known.std(0) + 0.1 * known.std(0).mean() + 1e-12
        means = F.normalize(members.T @ ((known - centre) / spread), dim=1)
        for margin, (values, labels, folds) in zip(margins, sides, strict=True):
            cosines = F.normalize((values[folds == fold] - centre) / spread, dim=1) @ means.T
            own = labels[folds == fold, None]
            margin[folds == fold] = cosines.gather(1, own)[:, 0] - cosines.scatter(1, own, -1).amax(1)
    return margins[0].numpy(), margins[1].numpy()
