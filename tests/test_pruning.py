"""`anchored` switches off the units that specialise in the class, where the architecture allows it."""

import pytest
import torch
from tiny import Plain, accuracy, changed, patterns, resnet, trained, transformer
from torch import nn

import unshortcut
from unshortcut.algorithms import pruning
from unshortcut.models.classifier import Classifier
from unshortcut.models.head import Head

TRAIN, TEST = patterns(60, 0), patterns(40, 1)


@torch.no_grad()
def features_of(module):
    return Classifier(module.cpu(), TEST.tensors[0][:2])(TEST.tensors[0]).features


class StrongSkip(nn.Module):
    """Its last layer has a skip connection that is far larger than any feature, at one of 64 positions."""

    def __init__(self):
        super().__init__()
        self.body, self.hidden, self.out = Plain(32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.register_buffer("skip", 300 * (torch.arange(64) == 0).float())

    def forward(self, x):
        return self.out((self.hidden(self.body(x))[..., None] + self.skip).relu().mean(2))


@pytest.mark.parametrize("architecture", [resnet, Plain, StrongSkip])
def test_the_most_selective_units_go_silent_only_with_pruning(architecture):
    model = trained(architecture, TRAIN, 80)
    pruned, unpruned = (unshortcut.forget(model, TRAIN, 0, options={"prune": share}) for share in (1, 0))
    before = features_of(model)
    excess = (before[:40].mean(0) - before[40:].mean(0)) / (before[40:].std(0) + 1e-6)
    selective = excess.topk(len(excess) // 5).indices
    assert not features_of(pruned.model)[:, selective].any() and features_of(unpruned.model)[:, selective].any()
    assert 0 == unpruned.record["details"]["pruned_units"] < pruned.record["details"]["pruned_units"]
    assert pruned.record["details"]["pruned_units"] <= before.shape[1] / 4
    assert accuracy(pruned.model, TEST, [1, 2, 3]) >= 95


def mixed():
    """The last bias does not belong to the unit at its own position."""
    mixer = nn.Linear(32, 32, bias=False)
    return nn.Sequential(Plain(32), nn.ReLU(), mixer, nn.ReLU(), nn.Linear(32, 4))


@pytest.mark.parametrize("architecture", [transformer, mixed])
def test_a_model_whose_units_cannot_be_switched_off_is_left_as_it_was(architecture):
    model = trained(architecture, TRAIN)
    pruned, unpruned = (unshortcut.forget(model, TRAIN, 0, options={"prune": x, "layers": 1}) for x in (1, 0))
    assert not changed(pruned.model.cpu(), unpruned.model)


def test_pruning_that_harms_the_other_classes_is_undone(monkeypatch):
    monkeypatch.setattr(pruning, "hand_over", lambda head, *_: head.assign(-head.weight, head.bias))
    result = unshortcut.forget(trained(Plain, TRAIN), TRAIN, 0)
    assert result.record["details"] == {"anchors": "real", "strength": 1, "pruned_units": 0}
    assert accuracy(result.model.cpu(), TEST, [1, 2, 3]) >= 95


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_hand_over_matches_a_dense_ridge_regression(has_bias):
    torch.manual_seed(0)
    head, features, units = Head((nn.Linear(12, 3, has_bias),)), torch.rand(9, 12), torch.arange(12) < 4
    weight, dense = head.weight.detach().double(), features.double()
    kept, lost = dense[:, 4:], dense[:, :4] @ weight[:, :4].T
    centred = kept - kept.mean(0) if has_bias else kept
    gram = centred.T @ centred
    change = torch.linalg.solve(gram + gram.diag().mean() * torch.eye(8), centred.T @ lost)
    expected = kept @ weight[:, 4:].T + centred @ change + (head.bias + lost.mean(0) if has_bias else 0)
    pruning.hand_over(head, units, features)
    torch.testing.assert_close(head(features).double(), expected, atol=1e-5, rtol=0)
