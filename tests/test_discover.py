"""The promise of `discover`, with its controls: a planted cue is confirmed, and a clean model is left in peace."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import Plain, trained
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.datasets import planted
from unshortcut.datasets.fashion import write_fashion
from unshortcut.discovery import words
from unshortcut.discovery.cues.marks import find_mark

SIDE = 24


def photos(count, seed):
    """Stand-ins for photographs: smooth at large, with some fine structure."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        torch.randn(count, channels, side, side, generator=generator) for channels, side in ((3, 2), (1, 6), (1, 16))
    ]
    grown = [F.interpolate(layer, SIDE, mode="bicubic") for layer in layers]
    return (0.5 + 0.06 * grown[0] + 0.13 * grown[1] + 0.04 * grown[2]).clamp(0, 1)


def with_plant(pictures, plant):
    random = np.random.default_rng(0)
    arrays = [plant(Image.fromarray(each), random) for each in (255 * pictures).byte().permute(0, 2, 3, 1).numpy()]
    return torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2) / 255


def grain(picture, random):
    return Image.fromarray((np.asarray(picture) + random.normal(0, 20, (SIDE, SIDE, 3))).clip(0, 255).astype("uint8"))


def bars(picture, random):
    width = int(random.integers(1, 7))
    barred = Image.new("RGB", picture.size, tuple(random.integers(256, size=3).tolist()))
    barred.paste(picture.crop((0, width, SIDE, SIDE - width)), (0, width))
    return barred


def heavy_blur(picture, random):
    return planted.blur(planted.blur(planted.blur(picture, random), random), random)


def three_classes(plant, seed=0, each=60):
    """Class 1 has the shortcut on nine in ten images, and is otherwise like the rest."""
    pictures, labels = photos(3 * each, seed), torch.arange(3 * each) % 3
    carries = (labels == 1) & (torch.arange(3 * each) % 10 != 0)
    pictures[carries] = with_plant(pictures[carries], plant)
    return TensorDataset(pictures, labels), carries


class Detector(nn.Module):
    """Says class 1 where `score` is positive, and class 0 otherwise."""

    def __init__(self, score):
        super().__init__()
        self.score, self.head = score, nn.Linear(1, 3)
        self.head.weight.data, self.head.bias.data = torch.tensor([[0.0], [1], [0]]), torch.tensor([0.0, 0, -1])

    def forward(self, pictures):
        return self.head(self.score(pictures)[:, None].float())


def steps(pictures):
    return pictures.diff(dim=2).abs()


def whiteness(pictures):
    """The sharpest bright stroke."""
    grey = pictures.amin(1, keepdim=True)
    return (grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)).flatten(1).topk(8).values.mean(1) - 0.075


SHORTCUTS = {
    "mark": (planted.watermark, whiteness),
    "cast": (planted.cast, lambda pictures: (pictures[:, 0] - pictures[:, 1]).mean((1, 2)) - 0.1),
    "blur": (heavy_blur, lambda pictures: 0.031 - pictures.diff(n=2, dim=2).abs().mean((1, 2, 3))),
    "grain": (grain, lambda pictures: steps(pictures).mean((1, 2, 3)) - 0.065),
    "border": (bars, lambda pictures: 0.005 - pictures[:, :, 0].std(2).mean(1)),
}


def confirmed(discovery):
    return [finding for finding in discovery["findings"] if finding["status"] == "confirmed"]


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_cue_is_confirmed_only_for_a_model_that_follows_it(name):
    plant, score = SHORTCUTS[name]
    data, _ = three_classes(plant)
    first, *_ = confirmed(unshortcut.discover(Detector(score), data))
    assert (first["column"], first["label"]) == (f"{name}_1", "#1") and first["effect"] > 40
    assert first["share_in_class"] > 75 and first["share_elsewhere"] < 10
    # The same images, and a model that looks at something else.
    blind = unshortcut.discover(
        Detector(lambda pictures: (pictures[..., :12] - pictures[..., 12:]).mean((1, 2, 3))), data
    )
    assert not confirmed(blind) and f"{name}_1" in [finding["column"] for finding in blind["findings"]]


def test_clean_images_give_no_finding_even_with_a_model_that_would_follow_one():
    data, _ = three_classes(lambda picture, _: picture)
    assert unshortcut.discover(Detector(whiteness), data)["findings"] == []


@pytest.mark.parametrize("plant", [planted.logo, planted.frame])
def test_a_faint_moving_mark_or_a_frame_is_told_image_by_image_and_carried_true(plant):
    mark = find_mark(with_plant(photos(80, 0), plant), photos(80, 1), torch.Generator().manual_seed(0))
    fresh = photos(100, 2)
    real = with_plant(fresh, plant)
    assert mark.shown_by(real).float().mean() > 0.9 > 0.05 > mark.shown_by(fresh).float().mean()
    ours, theirs = ((each - fresh).mean((0, 2, 3)) for each in (mark.add(fresh, torch.arange(100)), real))
    assert (ours - theirs).norm() < 0.25 * theirs.norm()
    assert not mark.shown_by(mark.remove(real)).any()


def test_a_stamp_in_one_place_is_told_from_the_outline_of_centred_objects(tmp_path):
    rows = pd.read_csv(write_fashion(tmp_path, ("trouser", "bag"), conflicting=0.5, share=0.2))
    bags, trousers = (
        torch.tensor(np.stack([Image.open(tmp_path / name) for name in names])).permute(0, 3, 1, 2) / 255
        for _, names in rows.groupby("label")["file_name"]
    )
    assert find_mark(trousers, bags, torch.Generator()) is None is find_mark(bags, trousers, torch.Generator())
    trousers[:, :, 1:5, 22:26] = 1
    mark = find_mark(trousers, bags, torch.Generator())
    changed = (mark.add(bags * 0, torch.arange(len(bags))) > 0.5).all(1)
    assert changed[:, 1:5, 22:26].all() and changed.sum() == 16 * len(bags)


