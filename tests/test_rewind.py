"""`rewind` and `--access`: what is promised for the weights, and what is said when it cannot be had."""

import copy

import pytest
import torch
from tiny import Plain, accuracy, changed, patterns, resnet, trained, transformer
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut import InputError
from unshortcut.models.batch_norm import adopting_statistics

TRAIN, TEST = patterns(60, 0), patterns(40, 1)
ONLY_CLASS = TensorDataset(*TRAIN[:60])


@pytest.fixture(scope="module")
def base():
    """Trained on other patterns, under a head of its own."""
    return trained(lambda: resnet(8), patterns(30, 5, classes=8), 30)


def fine_tuned(base, data):
    def start():
        model = copy.deepcopy(base)
        model.reset_classifier(4)
        return model

    return trained(start, data, 40)


@pytest.fixture(scope="module")
def model(base):
    return fine_tuned(base, TRAIN)


def test_from_a_base_the_result_takes_nothing_from_the_original(base, model):
    other = fine_tuned(base, patterns(60, 7))
    ours, theirs = (unshortcut.forget(each, TRAIN, 0, base=base) for each in (model, other))
    assert (ours.record["method"], ours.record["access"], ours.record["exact"]) == ("rewind", "weights", True)
    assert changed(model, other) and not changed(ours.model.cpu(), theirs.model)
    assert accuracy(model, TEST, [0]) > 90 and accuracy(ours.model, TEST, [0]) == 0
    assert ours.goal_met and accuracy(ours.model, TEST, [1, 2, 3]) >= accuracy(model, TEST, [1, 2, 3]) - 3


def test_the_images_of_the_class_shape_no_weight(base, model):
    inputs, labels = TRAIN.tensors
    altered = TensorDataset(torch.cat([patterns(60, 9).tensors[0][:60], inputs[60:]]), labels)
    ours, theirs = (unshortcut.forget(model, data, 0, base=base).model.cpu() for data in (TRAIN, altered))
    assert not changed(ours, theirs)


def test_without_a_base_it_starts_from_noise_and_is_not_called_exact():
    model = trained(Plain, TRAIN)
    # The seed 0 would draw the very weights that the original started from.
    result = unshortcut.forget(model, TRAIN, 0, seed=1)
    assert (result.record["access"], result.record["exact"], result.record["layers"]) == ("weights", False, 1)
    kept = torch.cosine_similarity(model.hidden.weight.flatten(), result.model.cpu().hidden.weight.flatten(), dim=0)
    assert kept < 0.3 and accuracy(result.model, TEST, [1, 2, 3]) > 95 and accuracy(result.model, TEST, [0]) == 0


def test_kept_weights_are_not_said_to_be_protected():
    result = unshortcut.forget(trained(Plain, TRAIN), TRAIN, 0, method="rewind", options={"keep": 0.9})
    assert result.record["access"] == "outputs"


def test_the_class_alone_protects_outputs_and_says_what_to_bring(model):
    record = unshortcut.forget(model, ONLY_CLASS, 0).record
    assert (record["method"], record["access"], record["exact"]) == ("anchored", "outputs", False)
    assert any("Only the outputs" in note and "every class that stays" in note for note in record["notes"])


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        (ONLY_CLASS, {"access": "weights"}, "every class that stays"),
        (TRAIN, {"access": "weights", "method": "cupid"}, "keeps the original's layers"),
        (TRAIN, {"access": "weight"}, "Nearest: 'weights'"),
        (TRAIN, {"base": resnet()}, "do not descend"),
    ],
)
def test_weights_that_cannot_be_had_are_refused(model, data, arguments, cause):
    with pytest.raises(InputError, match=cause):
        unshortcut.forget(model, data, 0, **arguments)


def test_what_cannot_be_relearned_falls_back_unless_weights_were_asked_for():
    """The original knows 24 faint classes from many images, and DATA has a few."""

    def faint(per_class, seed):
        inputs, labels = patterns(per_class, seed, classes=24).tensors
        noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(seed + 100))
        return TensorDataset(inputs + 4 * noise, labels)

    model, data = trained(lambda: Plain(24), faint(300, 0), 500), {"train": faint(20, 1), "val": faint(10, 2)}
    by_default, asked = (unshortcut.forget(model, data, 0, access=access) for access in (None, "weights"))
    assert (by_default.record["method"], by_default.record["access"]) == ("anchored", "outputs")
    assert any("rewind missed its goal" in note for note in by_default.record["notes"])
    assert not asked.goal_met and "suffered" in asked.record["missed"][0]


def test_the_work_levels_off_as_data_grows(monkeypatch, base, model):
    monkeypatch.setattr("unshortcut.algorithms.retraining.rewind.MOST_PIXELS", 0)
    monkeypatch.setattr("unshortcut.algorithms.retraining.rewind.MOST_IMAGES", 1000)
    few, many = (unshortcut.forget(model, patterns(count, 0), 0, base=base).record for count in (400, 1600))
    assert few["search"][0]["steps"] == many["search"][0]["steps"]


def test_adopted_statistics_keep_the_function_when_training_starts():
    plain, inputs = resnet().eval(), 3 * TRAIN.tensors[0] + 1
    adopted = copy.deepcopy(plain)
    with torch.no_grad():
        with adopting_statistics(adopted.modules()):
            expected = torch.cat([adopted(chunk) for chunk in inputs.split(50)])
        assert torch.allclose(adopted(inputs), expected, atol=1e-3)
        assert torch.allclose(adopted.train()(inputs), expected, atol=1e-3)
        assert not torch.allclose(plain.train()(inputs), expected, atol=0.1)


def test_a_transformer_relearns_as_many_layers_as_any_other_model():
    """With its last quarter alone, it keeps so much of the base that attacks find more than after retraining."""
    base = trained(lambda: transformer(8), patterns(30, 5, classes=8), 30)
    result = unshortcut.forget(fine_tuned(base, TRAIN), TRAIN, 0, base=base)
    moved = {name.split(".")[1] for name in changed(base, result.model) if name.startswith("blocks")}
    assert moved == {"1", "2", "3"} and result.record["exact"]
    assert accuracy(result.model.cpu(), TEST, [0]) == 0 and accuracy(result.model, TEST, [1, 2, 3]) > 90
