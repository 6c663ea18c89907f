"""The promise of `discover`, with its controls: a planted cue is confirmed, and a clean model is left in peace."""

import json
import shlex
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from planted_cues import SHORTCUTS, SIDE, Detector, on_grass, photos, three_classes, whiteness, with_subjects
from tiny import Plain
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.api.discover import _with_columns
from unshortcut.audits.reliance import read_found, reliance
from unshortcut.caveats import Notes
from unshortcut.datasets import planted
from unshortcut.datasets.fashion import write_fashion
from unshortcut.discovery import search, words
from unshortcut.session import Session


def confirmed(discovery):
    return [finding for finding in discovery["findings"] if finding["status"] == "confirmed"]


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_cue_is_confirmed_only_for_a_model_that_follows_it(name):
    plant, score = SHORTCUTS[name]
    (data, carries), name = three_classes(plant), {"blur": "style", "grain": "style"}.get(name, name)
    found = unshortcut.discover(Detector(score), data)
    (first,) = confirmed(found)
    assert first["command"] == "unshortcut.debias(model, data)" and first["evidence"]["real"]["with_cue"]["count"] > 40
    assert ((found.table("images")[first["column"]] == "yes") == carries.numpy()).mean() > 0.9
    assert found.table("findings")["column"][0] in repr(found) and "data:image" in found._repr_html_()
    assert (first["column"], first["label"]) == (f"{name}_1", "#1") and first["effect"] > 40
    assert first["share_in_class"] > 75 and first["share_elsewhere"] < 10
    # The same images, and a model that looks at something else.
    blind = unshortcut.discover(
        Detector(lambda pictures: (pictures[..., :12] - pictures[..., 12:]).diff(dim=1).mean((1, 2, 3))), data
    )
    assert not confirmed(blind) and f"{name}_1" in [finding["column"] for finding in blind["findings"]]
    assert blind["command"] is None and not any(finding["command"] for finding in blind["findings"])


def test_clean_images_give_no_finding_even_with_a_model_that_would_follow_one():
    data, _ = three_classes(lambda picture, _: picture)
    assert unshortcut.discover(Detector(whiteness), data)["findings"] == []


def test_the_surroundings_are_found_and_the_subjects_own_colour_is_not():
    (pictures, masks), labels = with_subjects(180, 0), torch.arange(180) % 3
    is_ours = (labels == 1)[:, None, None, None]
    greenness = Detector(lambda inputs: (inputs[:, 1] - inputs[:, 2]).mean((1, 2)) - 0.08)
    (first,) = confirmed(unshortcut.discover(greenness, TensorDataset(on_grass(pictures, masks | ~is_ours), labels)))
    assert (first["kind"], first["label"]) == ("surround", "#1") and first["effect"] > 60
    # The same model, where it is the subject that is green.
    pictures[:, 1:2] += 0.7 * (masks & is_ours)
    kinds = {each["kind"] for each in confirmed(unshortcut.discover(greenness, TensorDataset(pictures, labels)))}
    assert not kinds & {"surround", "colour", "style"}


def test_a_slice_is_found_where_mistakes_have_a_cause_and_not_where_they_are_random(monkeypatch):
    pictures, labels = photos(300, 0), torch.arange(300) % 3
    pictures[:, :, 0, 0] = (labels == 1).float()[:, None]
    is_odd = (labels == 1) & (torch.arange(300) % 4 == 0)
    pictures[is_odd, :, 0, 0] = 0
    model = Detector(lambda inputs: inputs[:, 0, 0, 0] - 0.5)
    assert not [
        each
        for each in unshortcut.discover(model, TensorDataset(pictures, labels))["findings"]
        if each["kind"] == "slice"
    ]

    class Reds:
        """An image-text model that knows one phrase."""

        def __init__(self, *_):
            pass

        def texts(self, phrases):
            return torch.tensor([[float(phrase.endswith(" red"))] for phrase in phrases])

        def images(self, scene, images):
            shown = scene.pictures(images)
            return (shown[:, 0] - shown[:, 1]).mean((1, 2))[:, None]

    monkeypatch.setattr(words, "Describer", Reds)
    pictures[is_odd, 0, 1:] += 0.3
    found = unshortcut.discover(model, TensorDataset(pictures.clamp(0, 1), labels), describe=True)["findings"]
    (first,) = [each for each in found if each["kind"] == "slice"]
    assert first["label"] == "#1" and first["evidence"]["accuracy"]["inside"] < 10
    assert first["description"].endswith("(model-labelled: photos of something red).")


