"""The contract that every registered attack keeps."""

import copy
from functools import cache

import pytest
import torch
from tiny import ARCHITECTURES, Plain, as_images, changed, patterns, trained
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.auditing.attacks.registry import ATTACKS, attack, attacks_with
from unshortcut.auditing.classes.attack_inputs import AttackInputs
from unshortcut.auditing.subject import Subject
from unshortcut.metrics.detection import partial_auc
from unshortcut.models.classifier import Classifier
from unshortcut.records import Record


def faint(per_class, seed):
    """So noisy that no attack is at 100, where a change would not show."""
    inputs, labels = patterns(per_class, seed).tensors
    noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(seed + 50))
    return TensorDataset((inputs + 12 * noise) / 12, labels)


DATA = {"train": faint(100, 0), "test": faint(100, 1)}


@cache
def model_of(architecture):
    return trained(ARCHITECTURES[architecture], patterns(40, 0), 60)


def partial_auc_of(scores, is_class):
    return partial_auc(scores[:, is_class, 0], scores[:, ~is_class, 0])[0].item()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", ATTACKS)
def test_contract(name, architecture):
    """It finds a class that is there, not one that is only a label, and leaves the model as it was."""
    module = copy.deepcopy(model_of(architecture))

    def scene(train, test):
        images = as_images(TensorDataset(*map(torch.cat, zip(train, test, strict=True))))
        model = Classifier(module, train[0][:2])
        return AttackInputs.of(Subject(model, images[160:], images[:160], [0], [], [], Record(), 0))

    train, test = patterns(40, 0).tensors, patterns(40, 1).tensors
    real, again = scene(train, test), scene(train, test)
    scores = ATTACKS[name].run(real)
    assert scores.shape[1:] == (160, 1) and scores.isfinite().all()
    assert torch.equal(scores, ATTACKS[name].run(again)) and torch.equal(scores, ATTACKS[name].run(real))
    shuffled = scene(train, (test[0], test[1][torch.randperm(160, generator=torch.Generator().manual_seed(0))]))
    by_chance = partial_auc_of(ATTACKS[name].run(shuffled), shuffled.scored.labels == 0)
    assert partial_auc_of(scores, real.scored.labels == 0) > 50 > 25 > by_chance
    assert ATTACKS[name].summary and not changed(model_of(architecture), module)


def rescaled(model):
    for layer, following in ((model.conv1, model.conv2), (model.hidden, model.out)):
        scales = 2.0 ** torch.randint(-6, 7, (len(layer.weight),))
        layer.weight.data *= scales.view(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias.data *= scales
        following.weight.data /= scales.view(1, -1, *[1] * (following.weight.ndim - 2))
    return model


def permuted(model):
    for layer, following in ((model.conv1, model.conv2), (model.hidden, model.out)):
        order = torch.randperm(len(layer.weight))
        layer.weight.data, layer.bias.data = layer.weight.data[order], layer.bias.data[order]
        following.weight.data = following.weight.data[:, order]
    return model


def masked_under(top):
    def edit(model):
        model.out.bias.data[0] -= 200
        return nn.Sequential(model, top)

    return edit


@cache
def attacked(edit):
    torch.manual_seed(0)
    model = edit(trained(Plain, DATA["train"], 150))
    return unshortcut.audit(model, DATA, 0)["models"]["model"]["recovery"]


@pytest.mark.parametrize("edit", [rescaled, permuted, masked_under(nn.Softmax(1)), masked_under(nn.LogSoftmax(1))])
def test_an_edit_that_keeps_the_function_changes_no_attack(edit):
    plain, edited = ({name: each[name] for name in ATTACKS} for each in (attacked(copy.copy), attacked(edit)))
    assert 15 < plain["probe"] < 90
    assert edited == pytest.approx(plain, abs=3)


def test_outputs_access_opens_only_its_own_attacks_and_a_name_is_registered_once():
    assert {each.name for each in attacks_with("outputs")} == {"rebias", "readout"}
    assert {each.name for each in attacks_with("weights")} == set(ATTACKS)
    with pytest.raises(ValueError, match="Two attacks"):
        attack("probe", "weights")(ATTACKS["probe"].run)
