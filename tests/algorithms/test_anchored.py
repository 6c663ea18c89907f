"""`anchored` must move the features, where the control only hides the class."""

from functools import partial

import pytest
import torch
from tiny import ARCHITECTURES, Plain, accuracy, changed, patterns, trained
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.models.classifier import Classifier

TRAIN, TEST = patterns(60, 0), patterns(40, 1)
anchored = partial(unshortcut.forget, access="outputs")
ONLY_CLASS = TensorDataset(*TRAIN[:60])


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request):
    return trained(ARCHITECTURES[request.param], TRAIN, 80)


@pytest.fixture(scope="module")
def plain():
    return trained(Plain, TRAIN)


@torch.no_grad()
def found_by_the_old_head(original, candidate):
    """The share of the class that comes back when the original's head is put on the new features."""
    inputs = TEST.tensors[0][:40]
    old, new = (Classifier(each.cpu(), inputs[:2]) for each in (original, candidate))
    found = 100 * (old.head(new(inputs).features).argmax(1) == 0).float().mean().item()
    old.release(), new.release()
    return found


# Enough val rows to bound the other classes' loss.
ALL = {"train": TRAIN, "val": patterns(40, 2)}
ONE_OTHER = {"train": TensorDataset(*TRAIN[:120]), "val": TensorDataset(*patterns(120, 2)[80:240])}


@pytest.mark.parametrize("data", [ALL, ONLY_CLASS, ONE_OTHER], ids=["all", "alone", "one-other"])
def test_the_features_move_and_the_other_classes_stay(model, data):
    results = [anchored(model, data, 0, seed=seed) for seed in range(5)]
    hidden = unshortcut.forget(model, data, 0, method="mask-logit")
    assert all(result.goal_met and result.record["method"] == "anchored" for result in results)
    assert all(accuracy(result.model, TEST, [0]) == 0 for result in results)
    found = max(found_by_the_old_head(model, result.model) for result in results)
    assert found_by_the_old_head(model, hidden.model) > 90 > 25 > found
    spares_attention = data is not ALL and hasattr(model, "blocks")
    for each in results:
        assert any("synthetic anchors" in note for note in each.record["notes"]) == spares_attention
        assert any("attn" in name for name in changed(model, each.model)) == (data is ALL and hasattr(model, "blocks"))
    losses = [accuracy(model, TEST, [1, 2, 3]) - accuracy(each.model, TEST, [1, 2, 3]) for each in results]
    assert max(losses) < 10, losses


def test_the_early_layers_are_untouched(plain):
    layers = {name.split(".")[0] for name in changed(plain, anchored(plain, TRAIN, 0).model)}
    assert layers == {"hidden", "out"}


def test_a_rate_far_too_small_is_not_passed_off_as_forgetting(plain):
    result = anchored(plain, TRAIN, 0, options={"lr": 1e-12})
    assert "still there" in result.record["missed"][0]


def test_the_first_class_stays_forgotten_after_the_second(original, manifest, tmp_path):
    first = anchored(original, manifest, "coat", out=tmp_path / "first")
    second = anchored(first.out, manifest, "trouser", out=tmp_path / "second")
    assert second.record["forgotten_classes"] == ["coat", "trouser"]
    groups = unshortcut.audit(second.out, manifest, attributes="colour")["models"]["model"]["groups"]
    assert {group["label"] for group in groups if group["accuracy"]} == {"pullover", "t-shirt"}


def test_the_images_read_do_not_grow_with_the_retain_set(plain):
    def images_run(per_class):
        sizes = []
        with plain.conv1.register_forward_hook(lambda _, args, output: sizes.append(len(output))):
            anchored(plain, ALL | {"train": patterns(per_class, 0)}, 0)
        return sum(sizes)

    assert images_run(2000) <= 1.05 * images_run(500)


def test_with_many_unseen_classes_it_spares_them_and_says_what_it_kept():
    many = patterns(20, 0, classes=24)
    model = trained(lambda: Plain(24), many, 300)
    result = anchored(model, TensorDataset(*many[:20]), 0)
    test, others = patterns(10, 1, classes=24), list(range(1, 24))
    assert result.record["details"]["anchors"] == "disguised"
    assert any("may remain" in note for note in result.record["notes"]) == (result.record["details"]["strength"] < 1)
    assert accuracy(result.model.cpu(), test, [0]) == 0
    assert accuracy(result.model, test, others) >= accuracy(model, test, others) - 3


def test_a_model_without_a_linear_head_falls_back(plain):
    model = torch.nn.Sequential(plain, torch.nn.Softplus())
    result = anchored(model, TRAIN, 0)
    assert (result.record["method"], result.goal_met) == ("delete", True)