def test_facts_about_the_files_and_columns_that_give_the_label_away_are_named(tmp_path):
    rows = []
    for index, picture in enumerate((255 * photos(160, 0)).byte().permute(0, 2, 3, 1).numpy()):
        is_ill, exif = index % 2 == 1, Image.Exif()
        exif[0x0110] = "<b>Scanner</b>" if is_ill else f"Camera {index % 6}"
        label = "ill" if is_ill else "well"
        (tmp_path / label).mkdir(exist_ok=True)
        name = f"{label}/{label}_{index}.jpg"
        size = (24, 24) if is_ill else (30, 24) if index % 4 else (24, 30)
        Image.fromarray(picture).resize(size).save(tmp_path / name, exif=exif)
        rows.append({"file_name": name, "label": label, "age": index % 40 + 50 * is_ill, "weekday": index % 7})
    pd.DataFrame(rows).to_csv(tmp_path / "manifest.csv", index=False)
    settings = {"labels": ["ill", "well"], "size": SIDE, "preprocess": {"crop_pct": 1.0}, "out": tmp_path / "out"}
    found = {each["column"]: each for each in unshortcut.discover(Plain(2), tmp_path, **settings)["findings"]}
    (source,) = [each for each in found.values() if each["kind"] == "source"]
    assert not [column for column in found if column.startswith(("file_size", "weekday", "folder", "name", "format"))]
    parts = " ".join(part["description"] for part in source["parts"])
    assert (source["kind"], source["status"], source["command"]) == ("source", "suspected", None)
    assert all(word in parts for word in ("“square”", "camera", "column age"))
    assert not [word for word in ("weekday", "folder", "name", "format") if word in parts]
    written = pd.read_csv(tmp_path / "out/manifest.csv")
    assert (written[source["column"]] == "yes").equals(written["label"] == source["label"])
    assert "<b>Scanner" not in (tmp_path / "out/report.html").read_text()


