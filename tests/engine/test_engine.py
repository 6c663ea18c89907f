import copy
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from operator import attrgetter

import pytest
import torch
from tiny import as_images, changed, patterns, resnet
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.groups import hold_out, most_telling_group, usual_values
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames
from unshortcut.engine.network import Network
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import WithoutFloat64, choose_device, has_bfloat16, repeatable


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "plain"])
def test_masked_weights_hold_under_weight_decay(optimizer):
    weight, mask = torch.ones(4, requires_grad=True), torch.tensor([True, False, True, False])
    list(Stepper(0.1, 3, optimizer, weight_decay=0.5).descend([weight], repeat([torch.ones(4)]), [mask]))
    assert (weight != 1).tolist() == mask.tolist()


def test_a_gradient_in_another_memory_layout_moves_the_right_entries():
    weight = torch.zeros(2, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    slope = torch.arange(24.0).view(2, 3, 2, 2)
    list(Stepper(1.0, 1, "plain").descend([weight], [[slope]]))
    assert torch.equal(weight, -slope)


def test_a_step_to_values_that_are_not_finite_raises():
    with pytest.raises(Diverged):
        list(Stepper(0.1, 1).descend([torch.ones(2, requires_grad=True)], [[torch.tensor([1, torch.nan])]]))


def test_a_full_cache_recomputes_only_what_it_could_not_keep():
    cache, computed = RowCache(limit=8), []

    def compute(positions):
        computed.append(positions)
        return torch.tensor(positions, dtype=torch.float32)

    assert [cache.fetch("abc", compute).tolist() for _ in range(2)] == [[0, 1, 2]] * 2
    assert computed == [[0, 1, 2], [2]]


def test_frozen_layers_see_each_image_once():
    module, images, sizes = resnet(), as_images(patterns(3, 0)), []
    network = Network(Classifier(module, torch.randn(2, 3, 16, 16)), 0.25, fast=False)
    module.bn1.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    first, second = network.predict(images), network.predict(images)
    assert [size for size in sizes if size > 1] == [12]
    torch.testing.assert_close(first, module(images.inputs()))
    assert torch.equal(first, second)


def grouped(pairs):
    labels, values = torch.tensor(pairs).T
    return as_images(TensorDataset(torch.zeros(len(pairs), 1), labels, values))


def test_a_tie_for_the_usual_value_goes_to_the_one_rarer_elsewhere():
    images = grouped([(0, 0), (0, 1), (1, 0), (1, 0), (2, 0), (2, 0)])
    assert usual_values(images, ["attribute"]) == {0: "1", 1: "0", 2: "0"}
    assert most_telling_group(images.table, ["attribute"]) == {"label": "#0", "attribute": "1"}


def test_a_lone_image_is_not_held_out():
    images = grouped([(0, 0)] * 20 + [(1, 0)])
    train, val = hold_out(images, images.labels, torch.Generator().manual_seed(0))
    assert (train.labels.bincount().tolist(), val.labels.tolist()) == ([17, 1], [0, 0, 0])


def test_a_file_that_is_listed_several_times_is_held_out_whole():
    listed = grouped([(0, 0)] * 60).decoder.listing
    oversampled = replace(listed, table=listed.table.assign(file_name=list(listed.table["file_name"][:20]) * 3))
    images = Images.bind(Decoder(oversampled, None, torch.device("cpu")), ClassNames(["0"]))
    train, val = hold_out(images, images.labels, torch.Generator().manual_seed(0))
    assert val.table["file_name"].value_counts().tolist() == [3, 3, 3]
    assert len(train) == 51 and set(train.table["file_name"]).isdisjoint(val.table["file_name"])


@contextmanager
def precision(owner, value):
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("This torch has no fp32_precision.")
    owner = attrgetter(owner)(torch)
    before, owner.fp32_precision = owner.fp32_precision, value
    try:
        yield
        assert owner.fp32_precision == value
    finally:
        owner.fp32_precision = before


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


SURROUNDINGS = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "float64": float64_by_default,
    "tf32": lambda: precision("backends", "tf32"),
    "ieee": lambda: precision("backends", "ieee"),
    "one operation": lambda: precision("backends.cudnn.conv", "ieee"),
    "bf16": lambda: precision("backends.mkldnn.matmul", "bf16"),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_the_callers_torch_settings_change_nothing(name):
    model, data = resnet().eval(), patterns(6, 0)

    def run(model):
        return unshortcut.forget(model, data, 0, method="cupid", options={"lr": 1e-3, "steps": 1}).model

    expected = run(model)
    with SURROUNDINGS[name]():
        found = run(copy.deepcopy(model))
    assert changed(model, expected) and not changed(expected.cpu(), found)


def test_float64_stays_off_a_device_that_lacks_it():
    """`meta` stands in for Apple's `mps`."""
    there, here = torch.zeros(2, device="meta"), torch.zeros(2, dtype=torch.float64)

    def results():
        made = torch.zeros(2, dtype=torch.float64, device=there.device)
        moved = [here.to("meta"), here.to(there.device), here.to(device="meta")]
        return {each.dtype for each in (there.double(), there.to(torch.float64), made, *moved)}

    assert results() == {torch.float64}
    with WithoutFloat64("meta"):
        assert results() == {torch.float32}
        assert torch.zeros(2).double().dtype == (here + 1).dtype == torch.float64


def test_mps_is_taken_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(unshortcut.InputError, match="no device mps"):
        choose_device("mps")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert choose_device("mps").type == "mps" and not has_bfloat16(torch.device("mps"))


def test_a_fast_pass_sees_the_last_step(monkeypatch):
    monkeypatch.setattr("unshortcut.models.classifier.has_bfloat16", lambda device: True)
    inputs = torch.ones(2, 4)
    with repeatable(0, inputs.device):
        model = Classifier(torch.nn.Linear(4, 2, bias=False), inputs)
        assert model(inputs, fast=True).logits.any()
        model.parameters()[0].data.zero_()
        assert not model(inputs, fast=True).logits.any()
