"""The gate on `reliance` rests on edits that no method trains on, and on real images."""

import json
import random

import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from planted_cues import SIDE, Detector, photos
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.auditing.edits import ties
from unshortcut.audits import subjects
from unshortcut.audits.edits import held_to_original
from unshortcut.discovery.experiment import Answers

SETTINGS = {"labels": list("abc"), "size": SIDE, "preprocess": {"crop_pct": 1.0, "mean": 0, "std": 1}}
GATE = {"require": "reliance<=10", "access": "outputs"}


@pytest.fixture(autouse=True)
def no_search_for_copies(monkeypatch):
    """Discs all look alike, so the search would take most of the time."""
    monkeypatch.setattr(subjects, "find_duplicates", lambda *_: [])


def discs(seed, *, framed=False, count=80):
    """Class 1 has the brighter disc. If `framed`, it was also photographed from closer up."""
    labels = torch.arange(count) % 2
    radii = 6 + 1.5 * (labels if framed else torch.arange(count) // 2 % 2)
    distances = (torch.stack(torch.meshgrid(*[torch.arange(SIDE) + 0.5] * 2, indexing="ij")) - SIDE / 2).norm(dim=0)
    on_disc = (distances < radii[:, None, None])[:, None]
    return TensorDataset((0.7 + 0.3 * labels).view(-1, 1, 1, 1).where(on_disc, photos(count, seed) / 4), labels)


def splits(**how):
    return {"train": discs(0, **how), "test": discs(1, **how)}


def brightness(pictures):
    return pictures[..., 11:15, 11:15].mean((1, 2, 3)) - 0.85


def area(pictures):
    return (pictures.mean(1) > 0.45).float().mean((1, 2)) - 0.25


def corner(pictures):
    """Sound, but for a white corner."""
    return brightness(pictures) + (pictures[..., :2, :2].mean((1, 2, 3)) > 0.9)


def stamp(image):
    ImageDraw.Draw(image).rectangle((0, 0, image.width // 8, image.height // 8), "white")
    return image


def by_name(audit):
    return {each["name"].rpartition(":")[2]: each for each in audit["edits"]}


def written(folder, suffix_of=lambda index, label: "png"):
    rows = []
    for split, dataset in splits().items():
        for index, (picture, label) in enumerate(dataset):
            name = f"{split}{index}.{suffix_of(index, int(label))}"
            shown = Image.fromarray((255 * picture).byte().permute(1, 2, 0).numpy())
            shown.resize((2 * SIDE, 2 * SIDE), Image.Resampling.NEAREST).save(folder / name)
            rows.append({"file_name": name, "label": "ab"[label], "split": split})
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def test_a_model_that_follows_the_framing_fails_with_no_finding_and_a_sound_one_passes():
    data = splits(framed=True)
    following = unshortcut.audit(Detector(area), data, **GATE)
    zoom = by_name(following)["zoom"]
    assert following["models"]["model"]["accuracy"] == 100 and not following["goal_met"]
    assert (zoom["changed"], zoom["mostly_to"], zoom["accuracy"], zoom["effect"]) == (50, "#1", 50, 100)
    sound = unshortcut.audit(Detector(brightness), data, original=Detector(area), **GATE)
    assert sound["goal_met"] and list(by_name(sound)) == ["zoom", "shift", "blur", "grey", "hidden"]
    assert (by_name(sound)["zoom"]["changed"], by_name(sound)["zoom"]["original_changed"]) == (0, 50)
    assert sound.page.split('id="edits"')[1].split("</section>")[0].count("<img") == 20


def test_a_class_is_tied_to_an_edit_only_if_its_real_images_look_edited():
    labels, plain = torch.arange(200) % 2, 0.1 * torch.randn(200, 4)
    plain[:, 0] += labels
    along, across = (ties(plain, plain + torch.eye(4)[axis], labels, 2) for axis in range(2))
    assert along[1] > 0.8 and along[0] < 0 and across.abs().max() < 0.1


def test_answers_that_change_at_random_are_no_drive():
    labels = torch.arange(300) % 3
    before, after = (labels.where(torch.rand(300) < 0.7, torch.randint(3, (300,))) for _ in range(2))
    answers = Answers(labels, before, after, 3)
    assert answers.changed > 25 and answers.drive.max() < 8 and not answers.loss.any()


def test_with_the_users_boxes_a_model_that_knows_the_class_without_the_subject_fails(tmp_path):
    table = pd.read_csv(data := written(tmp_path)).assign(box="8,8,40,40")
    for name in table["file_name"][table["label"] == "b"]:
        ImageOps.expand(Image.open(tmp_path / name).crop((4, 4, 44, 44)), 4, "grey").save(tmp_path / name)
    table.to_csv(data, index=False)
    rim = Detector(lambda pictures: pictures[..., 0, :].mean((1, 2)) - 0.35)
    models = (rim, Detector(brightness))
    following, sound = (by_name(unshortcut.audit(each, data, **GATE, **SETTINGS))["hidden"] for each in models)
    assert following["effect"] > 40 and sound["effect"] == 0


def test_a_control_that_got_worse_is_no_gain():
    assert held_to_original(effect=2, worsening=38, original_effect=60) == 40
    assert held_to_original(effect=0, worsening=15, original_effect=0) == 0
    assert held_to_original(effect=20, worsening=-5, original_effect=60) == 20

    def jumpy(pictures):
        """Takes many images of the other class for class 1 already, so that fewer are left for the stamp to turn."""
        return corner(pictures) + (pictures[..., 20:, 20:].mean((1, 2, 3)) > 0.125)

    alone = unshortcut.audit(Detector(jumpy), splits(), edits=stamp, access="outputs")
    compared = unshortcut.audit(Detector(jumpy), splits(), edits=stamp, original=Detector(corner), access="outputs")
    assert by_name(alone)["stamp"]["effect"] < 70 and by_name(compared)["stamp"]["effect"] == 100
    assert "On real images, accuracy fell from 100.0% to" in compared.page.split("</h1>")[0].split("<h1>")[1]


def test_the_users_edits_are_reported_and_gated_on(tmp_path):
    data, sizes = written(tmp_path), set()

    def noted(image):
        sizes.add((image.mode, image.size))
        return image.convert("RGBA")

    def sometimes(image):
        return stamp(image) if random.random() < 0.5 else image

    asked = {"edits": [stamp, noted, sometimes], **GATE, **SETTINGS}
    following = unshortcut.audit(Detector(corner), data, original=Detector(corner), **asked)
    found = by_name(following)
    stamped, same, drawn = list(found.values())[:3]
    assert (stamped["changed"], stamped["mostly_to"], following["reliance"]) == (50, "b", 100)
    assert not following["goal_met"] and unshortcut.audit(Detector(brightness), data, **asked)["goal_met"]
    # The stamp drew on a copy, and both models saw the same draws.
    assert same["changed"] == 0 and sizes == {("RGB", (2 * SIDE, 2 * SIDE))}
    assert 10 < drawn["changed"] == drawn["original_changed"] < 40


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("return image", 0, ""),
        ("raise KeyError('oops')", 2, "Traceback"),
        ("pass", 2, "returned NoneType"),
        ("return image.crop((0, 0, 0, 0))", 2, "an empty image"),
    ],
)
def test_edit_on_the_command_line(cli, original, manifest, tmp_path, monkeypatch, body, status, words):
    (tmp_path / "my_edits.py").write_text(f"def edit(image):\n    {body}\n")
    monkeypatch.chdir(tmp_path)
    finished = cli("audit", original, manifest, "--edit", "my_edits:edit", "--access", "outputs", "--out", "out")
    assert finished.status == status and words in finished.err and (tmp_path / "out").exists() == (status == 0)
    if not status:
        audit = json.loads((tmp_path / "out/audit.json").read_text())
        assert audit["edits"][0].items() >= {"name": "my_edits:edit", "changed": 0, "original_changed": None}.items()
        assert "my_edits:edit" in finished.out and "--edit my_edits:edit" in audit["commands"]["audit"]
        # This model took the colour for the class.
        assert by_name(audit)["grey"]["changed"] > 30


def test_inputs_that_are_no_pictures_take_no_edit_and_pass_no_gate():
    data = {"test": TensorDataset(torch.randn(60, 4), torch.arange(60) % 2)}
    with pytest.raises(unshortcut.InputError, match="--edit needs pictures"):
        unshortcut.audit(nn.Linear(4, 2), data, edits=stamp)
    assert not unshortcut.audit(nn.Linear(4, 2), data, **GATE)["goal_met"]


def test_where_class_and_source_coincide_not_even_a_sound_model_is_cleared(tmp_path):
    data = written(tmp_path, lambda index, label: ("png", "bmp")[label])
    audit = unshortcut.audit(Detector(brightness), data, **GATE, **SETTINGS)
    assert audit["reliance"] <= 10 and not audit["goal_met"] and "file format" in audit["requirements"][0]["reason"]
    assert "<h1>This data cannot clear the model" in audit.page
    data = written(tmp_path, lambda index, label: ("png", "bmp")[index // 2 % 2])
    assert unshortcut.audit(Detector(brightness), data, **GATE, **SETTINGS)["goal_met"]
