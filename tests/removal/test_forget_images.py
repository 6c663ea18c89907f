"""Naming single images, forgetting them, and keeping them out."""

import hashlib
import shutil

import pandas as pd
import pytest
import torch
from by_heart import DATA, REMOVED, base, trained
from PIL import Image
from tiny import changed
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.algorithms.registry import serving
from unshortcut.datasets.fashion import write_fashion


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """72 train rows, of which acme owns 4. Another owner's row is an enlarged JPEG of acme's first."""
    manifest = write_fashion(tmp_path_factory.mktemp("shop"), ("sandal", "bag", "ankle boot"), share=0.1)
    table = pd.read_csv(manifest).assign(owner="other")
    table.loc[:3, "owner"] = "acme"
    Image.open(manifest.parent / table.file_name[0]).resize((56, 56)).save(manifest.parent / "copy.jpg", quality=90)
    table.loc[4, "file_name"] = "copy.jpg"
    table.to_csv(manifest, index=False)
    return manifest


@pytest.fixture(scope="module")
def removable(shop):
    settings = {"arch": "test_resnet", "size": 32, "pretrained": False}
    return unshortcut.train(shop, removable=True, out=shop.parent / "removable", **settings)


def owned(shop):
    return [shop.parent / name for name in pd.read_csv(shop).file_name[:4]]


def largest_gap(ours, theirs):
    """Between two heads, as a share of the largest weight."""
    pairs = zip(ours.fc.parameters(), theirs.fc.parameters(), strict=True)
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)


def test_a_budget_cuts_the_default_for_a_model_from_random_weights_short(shop):
    model = unshortcut.train(shop, arch="test_resnet", size=32, pretrained=False, epochs=8, batch_size=16).model
    whole, short = (unshortcut.forget(model, shop, forget="owner=acme", budget=each).record for each in (None, 0.5))
    assert [each["replay"]["plan"]["stages"][-1]["steps"] for each in (whole, short)] == [32, 16] and short["exact"]


@pytest.mark.parametrize("form", ["filter", "list", "csv", "renamed", "re-encoded"])
def test_every_way_to_name_images_finds_them_and_their_copy(form, shop, removable, cli, tmp_path):
    files, named = owned(shop), tmp_path / "named"
    if form == "list":
        named.write_text("\ufeff" + "".join(f"images\\{file.name}\r\n" for file in files) + "\r\n", encoding="utf-8")
    elif form == "csv":
        named.write_text("note,file_name\n" + "".join(f'"a, b",{file}\n' for file in files))
    elif form != "filter":
        named.mkdir()
        for index, file in enumerate(files):
            if form == "renamed":
                shutil.copy(file, named / f"{index}.png")
            else:
                Image.open(file).resize((40, 40)).save(named / f"{index}.jpg", quality=90)
    flag = ("--forget", "owner=acme") if form == "filter" else ("--images", named)
    done = cli("forget", removable.out, shop, *flag, "--out", tmp_path / "out", "--json")
    assert (done.status, done.json["details"]) == (0, {"subtracted": 5, "remaining": 67})
    hashes = {hashlib.sha256(file.read_bytes()).hexdigest() for file in [*files, shop.parent / "copy.jpg"]}
    assert hashes <= set(done.json["history"][0]["images"])


def test_bad_requests_are_named_and_nothing_runs(shop, removable, cli, tmp_path):
    unseen = shop.parent / pd.read_csv(shop).query("split == 'test'").file_name.iloc[0]
    (tmp_path / "typo.txt").write_text(f"{owned(shop)[0]}\nimages/nope.png\n")
    (tmp_path / "empty.txt").write_text("\n")
    for flags, cause in [
        (("--images", tmp_path / "typo.txt"), "images/nope.png"),
        (("--images", unseen), unseen.name),
        (("--images", tmp_path / "empty.txt"), "names no image"),
        (("--forget", "owner=acne"), "acme"),
        (("--forget", "split=val"), "never learned"),
        (("--forget", "owner=acme", "--class", "bag"), "one of"),
        (("--forget", "owner=acme", "--drop-output"), "needs --class"),
        (("--forget", "owner=acme", "--method", "anchored"), "anchored cannot forget single images"),
    ]:
        done = cli("forget", removable.out, shop, *flags, "--out", tmp_path / "out")
        assert done.status == 2 and cause in done.err and not (tmp_path / "out").exists(), flags


