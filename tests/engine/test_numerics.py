"""Each equation against a dense float64 result on a tiny problem."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from tiny import ARCHITECTURES, as_images, patterns, trained
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from unshortcut.algorithms.forget.cupid import sample_weights, sharpest, targeted_update
from unshortcut.engine.sharpness import sharpness
from unshortcut.models.classifier import Classifier
from unshortcut.numerics.curvature import (
    HeadHessian,
    gauss_newton_diagonal,
    hutchinson_diagonal,
    residuals,
    with_constant,
)
from unshortcut.numerics.linear_models import lasso_logistic
from unshortcut.numerics.projections import Subspace, fit_eraser, suppress
from unshortcut.numerics.sharpness import exact_sharpness, fast_sharpness
from unshortcut.numerics.tensors import convolution_patches, top_share


def small_convnet(classes=3):
    layers = [nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3, padding="same", groups=2)]
    layers += [nn.GroupNorm(2, 4), nn.Flatten(), nn.LayerNorm(36), nn.Linear(36, classes)]
    return nn.Sequential(*layers).double().eval()


def by_definition(model, image, label, radius):
    model = copy.deepcopy(model)
    loss = F.cross_entropy(model(image[None]), label[None])
    slope = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
    vector_to_parameters(parameters_to_vector(model.parameters()) + radius * slope / slope.norm(), model.parameters())
    return (F.cross_entropy(model(image[None]), label[None]) - loss).item()


@pytest.mark.parametrize(("form", "tolerance"), [(exact_sharpness, 1e-6), (fast_sharpness, 1e-3)])
def test_sharpness_matches_its_definition_and_leaves_the_weights(form, tolerance):
    model, inputs, labels = small_convnet(), torch.randn(6, 2, 6, 6).double(), torch.arange(6) % 3
    before = parameters_to_vector(model.parameters()).clone()
    expected = [by_definition(model, image, label, 1e-5) for image, label in zip(inputs, labels, strict=True)]
    assert form(model, list(model.parameters()), inputs, labels, 1e-5).tolist() == pytest.approx(expected, tolerance)
    assert torch.equal(parameters_to_vector(model.parameters()), before)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fast_sharpness_ranks_images_as_the_exact_form_does(name):
    model = Classifier(trained(ARCHITECTURES[name], patterns(10, 1), 10), torch.randn(2, 3, 16, 16))
    images = as_images(patterns(5, 0))
    exact = sharpness(model, images, exact=True)
    fast = sharpness(model, images)
    assert torch.corrcoef(torch.stack([each.argsort().argsort().double() for each in (exact, fast)]))[0, 1] > 0.99


def test_sharpness_separates_images_whose_float32_loss_is_zero():
    model, inputs = nn.Linear(1, 2, bias=False), torch.tensor([[30.0], [40.0]])
    model.weight.data = torch.tensor([[1.0], [-1.0]])
    labels = torch.zeros(2, dtype=torch.long)
    assert F.cross_entropy(model(inputs), labels) == 0
    for form in (exact_sharpness, fast_sharpness):
        omega = form(model, [model.weight], inputs, labels, 1e-3)
        assert omega[0] > omega[1] > 0


def dense_hessian_diagonal(model, image, label):
    names, shapes = zip(*((name, p.shape) for name, p in model.named_parameters()), strict=True)

    def loss(flat):
        parts = [part.view(shape) for part, shape in zip(flat.split([s.numel() for s in shapes]), shapes, strict=True)]
        return F.cross_entropy(functional_call(model, dict(zip(names, parts, strict=True)), image), label)

    return torch.autograd.functional.hessian(loss, parameters_to_vector(model.parameters())).diag()


@pytest.mark.parametrize(("classes", "repeats", "tolerance"), [(3, 1, 1e-10), (12, 150, 0.1)])
def test_gauss_newton_is_the_hessian_diagonal_of_a_relu_network(classes, repeats, tolerance):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, classes)).double()
    image, generator = torch.randn(1, 3).double(), torch.Generator().manual_seed(0)
    draws = [gauss_newton_diagonal(model(image)[0], list(model.parameters()), generator) for _ in range(repeats)]
    ours = torch.stack([parameters_to_vector(draw) for draw in draws]).mean(0)
    expected = dense_hessian_diagonal(model, image, torch.tensor([0]))
    assert (ours - expected).norm() < tolerance * expected.norm()


def test_hutchinson_approaches_the_hessian_diagonal():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)).double()
    image, label = torch.randn(1, 2).double(), torch.tensor([1])
    ours = hutchinson_diagonal(model(image), label, list(model.parameters()), torch.Generator().manual_seed(0), 2000)
    expected = dense_hessian_diagonal(model, image, label)
    assert (parameters_to_vector(ours) - expected).norm() < 0.15 * expected.norm()


def test_the_targeted_update_is_cupids_equation_5():
    forget, weighted, causal = torch.randn(3, 10).double()
    inside = torch.rand(10) > 0.5
    projector = torch.outer(causal, causal) / causal.dot(causal)
    expected = projector @ weighted * inside + (forget - projector @ forget) * ~inside
    ours = targeted_update(*(list(each.split([4, 6])) for each in (forget, weighted, causal, inside)))
    torch.testing.assert_close(torch.cat(ours), expected)
    assert torch.equal(targeted_update([forget], [weighted], [causal * 0], [inside])[0], forget * ~inside)


def test_the_causal_set_rounds_up_and_weights_have_mean_one():
    assert sharpest(torch.tensor([0.0, 2.0, 2.0, 1.0]), 30).tolist() == [1, 2]
    assert sample_weights(torch.tensor([-1.0, 1.0, 5.0])).tolist() == [0, 0.5, 2.5]
    assert sample_weights(torch.zeros(2)).tolist() == [1, 1]


def test_a_mask_has_its_exact_size_even_when_scores_tie():
    masks = top_share([torch.tensor([0.0, 3.0, 0.0]), torch.tensor([[0.0, 0.0, 1.0]])], 0.5)
    assert [mask.tolist() for mask in masks] == [[True, True, False], [[False, False, True]]]


def test_conjugate_gradients_and_influence_match_the_dense_hessian():
    features, labels, head = with_constant(torch.randn(30, 4)), torch.arange(30) % 3, torch.randn(3, 5).double()
    dense = torch.autograd.functional.hessian(lambda w: F.cross_entropy(features @ w.T, labels), head).view(15, 15)
    target, hessian = torch.randn(3, 5).double(), HeadHessian(head, features, 1e-2)
    solved = torch.linalg.solve(dense + 1e-2 * torch.eye(15).double(), target.flatten())
    torch.testing.assert_close(hessian.solve(target).flatten(), solved, rtol=1e-5, atol=1e-5)
    slopes = torch.autograd.functional.jacobian(
        lambda w: F.cross_entropy(features @ w.T, labels, reduction="none"), head
    )
    torch.testing.assert_close(residuals(head, features, labels)[:, :, None] * features[:, None], slopes)
    torch.testing.assert_close(
        hessian.influence(target, features, labels), -slopes.flatten(1) @ solved, rtol=1e-5, atol=1e-4
    )


def test_leace_makes_the_concepts_means_agree_and_folds_into_a_head():
    concept = torch.arange(90) % 3
    features = (torch.randn(90, 6) + 2 * F.one_hot(concept, 6)).double()
    eraser = fit_eraser(features, [concept], torch.full((90,), 1 / 90, dtype=torch.float64), 0.1)

    def spread(values):
        return torch.stack([values[concept == value].mean(0) for value in range(3)]).std(0).max()

    assert spread(features) > 1
    assert spread(eraser(features)) < 1e-9
    weight, bias = torch.randn(2, 6).double(), torch.randn(2).double()
    torch.testing.assert_close(
        F.linear(features, *eraser.fold_into(weight, bias)), F.linear(eraser(features), weight, bias)
    )


@pytest.mark.parametrize("samples", [4, 20])
def test_projection_matches_the_dense_formula(samples):
    def dense(inputs, alpha):
        _, values, axes = torch.linalg.svd(inputs.double(), full_matrices=False)
        shares = values**2 / (values**2).sum()
        return axes.T @ torch.diag(alpha * shares / ((alpha - 1) * shares + 1)) @ axes

    forget, retain, weight, one = torch.randn(samples, 8), torch.randn(samples, 8), torch.randn(3, 8), torch.eye(8)
    expected = weight.double() @ (one - dense(forget, 3) @ (one - dense(retain, 100))).T
    torch.testing.assert_close(suppress(weight, Subspace.of(forget), Subspace.of(retain), 3, 100), expected.float())


def test_patches_times_the_kernel_are_the_convolution():
    layer, maps = nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (1, 2), bias=False), torch.randn(2, 3, 7, 6)
    patches = convolution_patches(maps, layer.kernel_size, layer.stride, layer.padding, layer.dilation).flatten(3)
    torch.testing.assert_close((patches @ layer.weight.movedim(1, -1).flatten(1).T).movedim(-1, 1), layer(maps))


@pytest.mark.filterwarnings("ignore")
def test_the_lasso_agrees_with_scikit_learn():
    labels = torch.arange(90) % 3
    features = (torch.randn(90, 6) + F.one_hot(labels, 6)).double()
    theirs = LogisticRegression(C=0.2, l1_ratio=1, solver="saga", tol=1e-8, max_iter=5000)
    if getattr(theirs, "penalty", None) == "l2":
        theirs.set_params(penalty="elasticnet")
    weights, _ = lasso_logistic(features[None], labels[None], 3, 0.2)
    assert weights[0].numpy() == pytest.approx(theirs.fit(features, labels).coef_, abs=5e-3)
