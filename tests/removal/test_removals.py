"""What was removed stays removed, through every verb and in every form of the model."""

import json
import shutil

import pandas as pd
import pytest
import timm
import torch
from tiny import patterns, resnet
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut

QUICK = {"method": "mask-logit"}
REBALANCE = {"method": "rebalance", "options": {"penalty": 0.03, "caution": 2}}


@pytest.fixture(scope="module")
def points():
    labels = torch.arange(240) % 4
    inputs = torch.randn(240, 8, generator=torch.Generator().manual_seed(0)) + 5 * torch.eye(8)[labels]
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    for layer in model:
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    return model, TensorDataset(inputs, labels, torch.arange(240) // 4 % 2)


def predicted(model, data, label):
    inputs, labels = data.tensors[:2]
    return (model(inputs[labels == label]).argmax(1) == label).float().mean().item()


def trained_on(record):
    return sum(point["count"] for point in record["curves"] if point["split"] == "train" and point["epoch"] == 1)


def test_a_returned_module_keeps_its_forgotten_class_through_debias(points):
    model, data = points
    forgotten = unshortcut.forget(model, data, 0, **QUICK).model
    for carrier, names in ((forgotten, None), (nn.Sequential(forgotten), list("abcd"))):
        later = unshortcut.debias(carrier, data, "attribute", labels=names, **REBALANCE)
        assert predicted(later.model, data, 0) == 0
        assert later.record["forgotten_classes"] == ["a" if names else "0"]
    # The control: the same weights without their record get the class back.
    bare = nn.Sequential(*forgotten)
    assert predicted(unshortcut.debias(bare, data, "attribute", **REBALANCE).model, data, 0) > 0.9


def test_the_history_links_each_removal_to_the_one_before(points):
    model, data = points
    first = unshortcut.forget(model, data, 0, **QUICK)
    history = unshortcut.forget(first.model, data, 1, **QUICK).record["history"]
    assert [(entry["classes"], entry["method"], entry["exact"]) for entry in history] == [
        (["0"], "mask-logit", False),
        (["1"], "mask-logit", False),
    ]
    assert history[0]["weights_before"] != history[0]["weights_after"] == history[1]["weights_before"]
    assert len(repr(first)) < 100


def test_rows_left_out_stay_out_even_renamed_and_without_their_column(original, few_rows, tmp_path):
    recipe = {"epochs": 1, "batch_size": 2000}
    first = unshortcut.train(few_rows, like=original, without="colour=red", **recipe)
    table = pd.read_csv(few_rows)
    expected = len(table.query("split == 'train' and colour != 'red'"))
    moved = [shutil.copy(few_rows.parent / name, tmp_path / f"{row}.png") for row, name in enumerate(table.file_name)]
    table.assign(file_name=moved).drop(columns="colour").to_csv(tmp_path / "moved.csv", index=False)
    again = unshortcut.train(tmp_path / "moved.csv", like=first.model, **recipe)
    assert trained_on(first.record) == trained_on(again.record) == expected < 96


def test_layers_says_what_changed(points, original, manifest):
    assert unshortcut.forget(*points, 0, **QUICK).record["layers"] == 0
    # No cut leaves so few layers, so more than were asked for train.
    options = {"layers": 0.001, "lr": 1e-3, "steps": 1}
    record = unshortcut.forget(original, manifest, "coat", method="neggrad", options=options).record
    assert 0.05 < record["layers"] < 0.5


def test_train_gives_its_validation_accuracy_or_says_that_it_has_none(original, points):
    assert unshortcut.read(original)["validation"]["accuracy"] > 25
    record = unshortcut.train(points[1], like=points[0], epochs=1).record
    assert record["validation"] == {} and "nothing was held out" in record["notes"][-1]


def test_a_dropped_output_leaves_the_folder_and_later_verbs_still_work(original, manifest, cli, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    flags = ("--method", "mask-logit", "--drop-output", "--out")
    assert cli("forget", original, manifest, "--class", "pullover", *flags, first).status == 0
    assert "pullover" not in (first / "config.json").read_text()
    whole, less = (timm.create_model(f"local-dir:{each}", pretrained=True).eval() for each in (original, first))
    inputs = torch.randn(3, 3, 32, 32)
    assert torch.allclose(less(inputs), whole(inputs)[:, [0, 2, 3]], atol=1e-5)
    history = cli("forget", first, manifest, "--class", "coat", *flags, second, "--json").json["history"]
    assert history[0]["weights_after"] == history[1]["weights_before"]
    assert json.loads((second / "config.json").read_bytes())["label_names"] == ["t-shirt", "trouser"]
    assert unshortcut.train(manifest, like=first, epochs=1).model(inputs).shape == (3, 3)
    assert unshortcut.audit(second, manifest)["models"]["model"]["accuracy"] <= 50
    refused = cli("forget", second, manifest, "--class", "trouser", *flags, tmp_path / "third")
    assert refused.status == 2 and "fewer than two" in refused.err


def test_numbered_labels_keep_their_meaning_after_a_drop(points):
    model, data = points
    less = unshortcut.forget(model, data, 0, drop_output=True, **QUICK).model
    later = unshortcut.forget(less, data, 2, **QUICK).model
    inputs, labels = data.tensors[:2]
    assert later(inputs).shape[1] == 3
    assert (later(inputs).argmax(1) != 1).all() and (later(inputs[labels == 3]).argmax(1) == 2).all()


@pytest.mark.parametrize("form", ["checkpoint", "transformers"])
def test_other_formats_drop_an_output_too(form, tmp_path):
    names, source, hints = ["ant", "bee", "cat", "dog"], tmp_path / "model", {}
    # Too few images to show that these models are untrained.
    data = patterns(1, 0)
    if form == "checkpoint":
        source, hints = tmp_path / "model.pt", {"arch": "test_resnet", "labels": names, "size": 16}
        torch.save(resnet().state_dict(), source)
    else:
        transformers = pytest.importorskip("transformers")
        shape = {"hidden_sizes": [8], "depths": [1], "embedding_size": 8}
        config = transformers.ResNetConfig(**shape, id2label=dict(enumerate(names)))
        transformers.ResNetForImageClassification(config).save_pretrained(source)
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(source)
    out = unshortcut.forget(source, data, "bee", drop_output=True, out=tmp_path / "out", **hints, **QUICK).out
    later = unshortcut.forget(out, data, "dog", **QUICK)
    logits = later.model(data.tensors[0])
    assert getattr(logits, "logits", logits).shape[1] == 3 and later.record["forgotten_classes"] == ["bee", "dog"]
    config = (
        (out / "config.json").read_text() if form == "transformers" else unshortcut.read(out)["checkpoint"]["labels"]
    )
    assert "cat" in config and "bee" not in config