def test_exact_removal_gives_retrainings_weights_from_the_removed_images_alone(shop, removable):
    table, alone = pd.read_csv(shop), shop.with_name("alone.csv")
    table[:5].to_csv(alone, index=False)
    forgotten = unshortcut.forget(removable.model, alone, images=[*owned(shop), shop.parent / "copy.jpg"])
    retrained = unshortcut.train(shop, like=removable.out, without_images=owned(shop)).model
    assert forgotten.record["exact"] and forgotten.goal_met
    assert largest_gap(forgotten.model, retrained) < 1e-4 < 1e-2 < largest_gap(removable.model, retrained)
    assert changed(retrained, forgotten.model) <= {"fc.weight", "fc.bias"}
    with pytest.raises(unshortcut.InputError, match="removed already"):
        unshortcut.forget(forgotten.model, alone, images=owned(shop))

    both = unshortcut.forget(forgotten.model, shop, "sandal")
    assert both.record["exact"] and len(both.record["history"]) == 2
    assert largest_gap(both.model, unshortcut.train(shop, like=removable.out, without="sandal").model) < 1e-4
    with pytest.raises(unshortcut.InputError, match="lacks 19 of the class's 24"):
        unshortcut.forget(removable.out, alone, "sandal")


def test_sums_are_refused_for_images_that_are_prepared_differently(shop, removable):
    with pytest.raises(unshortcut.InputError, match="no longer give the features"):
        unshortcut.forget(removable.model, shop, forget="owner=acme", size=24)


def test_a_file_that_changed_since_training_is_not_claimed_as_removed(shop, removable, tmp_path):
    Image.open(owned(shop)[1]).save(tmp_path / "changed.bmp")
    pd.DataFrame({"file_name": [owned(shop)[0], "changed.bmp"], "label": "sandal"}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    record = unshortcut.forget(removable.model, tmp_path / "rows.csv", forget="label=sandal").record
    assert not record["exact"] and "1 of the images are not in the removable model" in record["missed"][0]


def test_twenty_removals_in_a_row_equal_one_of_them_all():
    """Without val rows each is a full run. With them, the model before decides when to stop."""
    data = DATA["train"]
    model = unshortcut.train(data, like=trained(0), base=base(), epochs=2).model
    at_once = unshortcut.forget(model, data, images=range(20), base=base()).model
    for position in range(20):
        result = unshortcut.forget(model, data, images=[position], base=base())
        model = result.model
    assert len(result.record["history"]) == 20 and not changed(at_once, model)


def test_the_default_takes_nothing_from_the_original_or_from_the_images():
    """Another original, and other pixels in the removed rows, give the very same weights."""
    inputs, labels = DATA["train"].tensors
    other = DATA | {"train": TensorDataset(torch.cat([-inputs[: len(REMOVED)], inputs[len(REMOVED) :]]), labels)}
    first, second = (
        unshortcut.forget(trained(seed), data, images=REMOVED, base=base(), options={"rounds": 1})
        for seed, data in ((0, DATA), (1, other))
    )
    assert first.record["exact"] and not changed(first.model, second.model)
    # 300 val rows cannot bound the loss, and that is all that is missed.
    (missed,) = first.record["missed"]
    assert "may have lost" in missed


def test_without_a_base_success_is_measured_or_not_claimed():
    # 300 val rows bound a loss only to several points.
    met = unshortcut.forget(trained(0), DATA, images=REMOVED, max_loss=10).record
    assert met["goal_met"] and not met["exact"]
    assert abs(met["validation"]["membership_auc"] - 0.5) <= 0.05 < 0.6 < met["validation"]["original_membership_auc"]
    idle = {"method": "finetune", "options": {"lr": 1e-9, "steps": 1}}
    for data, images, cause in [
        (DATA, REMOVED, "still more sure"),
        (DATA, REMOVED[:5], "20 images or more"),
        ({"train": DATA["train"]}, REMOVED, "val rows"),
        (DATA | {"train": DATA["test"]}, REMOVED, "even the original"),
    ]:
        assert cause in unshortcut.forget(trained(0), data, images=images, **idle).record["missed"][-1]
    overshot = unshortcut.forget(
        trained(0), DATA, images=REMOVED, method="gradient-ascent", options={"lr": 3e-3, "steps": 60}
    )
    assert "less sure" in " ".join(overshot.record["missed"])


@pytest.mark.parametrize("method", sorted(set(serving("forget", for_images=True)) - {"rewind", "refit", "subtract"}))
def test_published_methods_move_the_images_towards_unseen_ones(method):
    options = (
        {"epochs": 12, "lr": 3e-3}
        if method == "retrain"
        else {}
        if method in ("ssd", "retrain-short")
        else {"depths": 1}
    )
    record = unshortcut.forget(trained(0), DATA, images=REMOVED, method=method, options=options).record
    figures = record["validation"]
    assert record["exact"] == method.startswith("retrain")
    if not record["exact"]:
        assert figures["membership_auc"] < figures["original_membership_auc"]
        assert not record["goal_met"] or abs(figures["membership_auc"] - 0.5) <= 0.05
