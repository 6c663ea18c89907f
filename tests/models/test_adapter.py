import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from tiny import ARCHITECTURES, Plain
from torch import nn
from torch.nn.utils import parametrizations, prune

from unshortcut import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.models.computed import read
from unshortcut.models.initialisation import reinitialise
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


class Then(nn.Module):
    def __init__(self, body, ending):
        super().__init__()
        self.body, self.ending = body, ending

    def forward(self, inputs):
        return self.ending(self.body(inputs))


ENDINGS = {
    "Softmax": (nn.Softmax(1), 1),
    "LogSoftmax": (nn.LogSoftmax(-1), 1),
    "Sigmoid": (nn.Sigmoid(), 1),
    "functional": (lambda z: F.log_softmax(z, dim=1), 1),
    "method": (lambda z: z.softmax(1).add(1e-9).log(), 1),
    "twice": (lambda z: z.log_softmax(1).softmax(1), 1),
    "by hand": (lambda z: z.exp() / z.exp().sum(1, keepdim=True), 1),
    "temperature": (lambda z: torch.softmax(z / 4, 1), 0.25),
    "temperature alone": (lambda z: z * 3, 3),
    "dict": (lambda z: {"logits": z}, 1),
}


@pytest.mark.parametrize("lowered", [0, 100, 1e9])
@pytest.mark.parametrize("name", ENDINGS)
def test_the_logits_are_read_from_before_a_final_softmax(name, lowered):
    (ending, scale), body, inputs = ENDINGS[name], Plain(), torch.randn(5, 3, 16, 16)
    body.out.bias.data[0] -= lowered
    model = adapt(Then(body, ending))
    features, logits = model(inputs)
    torch.testing.assert_close(logits, scale * body(inputs))
    torch.testing.assert_close(model.head(features), logits)
    torch.testing.assert_close(model.release()(inputs), ending(body(inputs)))
    weight, bias = torch.randn(4, 32), torch.randn(4)
    model.head.assign(weight, bias)
    torch.testing.assert_close(model(inputs).logits, features @ weight.T + bias)


def test_an_ensembles_mean_probabilities_become_logits():
    module, inputs = Then(Plain(), lambda z: (z.softmax(1) + (9 * z).softmax(1)) / 2), torch.randn(5, 3, 16, 16)
    torch.testing.assert_close(adapt(module)(inputs).logits.softmax(1), module(inputs))


def test_a_learned_temperature_does_not_train():
    module = Then(Plain(), lambda z: z / module.temperature)
    module.temperature = nn.Parameter(torch.tensor(2.0))
    assert set(adapt(module).parameters()) == set(module.body.parameters())


@pytest.mark.parametrize("ending", [nn.Softplus(), lambda z: z.masked_fill(torch.arange(4) == 0, -torch.inf)])
def test_without_a_linear_head_the_features_feed_the_last_layer(ending):
    body, inputs = Plain(), torch.randn(5, 3, 16, 16)
    model = adapt(Then(body, ending))
    assert model.head is None
    torch.testing.assert_close(body.out(model(inputs).features), body(inputs))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), lambda z: z.sigmoid().squeeze()])
@pytest.mark.parametrize("count", [1, 5])
def test_one_logit_is_two_classes(ending, count):
    body, inputs = Plain(1), torch.randn(count, 3, 16, 16)
    model = adapt(Then(body, ending))
    assert model.class_count == 2
    torch.testing.assert_close(model(inputs).logits.softmax(1)[:, 1:], body(inputs).sigmoid())
    weight, bias = torch.randn(2, 32), torch.randn(2)
    model.head.assign(weight, bias)
    features, logits = model(inputs)
    torch.testing.assert_close(logits.softmax(1), (features @ weight.T + bias).softmax(1))


COMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "old weight_norm": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "mask": lambda layer: prune.l1_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 0.5),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [name for name in COMPUTED if name != "mask"])
def test_an_edit_reaches_weights_that_are_computed_from_others(name):
    module, inputs = Plain(), torch.randn(5, 3, 16, 16)
    COMPUTED[name](module.out)
    model = adapt(module).copy()
    start, before = model.snapshot(), model(inputs).logits
    weight, bias = torch.randn(4, 32) * torch.tensor([[0], [1], [1], [1]]), torch.randn(4)
    model.head.assign(weight, bias)
    module.load_state_dict(model.release().state_dict())
    features = model(inputs).features
    scale = torch.linalg.matrix_norm(weight, 2) if "spectral" in name else 1
    torch.testing.assert_close(scale * module(inputs), features @ weight.T + bias)
    model.restore(start)
    torch.testing.assert_close(model.head(features), before)


def test_a_pruned_head_keeps_the_largest_weights_of_an_edit():
    module, inputs, weight = Plain(), torch.randn(5, 3, 16, 16), torch.randn(4, 32)
    prune.l1_unstructured(module.out, "weight", 0.25)
    model = adapt(module)
    model.head.assign(weight, torch.zeros(4))
    features, logits = model(inputs)
    torch.testing.assert_close(logits, features @ (weight * (weight.abs() > weight.abs().quantile(0.25))).T)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", COMPUTED)
def test_fresh_weights_keep_nothing_of_computed_ones(name):
    module = Plain()
    # Old spectral_norm knows its norm only after a pass in train mode.
    COMPUTED[name](module.hidden)(torch.zeros(256))
    old, new = (read(each.eval().hidden) for each in (module, reinitialise(module)))
    assert F.cosine_similarity(old.flatten(), new.flatten(), dim=0).abs() < 0.1
    assert 0.5 < new.std() / old.std() < 2


def test_a_layer_that_cannot_take_every_matrix_is_no_head():
    module = Plain()
    parametrizations.orthogonal(module.out)
    assert adapt(module).head is None


def test_a_transformer_is_known_by_what_it_does():
    class ChannelAttention(Plain):
        pass

    def attend(tokens):
        return (tokens @ tokens.mT).softmax(-1) @ tokens

    stock = nn.TransformerEncoderLayer(256, 2, 8, batch_first=True)
    for mixer in (attend, stock):
        assert adapt(nn.Sequential(Then(nn.Flatten(2), mixer), nn.Flatten(), nn.Linear(768, 4))).is_transformer
    assert adapt(ARCHITECTURES["transformer"]()).is_transformer
    assert not adapt(Then(ChannelAttention(), nn.Softmax(1))).is_transformer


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
