"""The recipe, resuming a killed run, and the study of accuracy."""

import copy
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from by_heart import DATA, base, trained
from sklearn.linear_model import LogisticRegression
from tiny import accuracy, as_images, changed, patterns, resnet, transformer
from torch.utils.data import TensorDataset
from torchvision.transforms.v2.functional import resize

import unshortcut
from unshortcut import InputError
from unshortcut.datasets.fashion import write_fashion
from unshortcut.engine.augmentation import crop_and_flip, survives_mirroring
from unshortcut.engine.checkpoints import Checkpoints
from unshortcut.engine.recipe import Recipe
from unshortcut.models.classifier import Classifier
from unshortcut.numerics.linear_models import LOGIT_VARIANCE, fitted_temperature, logistic
from unshortcut.pipeline.recipes import TINY_RECIPE


def test_the_head_is_the_one_that_scikit_learn_fits():
    features, labels = DATA["train"].tensors
    spread = (features - features.mean(0)).square().mean().sqrt().item()
    theirs = LogisticRegression(C=LOGIT_VARIANCE / 48 / spread**2, tol=1e-8).fit(features.double(), labels)
    weight, bias = logistic(100 * features + 7, labels, 3)
    ours = ((100 * features + 7) @ weight.T + bias).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(features.double()), atol=5e-3)


def test_the_temperature_undoes_a_known_scale():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels, tags = (
        torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0],
        torch.bernoulli(logits.sigmoid(), generator=generator),
    )
    assert fitted_temperature(3 * logits, labels) == pytest.approx(3, rel=0.06)
    assert fitted_temperature(3 * logits, tags.bool()) == pytest.approx(3, rel=0.06)
    assert fitted_temperature(logits[:30], logits[:30].argmax(1)) > 0.15