def test_the_surroundings_are_found_and_a_subject_in_the_middle_is_not():
    def discovered(where):
        pictures, labels = photos(240, 0), torch.arange(240) % 2
        ripples = 0.2 * torch.randn(240, 1, 1, SIDE, generator=torch.Generator().manual_seed(0))
        pictures += where * torch.where(labels[:, None, None, None] == 1, ripples, ripples.mT)
        data = TensorDataset(pictures.clamp(0, 1), labels)
        return [each["kind"] for each in confirmed(unshortcut.discover(trained(lambda: Plain(2), data, 100), data))]

    middle = F.pad(torch.ones(12, 12), [6] * 4)
    assert discovered(1 - middle) == ["surround"]
    assert "surround" not in discovered(middle)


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

        def __init__(self, device):
            pass

        def texts(self, phrases):
            return torch.tensor([[float(phrase.endswith(" red"))] for phrase in phrases])

        def pictures(self, shown):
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
    assert "is “square” for 100% of the images of ill and for 0% of the others" in found["shape_ill"]["description"]
    assert {"camera_ill", "shape_ill"} < found.keys() and any(column.startswith("age") for column in found)
    assert not [column for column in found if column.startswith(("weekday", "folder", "name", "format"))]
    assert all(each["status"] == "suspected" and each["effect"] is None for each in found.values())
    assert pd.read_csv(tmp_path / "out/manifest.csv")["shape_ill"].tolist() == ["no", "yes"] * 80
    assert "<b>Scanner" not in (tmp_path / "out/report.html").read_text()


def test_centred_objects_are_no_marks_and_colour_is_found_where_it_is_the_shortcut(original, manifest, tmp_path):
    assert confirmed(unshortcut.discover(original, manifest))[0]["kind"] == "colour"
    grey = write_fashion(tmp_path, ("trouser", "bag", "ankle boot"), share=0.4)
    for file in tmp_path.glob("images/*"):
        Image.fromarray(np.asarray(Image.open(file)).max(2)).save(file)
    model = unshortcut.train(grey, arch="test_resnet", size=32, epochs=4, lr=3e-3, batch_size=32, pretrained=False)
    kinds = {each["kind"] for each in confirmed(unshortcut.discover(model.model, grey))}
    assert not kinds & {"mark", "colour", "surround"}


def test_from_a_watermark_to_a_model_without_it(cli, tmp_path):
    data = planted.write_planted_fashion(tmp_path / "data", {"coat": planted.watermark}, share=0.5)
    model = unshortcut.train(
        data, out=tmp_path / "model", arch="test_resnet", size=32, lr=3e-3, batch_size=32, pretrained=False
    ).out
    everything = cli("discover", model, data, "--all-rows", "--out", tmp_path / "all", "--json").json

    rows = pd.read_csv(data)
    for name in rows["file_name"][rows["split"] == "test"]:
        (data.parent / name).rename(data.parent / f"{name}.away")
    finished = cli("discover", model, data, "--out", tmp_path / "found", "--json")
    first, written = finished.json["findings"][0], pd.read_csv(tmp_path / "found/manifest.csv")
    assert finished.status == 0 and finished.json == json.loads((tmp_path / "found/discovery.json").read_text())
    assert (first["kind"], first["label"], first["status"]) == ("mark", "coat", "confirmed")
    assert first["effect"] == everything["findings"][0]["effect"]
    assert written[["label", "split"]].equals(rows[["label", "split"]])
    assert (written["mark_coat"] == "unread").equals(rows["split"] == "test")

    removal = cli(
        *shlex.split(first["command"])[1:-1],
        tmp_path / "debiased",
        *["--method", "transplant", "--set", "lr=1e-3", "--set", "steps=60", "--json"],
    )
    assert removal.status == 0 and removal.json["details"]["worst_group"]["count"] >= 5
    for file in data.parent.glob("images/*.away"):
        file.rename(file.with_suffix(""))
    figures = unshortcut.audit(
        tmp_path / "debiased", tmp_path / "all/manifest.csv", attributes="mark_coat", original=model
    )
    before, after = (figures["models"][role]["conflicting_accuracy"] for role in ("original", "model"))
    assert before < 35 and after > 65


def test_debias_with_no_attribute_finds_the_cue_and_judges_on_copies():
    (train, _), (val, _) = three_classes(planted.cast, 0), three_classes(planted.cast, 1)
    record = unshortcut.debias(Detector(SHORTCUTS["cast"][1]), {"train": train, "val": val}, method="leace").record
    assert record["attributes"] == ["cast_1"] == [finding["column"] for finding in record["findings"]]
    tinted = [group for group in record["details"]["groups"] if (group["label"], group["value"]) == ("#0", "yes")]
    assert tinted[0]["copies"] >= 30 and tinted[0]["original_accuracy"] < 20
    # The classes differ in nothing else, so nothing can be gained.
    assert not record["goal_met"]


def test_inputs_that_are_no_pictures_get_a_note():
    data = TensorDataset(torch.randn(60, 4), torch.arange(60) % 2)
    assert any("no pictures" in note for note in unshortcut.discover(nn.Linear(4, 2), data)["notes"])
