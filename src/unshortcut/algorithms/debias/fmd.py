"""Fast Model Debiasing (Chen et al., 2023). Only the head moves."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.caveats import caveat
from unshortcut.datasets.groups import attribute_ids, balancing_weights, group_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import cross_fit, given_or, grid
from unshortcut.errors import InputError
from unshortcut.numerics.curvature import HeadHessian, residuals, with_constant
from unshortcut.options import bounded

NO_PAIRS = caveat("no-counterfactual-pairs")

MAX_HALVINGS = 20
MAX_PAIRS = 2000


@dataclass(frozen=True)
class FmdOptions:
    # "newton" fits the counterfactual set. "swap" trades the most harmful images for their counterfactuals.
    update: Literal["newton", "swap"] | None = None
    damping: float | None = bounded(None, above=0)
    harmful_share: float = bounded(0.25, above=0, most=1)
    hessian_images: int = bounded(1024, least=1)


@method("fmd", "debias", needs=("attributes", "head-bias"))
def fmd(job: Job, options: FmdOptions) -> Outcome:
    """Rank images by their influence on the bias, and take one Newton step (Chen et al., 2023)."""
    has_pairs = len(counterfactual_pairs(job.train + job.val, job.attributes)[0]) > 0
    if options.update == "swap" and not has_pairs:
        raise InputError(
            "fmd with update=swap needs counterfactual pairs: rows with the same label and the same value in "
            "a 'pair' column. These work without: fmd with update=newton, dfr, leace."
        )
    if not has_pairs:
        job.notes.add(NO_PAIRS, "DATA has no counterfactual pairs, so fmd used group-balanced validation images.")
    head = job.model.linear_head
    start = torch.cat([head.weight, head.bias[:, None]], dim=1).detach().cpu().double()
    sample = job.train.sample(options.hessian_images, job.generator)
    details: dict[str, Any] = {"counterfactuals": "pairs" if has_pairs else "group-balanced", "most_harmful_rows": []}

    def features_of(images: Images) -> Tensor:
        return with_constant(job.original.outputs(images).features)

    def fit(val: Images, update: str, damping: float) -> None:
        hessian = HeadHessian(start, features_of(sample), damping)
        left, right = (side[:MAX_PAIRS] for side in counterfactual_pairs(job.train + val, job.attributes))
        images = left + right if len(left) else val
        features, labels = features_of(images), images.labels
        weights = balancing_weights(group_ids(images, job.attributes))
        bias_gradient = _bias_gradient(start, features, labels, group_ids(images, job.attributes), len(left))
        influence = hessian.influence(bias_gradient, hessian.features, sample.labels)
        details["most_harmful_rows"] = sample[influence.argsort(descending=True)[:10]].table.index.tolist()
        if update == "swap" and len(left):
            step = _swap_step(hessian, bias_gradient, features, labels, options.harmful_share) / len(job.train)
        else:
            step = -hessian.solve((weights[:, None] * residuals(start, features, labels)).T @ features)
        moved = start + _shortened(step, start, features, labels, weights)
        head.assign(moved[:, :-1], moved[:, -1])

    updates = given_or(options.update, "newton", *(["swap"] if has_pairs else []))
    settings = grid(update=updates, damping=given_or(options.damping, 1e-3, 1e-2, 1e-1, 1.0))
    outcome = cross_fit(job, job.predict_by_head, settings, fit, folds=2)
    outcome.details = details
    return outcome


def counterfactual_pairs(images: Images, attributes: list[str]) -> tuple[Images, Images]:
    """Rows that share a `pair` value and a label and differ in the attribute, as two aligned selections."""
    if "pair" not in images.table:
        return images[:0], images[:0]
    columns = {"label": images.labels.numpy(), "value": attribute_ids(images, attributes).numpy()}
    rows = pd.DataFrame(columns | {"pair": images.table["pair"].to_numpy()}).reset_index()
    rows = rows[rows["pair"] != ""].drop_duplicates(["pair", "label", "value"])
    joined = rows.merge(rows, on=["pair", "label"]).query("value_x < value_y")
    return images[joined["index_x"].to_numpy()], images[joined["index_y"].to_numpy()]


def _bias_gradient(head: Tensor, features: Tensor, labels: Tensor, groups: Tensor, pairs: int) -> Tensor:
    """The gradient of the mean |p(y|x) - p(y|x~)| over pairs, or else of the spread of p(y|x) over groups."""
    head = head.clone().requires_grad_()
    confidence = (features @ head.T).softmax(1).gather(1, labels[:, None])[:, 0]
    if pairs:
        gaps = confidence[:pairs] - confidence[pairs:]
    else:
        by_group, by_class = (
            (torch.zeros(int(keys.max()) + 1).double().index_add(0, keys, confidence) / keys.bincount().clamp(min=1))[
                keys
            ]
            for keys in (groups, labels)
        )
        gaps = by_group - by_class
    return torch.autograd.grad(gaps.abs().mean(), head)[0]


def _swap_step(hessian: HeadHessian, bias_gradient: Tensor, features: Tensor, labels: Tensor, share: float) -> Tensor:
    """H^-1 sum(grad l(z) - grad l(z~)) over the most harmful z. Image i's counterfactual is half the set away."""
    count = len(labels)
    partner = (torch.arange(count) + count // 2) % count
    influence = hessian.influence(bias_gradient, features, labels)
    harmful = (influence - influence[partner]).argsort(descending=True)[: math.ceil(share * count / 2)]
    errors = residuals(hessian.head, features, labels)
    return hessian.solve(
        errors[harmful].T @ features[harmful] - errors[partner[harmful]].T @ features[partner[harmful]]
    )


def _shortened(step: Tensor, head: Tensor, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Halve the step for as long as that lowers the loss on the counterfactual set."""
    lengths = [0.5**halvings for halvings in range(MAX_HALVINGS)] + [0.0]
    logits, change = features @ head.T, features @ step.T
    return step * min(
        lengths,
        key=lambda t: (weights @ F.cross_entropy(logits + t * change, labels, reduction="none")).item(),
    )