def test_a_crop_is_torchvisions():
    inputs = torch.randn(1, 3, 20, 20)
    cropped = crop_and_flip(inputs, torch.tensor([[0, 0.5, 1, 0]]), mirror=True)
    expected = resize(inputs[..., 6:, 3:17], [20, 20], antialias=False).flip(-1)
    torch.testing.assert_close(cropped[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=1e-4, rtol=0)


def test_images_are_flipped_only_where_the_classes_have_no_handedness():
    inputs, labels = patterns(40, 0).tensors
    either_way = torch.where(torch.arange(160)[:, None, None, None] % 2 == 0, inputs, inputs.flip(-1))
    assert survives_mirroring(as_images(TensorDataset(either_way, labels)))
    assert not survives_mirroring(as_images(TensorDataset(inputs, labels)))


def test_the_rate_follows_the_size_of_the_weights_and_the_kind_of_network():
    images = as_images(patterns(2, 0))

    def settled(module):
        return Recipe().settled(Classifier(module, images[:2].inputs()), images)

    small = resnet()
    large = copy.deepcopy(small)
    for weight in large.parameters():
        weight.data *= 10
    assert settled(large).lr == pytest.approx(10 * settled(small).lr, rel=0.05)
    assert (settled(small).depth_decay, settled(transformer()).depth_decay) == (1, 0.1)


def test_training_is_never_worse_on_val_than_the_frozen_backbone():
    wrecked, unchecked = (
        unshortcut.train(data, like=trained(0), base=base(), lr=0.5, epochs=2) for data in (DATA, DATA["train"])
    )
    assert changed(base(), wrecked.model.cpu()) == {"2.weight", "2.bias"} < changed(base(), unchecked.model.cpu())
    assert wrecked.record["validation"]["accuracy"] == pytest.approx(
        accuracy(wrecked.model, DATA["val"], [0, 1, 2]), abs=1
    )
    assert accuracy(wrecked.model, DATA["val"], [0, 1, 2]) > accuracy(unchecked.model, DATA["val"], [0, 1, 2])
    assert wrecked.record["selected_on_val"] and not unchecked.record["selected_on_val"]


def test_a_new_hidden_layer_learns_at_the_rate_of_random_weights():
    model = torch.nn.Sequential(
        *copy.deepcopy(trained(0))[:2], torch.nn.Linear(128, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    )
    slow, again = (
        unshortcut.train(DATA["train"], like=model, base=base(), lr=1e-7, epochs=each).model for each in (1, 2)
    )
    assert (slow[0].weight - again[0].weight).abs().max() < 1e-5 < 1e-3 < (slow[2].weight - again[2].weight).abs().max()


def test_a_stored_recipe_keeps_its_settings(original, manifest, tmp_path):
    folder = shutil.copytree(original, tmp_path / "old")
    record = json.loads((folder / "unshortcut.json").read_bytes())
    record["recipe"] = {
        "epochs": 1,
        "lr": 2e-3,
        "batch_size": 240,
        "weight_decay": 0,
        "pretrained": False,
        "augment": True,
    }
    (folder / "unshortcut.json").write_text(json.dumps(record))
    again = unshortcut.train(manifest, like=folder).record
    assert again["recipe"].items() >= (record["recipe"] | {"warmup": 0, "mirror": True, "fit_head": False}).items()
    assert unshortcut.read(original)["recipe"]["warmup"] > 0


def test_a_recorded_base_that_is_gone_is_never_replaced_by_noise(tmp_path):
    torch.save(base().state_dict(), tmp_path / "base.pt")
    model = unshortcut.train(DATA, like=trained(0), base=tmp_path / "base.pt", epochs=1).model
    assert unshortcut.train(DATA, like=model).record["replay"]["plan"]["start"] == "base"
    (tmp_path / "base.pt").unlink()
    with pytest.raises(InputError, match="--base"):
        unshortcut.train(DATA, like=model)
    for method in ("rewind", "retrain", "retrain-short"):
        with pytest.raises(InputError, match="--base"):
            unshortcut.forget(model, DATA, 0, method=method)


def test_training_does_not_depend_on_the_rows_that_are_left_out_or_on_their_order(tmp_path):
    manifest = write_fashion(tmp_path, ("sandal", "bag", "coat"), share=0.1)
    table, recipe = pd.read_csv(manifest), {"arch": "test_resnet", "size": 32, "pretrained": False, "epochs": 2}
    first = unshortcut.train(manifest, without="bag", batch_size=16, **recipe)
    table[table.label != "bag"][::-1].to_csv(tmp_path / "less.csv", index=False)
    assert first.record["recipe"]["augment"]
    assert not changed(first.model.cpu(), unshortcut.train(tmp_path / "less.csv", like=first.model).model)
    assert changed(first.model, unshortcut.train(tmp_path / "less.csv", like=first.model, seed=1).model)


def test_a_filter_also_leaves_out_the_same_image_in_another_row():
    inputs, labels = DATA["train"][[*range(60), 0]]
    data = TensorDataset(inputs, labels, (torch.arange(61) == 60).long())
    record = unshortcut.train(data, like=trained(0), without="attribute=1", epochs=1).record
    assert record["exact"] and record["trained_rows"] == 59


class Killed(BaseException):
    pass


@pytest.mark.parametrize("verb", ["train", "forget"])
def test_a_killed_run_goes_on_to_the_same_weights_and_not_with_other_options(verb, tmp_path, monkeypatch):
    monkeypatch.setattr("unshortcut.engine.checkpoints.MIN_SECONDS", 0)
    monkeypatch.setattr("unshortcut.engine.checkpoints.WORK_PER_SAVE", 0)
    model, start = (torch.nn.Sequential(torch.nn.Dropout(0.1), each) for each in (trained(0), base()))
    saves, save, kill_at = [], Checkpoints.save, [2]

    def saving(self, state):
        save(self, state)
        saves.append(state["epochs"])
        if len(saves) in kill_at:
            raise Killed

    def run(lr=1e-3, **more):
        saves.clear()
        if verb == "train":
            return unshortcut.train({"train": DATA["train"]}, like=model, base=start, lr=lr, epochs=4, **more)
        return unshortcut.forget(model, DATA, images=[0], base=start, options={"lr": lr, "share": 0.4}, **more)

    monkeypatch.setattr(Checkpoints, "save", saving)
    with pytest.raises(Killed):
        run(out=tmp_path / "out")
    kill_at.clear()
    with pytest.raises(InputError, match="other options"):
        run(2e-3, out=tmp_path / "out")
    resumed = run(out=tmp_path / "out")
    assert saves[0] == 3 and not list(tmp_path.rglob("training-*"))
    whole = run()
    assert not changed(whole.model.cpu(), resumed.model) and whole.record.get("curves") == resumed.record.get("curves")


@pytest.fixture
def accuracy_study(tmp_path, monkeypatch):
    study = "unshortcut.benchmark.studies.accuracy"
    monkeypatch.setattr(f"{study}.MODELS", {"small": {"fashion": TINY_RECIPE | {"epochs": 8, "batch_size": 16}}})
    monkeypatch.setattr(f"{study}.BUDGETS", {"small": (0.5,)})
    data = {"fashion": write_fashion(tmp_path / "data", ("trouser", "bag", "sneaker"), conflicting=0.5, share=0.1)}

    def run(*parts):
        only = [f"fashion/{part}" for part in parts]
        results = unshortcut.bench("accuracy", out=tmp_path / "run", data=data, only=only, seeds=1)
        return {(cell["table"], cell["row"]): cell["values"] for cell in results["cells"]}

    return run


def test_the_study_of_accuracy_against_time(accuracy_study, tmp_path):
    rows = accuracy_study("bag", "images", "recipe")
    assert len(rows) == 11 and (rows["class", "retrain"]["lead"], rows["class", "retrain"]["time"]) == (0, 1)
    assert rows["class", "retrain"]["accuracy"] > 70 and rows["images", "default"]["exact"] == "yes"
    assert min(rows["recipe", row]["accuracy"] for row in ("recipe", "timm, tuned")) > 60
    assert (tmp_path / "run" / "plots" / "accuracy-fashion.png").is_file()
    with pytest.raises(InputError, match="Nearest: 'images'"):
        accuracy_study("image")
