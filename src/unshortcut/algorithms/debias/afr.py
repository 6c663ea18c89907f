from dataclasses import dataclass

import torch
from torch import Tensor

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.selection import cross_fit, given_or, grid
from unshortcut.numerics.curvature import residuals, with_constant
from unshortcut.options import bounded


@dataclass(frozen=True)
class AfrOptions:
    gamma: float | None = bounded(None)
    # The pull towards the original head.
    penalty: float | None = bounded(None)
    lr: float = bounded(0.01)
    steps: int = bounded(500, least=1)


@method("afr", "debias", needs=("head-bias",))
def afr(job: Job, options: AfrOptions) -> Outcome:
    """Refit the head with more weight on images that the model gets wrong (Qiu et al., 2023)."""
    head = job.model.linear_head

    @torch.no_grad()
    def fit(images: Images, gamma: float, penalty: float) -> None:
        features, logits = job.original.outputs(images)
        features, labels = with_constant(features).float(), images.labels
        weights = error_weights(logits, labels, gamma)[:, None]
        current = start = torch.cat([head.weight, head.bias[:, None]], dim=1).cpu()
        for _ in range(options.steps):
            slope = (weights * residuals(current, features, labels)).T @ features + 2 * penalty * (current - start)
            current = current - options.lr * slope / slope.norm().clamp(min=1)
        head.assign(current[:, :-1], current[:, -1])

    settings = grid(gamma=given_or(options.gamma, 0.0, 1.0, 2.0, 4.0, 8.0), penalty=given_or(options.penalty, 0.0, 0.1))
    # The paper holds out part of train. A given model has seen all of it, so this fits on validation images.
    return cross_fit(job, job.predict_by_head, settings, fit, folds=2)


def error_weights(logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """exp(-gamma * p(y | x)) / class count, scaled to sum to 1."""
    confidence = logits.softmax(1).gather(1, labels[:, None])[:, 0]
    return (-gamma * confidence - labels.bincount()[labels].log()).softmax(0)
