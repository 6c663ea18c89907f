import copy

import pytest
import timm
import torch
from tiny import ARCHITECTURES, Plain
from torch import nn

from unshortcut import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.stages import cut_at


def adapt(module, size=16):
    return Classifier(module, torch.randn(2, 3, size, size))


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    torch.manual_seed(0)
    return adapt(ARCHITECTURES[request.param]())


def test_the_head_maps_the_features_to_the_logits(model):
    features, logits = model(torch.randn(5, 3, 16, 16))
    assert logits.shape == (5, 4)
    torch.testing.assert_close(model.head(features), logits)


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_the_two_sides_of_a_cut_give_the_whole_models_logits(model, share):
    cut, inputs = cut_at(model, share), torch.randn(5, 3, 16, 16)
    torch.testing.assert_close(cut.after(cut.before(inputs)).logits, model(inputs).logits)
    assert 0 < len(cut.later_parameters()) < len(model.parameters())


def test_later_parameters_do_not_reach_the_cached_activations(model):
    cut, inputs = cut_at(model, 0.25), torch.randn(3, 3, 16, 16)
    activations, logits = cut.before(inputs), model(inputs).logits
    with torch.no_grad():
        for parameter in cut.later_parameters():
            parameter.add_(torch.randn_like(parameter))
    assert torch.equal(cut.before(inputs), activations)
    assert not torch.allclose(model(inputs).logits, logits)


def test_a_quarter_of_resnet18_is_its_last_stage():
    module = timm.create_model("resnet18", zero_init_last=False)
    assert cut_at(adapt(module, 32), 0.25).block is module.layer4


def test_an_edit_reaches_both_heads_of_a_distilled_transformer():
    module = timm.models.VisionTransformerDistilled(
        img_size=16, patch_size=8, num_classes=3, embed_dim=8, depth=1, num_heads=1
    )
    model, inputs = adapt(module), torch.randn(2, 3, 16, 16)
    weight, bias = torch.randn(3, 16), torch.randn(3)
    model.head.assign(weight, bias)
    features, logits = model(inputs)
    torch.testing.assert_close(logits, features @ weight.T + bias)


def test_a_model_whose_logits_are_not_linear_has_no_head():
    assert adapt(nn.Sequential(Plain(), nn.LogSoftmax(1))).head is None


def test_a_wrong_input_size_is_named():
    with pytest.raises(InputError, match=r"cannot run on an input of shape \(3, 20, 20\)"):
        adapt(ARCHITECTURES["transformer"](), 20)


@pytest.mark.parametrize(("size", "precision"), [(1, torch.float32), (2, torch.bfloat16)])
def test_fast_gradients_are_right_where_a_map_shrinks_to_one_pixel(size, precision, monkeypatch):
    monkeypatch.setattr("unshortcut.models.classifier.has_bfloat16", lambda device: True)
    torch.manual_seed(0)
    conv, inputs = nn.Conv2d(32, 32, 3, stride=2, padding=1), torch.randn(8, 32, size, size)
    module = nn.Sequential(conv, nn.Flatten(), nn.Linear(32, 4))
    exact = copy.deepcopy(module).double()
    exact(inputs.double()).square().sum().backward()
    model, precisions = Classifier(module, inputs[:2]), []
    with conv.register_forward_hook(lambda _, args, output: precisions.append(output.dtype)):
        model(inputs, fast=True).logits.square().sum().backward()
    assert precisions == [precision]
    assert (conv.weight.grad - exact[0].weight.grad).norm() < 0.03 * exact[0].weight.grad.norm()
