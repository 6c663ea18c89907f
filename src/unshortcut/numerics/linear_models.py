"""Linear classifiers on frozen features."""

import math

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

# The prior variance of a logit.
LOGIT_VARIANCE = 16.0
LOGISTIC_ITERATIONS, LOGISTIC_ROWS = 60, 8192
MAX_TEMPERATURE = 10.0
LASSO_ITERATIONS = 150
REWEIGHTED_ITERATIONS = (25, 8, 8, 8, 8)
ITERATIONS = 30
# Strong, since a few images stand for a whole group.
BALANCED_PENALTY = 0.3


def standardiser(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the spread to divide by. A constant feature gets a spread of 1."""
    spread = features.std(0, correction=0)
    return features.mean(0), spread.where(spread > 1e-12, 1.0)


def standardised(features: Tensor) -> Tensor:
    """Each feature at mean 0 and spread 1, in float64. One that varies only by rounding becomes 0."""
    features = features.double()
    spread = features.std(0, correction=0)
    varies = spread > 1e-6 * features.abs().amax(0)
    return (features - features.mean(0)) / spread.where(varies, torch.inf)


def ridge(inputs: Tensor, targets: Tensor, penalty: float, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Minimise the sum of weights x squared errors + penalty |W|^2, and return W and the bias, in float64.

    A prediction is `inputs @ W + bias`.
    """
    inputs, targets = inputs.double(), targets.double()
    weights = torch.ones_like(inputs[:, 0]) if weights is None else weights.double()
    input_mean, target_mean = (weights @ each / weights.sum() for each in (inputs, targets))
    design, aims = weights.sqrt()[:, None] * (inputs - input_mean), weights.sqrt()[:, None] * (targets - target_mean)
    # Whichever of the two equal forms has the smaller system.
    is_dual = len(design) < design.shape[1]
    gram = design @ design.T if is_dual else design.T @ design
    gram.diagonal().add_(penalty)
    matrix = design.T @ torch.linalg.solve(gram, aims) if is_dual else torch.linalg.solve(gram, design.T @ aims)
    return matrix, target_mean - input_mean @ matrix


def ridge_scores(known: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
    """Class scores by ridge regression on standardised features, which rescaling a feature cannot fool."""
    known, unknown = standardised(torch.cat([known, unknown])).split([len(known), len(unknown)])
    matrix, bias = ridge(known, F.one_hot(labels), known.shape[1])
    return unknown @ matrix + bias


def logistic(features: Tensor, truth: Tensor, class_count: int, *, has_bias: bool = True) -> tuple[Tensor, Tensor]:
    """Minimise the sum of cross-entropies + width |W|^2 / (2 LOGIT_VARIANCE), on features scaled to a spread of 1.

    `truth` is a class for each row, or a row of flags for the multi-label task. Returns the weight and the bias.
    """
    count, width = features.shape
    mean = features.mean(0) * has_bias
    spread = (features - mean).square().mean().sqrt().clamp(min=1e-12)
    design = F.pad((features - mean) / spread, (0, 1), value=float(has_bias))
    penalty = F.pad(design.new_full((width,), width / LOGIT_VARIANCE), (0, 1))
    head = design.new_zeros(class_count, width + 1)

    def objective() -> Tensor:
        total, slope = (penalty * head.square()).sum() / 2, penalty * head
        for inputs, aims in zip(design.split(LOGISTIC_ROWS), truth.split(LOGISTIC_ROWS), strict=True):
            logits = inputs @ head.T
            if aims.ndim == 1:
                total += F.cross_entropy(logits, aims, reduction="sum")
                slope += (logits.softmax(1) - F.one_hot(aims, class_count)).T @ inputs
            else:
                total += F.binary_cross_entropy_with_logits(logits, aims.to(logits), reduction="sum")
                slope += (logits.sigmoid() - aims.to(logits)).T @ inputs
        head.grad = slope / count
        return total / count

    torch.optim.LBFGS([head], max_iter=LOGISTIC_ITERATIONS, history_size=10, line_search_fn="strong_wolfe").step(
        objective
    )
    weight = head[:, :-1] / spread
    return weight, head[:, -1] - weight @ mean


def fitted_temperature(logits: Tensor, truth: Tensor) -> float:
    """What to divide the logits by for the least cross-entropy (Guo et al., 2017). `truth` is as for `logistic`.

    The labels are smoothed as Platt did, or a set without a mistake would ask for complete certainty.
    """
    logits, doubt = logits.double(), 1 / (len(logits) + 2)

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        if truth.ndim == 1:
            return F.cross_entropy(scaled, truth, label_smoothing=doubt).item()
        return F.binary_cross_entropy_with_logits(scaled, (truth.double() - doubt).abs()).item()

    bound = math.log(MAX_TEMPERATURE)
    return round(math.exp(minimize_scalar(loss, bounds=(-bound, bound), method="bounded").x), 3)


def lasso_logistic(
    features: Tensor, labels: Tensor, class_count: int, strength: float, iterations: int = LASSO_ITERATIONS
) -> tuple[Tensor, Tensor]:
    """Minimise sum of cross-entropies + |W|_1 / strength for each of a stack of training sets, by FISTA.

    `features` is (sets, images, width). Returns the stacked weights and biases.
    """
    design = F.pad(features, (0, 1), value=1.0)
    targets = F.one_hot(labels, class_count).to(design)
    # The softmax's curvature is at most a half.
    step = 2 / torch.linalg.matrix_norm(design, ord=2).square()[:, None, None]
    shrink = step / strength * F.pad(torch.ones_like(features[0, 0]), (0, 1))
    head = ahead = design.new_zeros(len(design), class_count, design.shape[2])
    for iteration in range(iterations):
        moved = ahead - step * (((ahead @ design.mT).softmax(1) - targets.mT) @ design)
        previous, head = head, moved.sign() * (moved.abs() - shrink).clamp(min=0)
        ahead = head + iteration / (iteration + 3) * (head - previous)
    return head[..., :-1], head[..., -1]


def worst_group_logistic(
    features: Tensor, labels: Tensor, groups: Tensor, class_count: int, penalty: float, caution: float
) -> tuple[Tensor, Tensor]:
    """L2 logistic regression, refitted a few times with weight shifted to the groups whose loss is highest."""
    mean, spread = standardiser(features)
    # A feature that is nearly always 0 would otherwise be blown up.
    spread = spread + 0.05 * features.std()
    design, sizes = F.pad((features - mean) / spread, (0, 1), value=1.0), groups.bincount()
    head, priority = torch.zeros(class_count, design.shape[1], requires_grad=True), torch.zeros(len(sizes))

    def group_losses() -> Tensor:
        losses = F.cross_entropy(design @ head.T, labels, reduction="none")
        return torch.zeros(len(sizes)).index_add(0, groups, losses) / sizes

    def objective() -> Tensor:
        loss = priority.softmax(0) @ group_losses() + penalty * head[:, :-1].square().sum()
        head.grad = torch.autograd.grad(loss, head)[0]
        return loss.detach()

    for iterations in REWEIGHTED_ITERATIONS:
        torch.optim.LBFGS([head], max_iter=iterations, line_search_fn="strong_wolfe").step(objective)
        excess = group_losses().detach() + caution / sizes.sqrt()
        # The bound keeps one hopeless group from taking all the weight.
        priority += 2 * (excess - excess.mean()).clamp(-0.25, 0.25)
    weight = head.detach()[:, :-1] / spread
    return weight, head.detach()[:, -1] - weight @ mean


def balanced_logistic(features: Tensor, labels: Tensor, groups: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Logistic regression in which every group has the same total weight."""
    weights = 1 / groups.bincount()[groups].double()
    return invariant_logistic(features, labels, weights / weights.sum(), features[:0], class_count, BALANCED_PENALTY)


def invariant_logistic(
    features: Tensor, labels: Tensor, weights: Tensor, differences: Tensor, class_count: int, penalty: float
) -> tuple[Tensor, Tensor]:
    """Minimise sum(weights x cross-entropies) + penalty |W|^2 + mean |W d|^2, and return the weight and the bias.

    Each row d of `differences` is an image's features less its copy's (Heinze-Deml and Meinshausen, 2021). There may
    be none. W is penalised on standardised features.
    """
    mean = features.mean(0)
    # A feature that is nearly always 0 would otherwise be blown up.
    spread = features.std(0, correction=0) + 0.05 * features.std() + 1e-12
    design, shifts = (features - mean) / spread, differences / spread
    stiffness = shifts.T @ shifts / max(len(shifts), 1) + penalty * torch.eye(len(mean)).to(design)
    # In a basis that makes the curvature about even, a few steps suffice.
    values, vectors = torch.linalg.eigh(stiffness + design.T @ (weights.to(design)[:, None] * design) / 20)
    basis = vectors / values.clamp(min=1e-6).sqrt()
    design, stiffness = design @ basis, basis.T @ stiffness @ basis
    head = design.new_zeros(class_count, len(mean) + 1).requires_grad_()

    def objective() -> Tensor:
        matrix, bias = head[:, :-1], head[:, -1]
        losses = F.cross_entropy(design @ matrix.T + bias, labels, reduction="none")
        loss = weights.to(losses) @ losses + (matrix @ stiffness * matrix).sum()
        head.grad = torch.autograd.grad(loss, head)[0]
        return loss.detach()

    torch.optim.LBFGS([head], max_iter=ITERATIONS, line_search_fn="strong_wolfe").step(objective)
    weight = head.detach()[:, :-1] @ basis.T / spread
    return weight, head.detach()[:, -1] - weight @ mean