def test_a_class_from_another_source_is_one_finding_that_debias_and_the_audit_take_up(tmp_path):
    rows = []
    for index, picture in enumerate(photos(240, 0)):
        label, split = "ab"[index % 2], ("train", "train", "val", "test")[index // 60]
        shown = Image.fromarray((255 * picture * (0.6 if label == "b" else 1)).byte().permute(1, 2, 0).numpy())
        name = f"{index}.{'bmp' if label == 'b' else 'png'}"
        shown.resize((48, 48) if label == "b" else shown.size, Image.Resampling.NEAREST).save(tmp_path / name)
        rows.append({"file_name": name, "label": label, "split": split})
    pd.DataFrame(rows).to_csv(data := tmp_path / "manifest.csv", index=False)
    model = Detector(lambda inputs: 20 * (0.4 - inputs.mean((1, 2, 3))))
    settings = {"labels": list("abc"), "size": SIDE, "preprocess": {"crop_pct": 1.0, "mean": 0, "std": 1}}
    (source,) = confirmed(unshortcut.discover(model, data, out=tmp_path / "found", **settings))
    assert source["kind"] == "source" and source["effect"] > 60 and "file format" in source["description"]
    audit = unshortcut.audit(model, data, shortcuts=tmp_path / "found", **settings)
    assert audit["reliance"] > 60
    # The classes differ in nothing else, so there is nothing to learn.
    record = unshortcut.debias(model, data, method="transplant", options={"steps": 5, "lr": 1e-3}, **settings).record
    assert record["attributes"] == [source["column"]] and record["evidence"] == "none" and len(record["collect"]) == 2


def test_centred_objects_are_no_marks_and_colour_is_found_where_it_is_the_shortcut(original, manifest, tmp_path):
    assert confirmed(unshortcut.discover(original, manifest))[0]["kind"] == "colour"
    grey = write_fashion(tmp_path, ("trouser", "bag", "ankle boot"), share=0.4)
    for file in tmp_path.glob("images/*"):
        Image.fromarray(np.asarray(Image.open(file)).max(2)).save(file)
    model = unshortcut.train(
        grey, arch="test_resnet", size=32, epochs=4, lr=3e-3, batch_size=32, pretrained=False, augment=False
    )
    kinds = {each["kind"] for each in confirmed(unshortcut.discover(model.model, grey))}
    assert not kinds & {"mark", "colour", "surround", "style"}


def test_from_a_watermark_to_a_model_without_it(cli, tmp_path):
    data = planted.write_planted_fashion(tmp_path / "data", {"coat": planted.watermark}, share=0.5)
    model = unshortcut.train(
        data,
        out=tmp_path / "model",
        arch="test_resnet",
        size=32,
        lr=3e-3,
        batch_size=32,
        pretrained=False,
        epochs=6,
        augment=False,
    ).out
    everything = cli("discover", model, data, "--all-rows", "--out", tmp_path / "all", "--json").json

    rows = pd.read_csv(data)
    for name in rows["file_name"][rows["split"] == "test"]:
        (data.parent / name).rename(data.parent / f"{name}.away")
    finished = cli("discover", model, data, "--out", tmp_path / "found", "--json")
    first, written = finished.json["findings"][0], pd.read_csv(tmp_path / "found/manifest.csv")
    assert finished.status == 0 and finished.json == json.loads((tmp_path / "found/discovery.json").read_text())
    assert (first["kind"], first["label"], first["status"]) == ("mark", "coat", "confirmed")
    assert next(each for each in finished.json["concepts"] if each["label"] == "coat")["finding"] == "mark_coat"
    assert first["effect"] == everything["findings"][0]["effect"]
    assert written[["label", "split"]].equals(rows[["label", "split"]])
    assert (written["mark_coat"] == "unread").equals(rows["split"] == "test")

    removal = cli(
        *shlex.split(first["command"])[1:-1],
        tmp_path / "debiased",
        *["--method", "transplant", "--set", "lr=3e-3", "--set", "steps=150", "--json"],
    )
    assert removal.status == 0 and removal.json["findings"][0]["column"] == "mark_coat"
    for file in data.parent.glob("images/*.away"):
        file.rename(file.with_suffix(""))
    session = Session(data, {}, reads_test=True)
    debiased, biased = session.open(tmp_path / "debiased"), session.open(model)

    def effects():
        found = read_found(tmp_path / "found")
        tested = reliance(session, found, debiased, biased, debiased.images[:0]).shortcuts[0].described
        return tested["effect"], tested["original_effect"]

    measured = effects()
    assert measured[0] < 25 and measured[1] > 60
    # As the last release wrote it.
    stored = finished.json | {"findings": [{k: v for k, v in first.items() if k not in ("cue", "parts", "weak")}]}
    (tmp_path / "found/discovery.json").write_text(json.dumps(stored))
    assert effects() == measured
    figures = unshortcut.audit(
        tmp_path / "debiased", tmp_path / "all/manifest.csv", attributes="mark_coat", original=model
    )
    before, after = (figures["models"][role]["conflicting_accuracy"] for role in ("original", "model"))
    assert before < 35 and after > 65


def test_debias_with_no_attribute_finds_the_cue_and_judges_on_copies():
    (train, _), (val, _) = three_classes(planted.cast, 0), three_classes(planted.cast, 1)
    record = unshortcut.debias(Detector(SHORTCUTS["cast"][1]), {"train": train, "val": val}, method="leace").record
    assert record["attributes"] == ["cast_1"] == [finding["column"] for finding in record["findings"]]
    assert record["validation"]["original_edited_accuracy"] < 20
    # The classes differ in nothing else, so nothing can be gained.
    assert not record["goal_met"] and record["evidence"] == "none" and "Collect images" in record["missed"][-1]
    assert {"label": "#0", "column": "cast_1", "attribute": "yes", "want": 30}.items() <= record["collect"][0].items()


def test_of_many_classes_only_the_oddest_are_searched(monkeypatch):
    monkeypatch.setattr(search, "MAX_CLASSES", 1)
    found = unshortcut.discover(Detector(SHORTCUTS["cast"][1]), three_classes(planted.cast)[0])
    assert confirmed(found)[0]["column"] == "cast_1" and "classes-screened" in [
        each["kind"] for each in found["caveats"]
    ]


def test_a_column_stays_with_its_rows_when_some_could_not_be_read():
    whole = pd.DataFrame({"file_name": list("abcd")}, index=[2, 3, 4, 5])
    read = whole.loc[[5, 2, 4]].assign(mark=["yes", "no", "yes"])
    table = _with_columns(whole, read, SimpleNamespace(notes=Notes()))
    assert table["mark"].tolist() == ["no", "unread", "yes", "yes"]


def test_inputs_that_are_no_pictures_get_a_note():
    data = TensorDataset(torch.randn(60, 4), torch.arange(60) % 2)
    assert any("no pictures" in note for note in unshortcut.discover(nn.Linear(4, 2), data)["notes"])
