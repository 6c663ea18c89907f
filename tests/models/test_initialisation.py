"""A fresh copy keeps nothing of the original, and no cache outlives the weights that it was made from."""

import pytest
import timm
import torch
from tiny import ARCHITECTURES, Plain, accuracy, changed, patterns, trained
from torch import nn
from torch.nn.utils import prune

import unshortcut
from unshortcut.models.classifier import Classifier
from unshortcut.models.initialisation import not_redrawn, reinitialise
from unshortcut.models.taps import Taps, channels_first


class Standardised(nn.Module):
    """Holds statistics of its data in each way that people do, beside constants."""

    def __init__(self, data):
        super().__init__()
        self.register_buffer("mean", data.mean(0))
        self.register_buffer("std", data.std(0))
        self.register_buffer("prototypes", data[:4].clone())
        self.register_buffer("class_counts", (data > 0).sum(0))
        self.register_buffer("typed", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("order", torch.tensor([2, 0, 1]))
        self.gamma, self.shift = nn.Parameter(data[4].clone()), nn.Parameter(data[5].clone())
        self.norm, self.out = nn.BatchNorm1d(3), nn.Linear(4, 2)
        self.norm(data)

    def forward(self, inputs):
        self.last = self.norm(self.gamma * (inputs[:, self.order] - self.mean) / self.std + self.shift) - self.typed
        return self.out(self.last @ self.prototypes.T)


def fresh(module):
    torch.manual_seed(1)
    return reinitialise(module)


def test_copies_of_models_that_saw_different_data_are_equal_and_keep_their_constants():
    torch.manual_seed(0)
    one, other = Standardised(torch.randn(50, 3)), Standardised(1 + torch.randn(50, 3))
    assert changed(one, other) >= {"mean", "std", "prototypes", "class_counts", "gamma", "norm.running_mean"}
    assert not changed(fresh(one), fresh(other)) and not changed(fresh(one), fresh(fresh(one)))
    assert not changed(fresh(one), one) & {"typed", "order"}
    assert fresh(one)(torch.randn(5, 3)).isfinite().all()


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_a_fresh_copy_does_not_depend_on_the_weights_or_their_layout(architecture):
    other = architecture().to(memory_format=torch.channels_last)
    for parameter in other.parameters():
        parameter.data += torch.rand(())
    assert not changed(fresh(architecture()), fresh(other))


def test_statistics_outside_the_state_dict_are_named():
    module, inputs = Standardised(torch.randn(50, 3)).eval(), torch.randn(2, 3)
    module(inputs)
    assert not_redrawn(module, lambda: module(inputs)) == []
    module.centre, module.limits = torch.randn(3), torch.tensor([0.0, 255.0])
    module.register_buffer("spread", torch.rand(3), persistent=False)
    assert not_redrawn(module, lambda: module(inputs)) == ["centre", "spread"]


@pytest.mark.parametrize("method", ["rewind", "retrain", "anchored", "delete"])
@pytest.mark.parametrize("is_permanent", [False, True])
def test_a_pruned_model_comes_back_as_sparse(is_permanent, method):
    data = {"train": patterns(40, 0), "val": patterns(25, 1)}
    model = trained(Plain, data["train"])
    names = ["conv2", "hidden", "out"]
    for layer in map(model.get_submodule, names):
        prune.l1_unstructured(layer, "weight", 0.5)
        if is_permanent:
            prune.remove(layer, "weight")
    options = {"epochs": 15, "lr": 3e-3, "augment": False} if method == "retrain" else None
    result = unshortcut.forget(model, data, 0, method=method, options=options)
    assert accuracy(result.model, data["val"], [0]) < 10 < 90 < accuracy(result.model, data["val"], [1, 2, 3])
    assert prune.is_pruned(result.model) != is_permanent
    assert [float((result.model.get_submodule(name).weight == 0).float().mean()) for name in names] == [0.5] * 3
    assert not any(each._backward_hooks for each in result.model.parameters())


def test_a_pruned_model_with_statistics_in_a_buffer_is_retrained_exactly_and_replays():
    class Centred(Plain):
        def forward(self, inputs):
            return super().forward(inputs - self.centre)

    data = {"train": patterns(20, 0), "val": patterns(10, 1), "test": patterns(5, 2)}
    centre, options = data["train"].tensors[0].mean((0, 2, 3), keepdim=True), {"epochs": 3, "lr": 3e-3}
    model = Centred()
    model.register_buffer("centre", centre)
    model = trained(lambda: model, data["train"])
    prune.l1_unstructured(model.hidden, "weight", 0.5)
    result = unshortcut.forget(model, data, 0, method="retrain", options=options)
    assert result.record["exact"] and not result.model.centre.any()
    assert unshortcut.audit(result.model, data, 0, replay=True)["replay"]["matches"]
    model.register_buffer("centre", centre, persistent=False)
    record = unshortcut.forget(model, data, 0, method="retrain", options=options).record
    assert not record["exact"] and "centre" in " ".join(record["missed"])


def test_a_layer_that_was_set_by_hand_is_not_taken_for_pruned():
    module = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 4))
    nn.init.eye_(module[0].weight), nn.init.zeros_(module[1].weight)
    assert all(each.all() for each in fresh(module).parameters())


SMALL = {
    "tiny_vit_5m_224": {"embed_dims": (16, 24, 32, 48), "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)},
    "levit_128s": {"img_size": 64, "embed_dim": (32, 48, 64), "depth": (1, 1, 1), "num_heads": (2, 2, 2)},
    "edgenext_xx_small": {},
    "mambaout_femto": {"depths": (1, 1, 2, 1), "dims": (16, 24, 32, 48)},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "embed_dim": 12, "depths": (1, 1, 1, 1), "window_size": 2},
}


def small(name):
    torch.manual_seed(0)
    return Classifier(timm.create_model(name, num_classes=4, **SMALL[name]), torch.randn(2, 3, 64, 64))


@pytest.mark.parametrize("name", ["tiny_vit_5m_224", "levit_128s"])
@torch.no_grad()
def test_cached_attention_biases_follow_a_restore(name):
    model = small(name)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    start, before = model.snapshot(), model(model.example).logits
    model.restore({key: 9 * torch.randn_like(value) for key, value in start.items() if key.endswith("tion_biases")})
    assert not torch.equal(model.module(model.example), before)
    model.restore(start)
    assert torch.equal(model(model.example).logits, before)
    model.module(model.example)
    assert not any(getattr(part, "attention_bias_cache", None) for part in reinitialise(model.module).modules())


@pytest.mark.parametrize("name", [name for name in SMALL if name != "levit_128s"])
@torch.no_grad()
def test_maps_are_pooled_over_their_places_in_either_layout(name):
    model, seen = small(name), []
    taps = Taps(model)
    for block in taps._blocks.values():
        block.register_forward_pre_hook(lambda block, args: seen.append((block, args[0].clone())))
    read = taps(model.example)
    for depth, (block, maps) in zip(taps._blocks, seen, strict=True):
        if maps.ndim == 4:
            ordered = channels_first(block, maps)
            assert ordered.shape[2] == ordered.shape[3]
            torch.testing.assert_close(read[depth], ordered.mean((2, 3)))
    assert any(maps.ndim == 4 for _, maps in seen)
