"""train, forget and audit from the command line, on images on disk."""

import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from shared import CLASSES

import unshortcut


def plain_timm_accuracies(folder, manifest, name):
    """Forget and retain accuracy on the test rows, with none of our code."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    rows = pd.read_csv(manifest).query("split == 'test'")
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(manifest.parent / file)) for file in rows.file_name]))
    correct = rows.label == [model.pretrained_cfg["label_names"][index] for index in logits.argmax(1)]
    return 100 * correct[rows.label == name].mean(), 100 * correct[rows.label != name].mean()


def test_training_takes_the_shortcut_and_records_curves_by_group(original):
    record = unshortcut.read(original)
    curves = pd.DataFrame(record["curves"]).query("split == 'val' and epoch == 6")
    usual = curves["count"] == curves["count"].max()
    assert curves[usual].accuracy.mean() > 90 > 70 > curves[~usual].accuracy.mean()
    assert (record["recipe"]["epochs"], record["recipe"]["lr"]) == (6, 3e-3)


def test_like_reuses_the_recipe_and_without_keeps_the_output(original, retrained, manifest):
    record = unshortcut.read(retrained)
    assert (record["recipe"], record["forgotten_classes"]) == (unshortcut.read(original)["recipe"], ["coat"])
    assert len(load_file(retrained / "model.safetensors")["fc.bias"]) == len(CLASSES)
    assert plain_timm_accuracies(retrained, manifest, "coat")[0] == 0


def test_a_filter_leaves_rows_out_and_augmentation_changes_training(cli, original, few_rows, tmp_path):
    common = ("train", few_rows, "--like", original, "--epochs", 1, "--without", "label=coat,colour=magenta", "--json")
    plain, augmented = (
        cli(*common, "--out", tmp_path / "a").json,
        cli(*common, "--augment", "--out", tmp_path / "b").json,
    )
    trained_on = {(point["label"], point["attribute"]) for point in plain["curves"] if point["split"] == "train"}
    assert ("coat", "magenta") not in trained_on and ("coat", "red") in trained_on
    assert plain["curves"] != augmented["curves"]


def test_diverged_training_exits_3_with_finite_weights(cli, original, few_rows, tmp_path):
    assert cli("train", few_rows, "--like", original, "--lr", 1e30, "--out", tmp_path / "out").status == 3
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "out/model.safetensors").values())


def test_forget_writes_a_model_that_plain_timm_loads_and_never_reads_test_rows(cli, original, manifest, tmp_path):
    rows = pd.read_csv(manifest)
    rows["file_name"] = [str(manifest.parent / name) for name in rows.file_name]
    rows.loc[rows.split == "test", "file_name"] = "missing.png"
    rows.to_csv(tmp_path / "data.csv", index=False)
    done = cli("forget", original, tmp_path / "data.csv", "--class", "coat", "--out", tmp_path / "out", "--json")
    assert done.status == 0 and done.json == unshortcut.read(tmp_path / "out")
    before, after = (plain_timm_accuracies(folder, manifest, "coat") for folder in (original, tmp_path / "out"))
    assert before[0] > 40 > 10 >= after[0]
    assert after[1] > before[1] - 10


def test_a_rate_far_too_small_exits_3_and_still_writes(cli, original, manifest, tmp_path):
    options = ("--method", "cupid", "--set", "lr=1e-12", "--set", "max_steps=2")
    done = cli("forget", original, manifest, "--class", "coat", *options, "--out", tmp_path / "out")
    assert done.status == 3 and "still there" in done.err
    assert unshortcut.read(tmp_path / "out")["goal_met"] is False


def test_methods_lists_jobs_and_needs(cli):
    listed = {each["name"]: each for each in cli("methods", "--json").json}
    assert (listed["scrub"]["jobs"], listed["cupid"]["needs"]) == (["forget", "debias"], [])
    assert "retain" in listed["salun"]["needs"]


def test_audit_agrees_with_plain_timm_and_counts_groups(cli, original, manifest, tmp_path):
    arguments = ("--class", "coat", "--attribute", "colour", "--require", "forgotten", "--json")
    done = cli("audit", original, manifest, *arguments, "--out", tmp_path / "out")
    figures = done.json["models"]["model"]
    assert (done.status, done.json["verdict"]) == (3, "remembered")
    expected = plain_timm_accuracies(original, manifest, "coat")
    assert (figures["forget_accuracy"], figures["retain_accuracy"]) == pytest.approx(expected, abs=0.01)
    assert sum(group["count"] for group in figures["groups"]) == 200
    assert figures["worst_group_accuracy"] == min(group["accuracy"] for group in figures["groups"])
    assert max(figures["forget_accuracy"], figures["forget_gap"]) <= figures["forget_max_group_accuracy"]
    assert figures["aligned_accuracy"] > figures["conflicting_accuracy"] + 20


def test_an_audit_of_debiasing_has_drops_and_co_bum(original, retrained, manifest, tmp_path):
    rows = "label=coat,colour=magenta"
    debiased = unshortcut.debias(original, manifest, forget=rows, method="dfr", out=tmp_path / "debiased")
    result = unshortcut.audit(
        debiased.out, manifest, attributes="colour", forget=rows, original=original, retrained=retrained
    )
    model, before = result["models"]["model"], result["models"]["original"]
    assert result["verdict"] is None
    assert model["drops"]["demographic_parity"] == pytest.approx(
        100 * (1 - model["demographic_parity"] / before["demographic_parity"]), abs=0.01
    )
    assert result["models"]["retrained"]["train"]["forget_accuracy"] == 0 < before["train"]["forget_accuracy"]
    assert model["co_bum"]["components"]["fairness"] > 0
    assert before["biased_class"] == next(each for each in before["gaps_by_class"] if each["label"] == "coat")
    assert model["drops"]["biased_class_equalized_odds"] == pytest.approx(
        100 * (1 - model["biased_class"]["equalized_odds"] / before["biased_class"]["equalized_odds"]), abs=0.01
    )
    groups = (
        pd.DataFrame(before["groups"]).eval("hits = accuracy * count").groupby("attribute")[["hits", "count"]].sum()
    )
    by_colour = groups["hits"] / groups["count"]
    assert before["accuracy_gap"] == pytest.approx(by_colour.max() - by_colour.min(), abs=0.01)


def test_an_empty_group_is_undefined(original, few_rows, tmp_path):
    rows = pd.read_csv(few_rows).query("not (label == 'coat' and colour == 'red')")
    rows.assign(file_name=[few_rows.parent / name for name in rows.file_name]).to_csv(
        tmp_path / "data.csv", index=False
    )
    groups = unshortcut.audit(original, tmp_path / "data.csv", attributes="colour")["models"]["model"]["groups"]
    assert [(g["label"], g["attribute"], g["accuracy"]) for g in groups if not g["count"]] == [("coat", "red", None)]
