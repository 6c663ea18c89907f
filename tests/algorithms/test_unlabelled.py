"""`debias --unlabelled`: the teacher's answers reach the model, and the images are inputs like any other."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from photos import everything_in, sha256
from PIL import Image
from tiny import trained
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.caveats import Notes
from unshortcut.models.teacher import load_teacher
from unshortcut.preprocessing import Preprocessing

SIDE = 16
SETTINGS = {"labels": ["a", "b"], "size": SIDE, "preprocess": {"crop_pct": 1.0, "mean": 0.5, "std": 0.5}}
QUICK = {"method": "distil", "options": {"lr": 5e-3, "steps": 40}}


def base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 16), nn.ReLU(), nn.Linear(16, 2))


class Knowing(nn.Module):
    """Its features are the contrast between the top and the bottom, which is the class, or else the tint."""

    def __init__(self, sees_class=True):
        super().__init__()
        self.sees_class, self.head = sees_class, nn.Linear(1, 5)

    def forward(self, x):
        feature = x[:, :, :8] - x[:, :, 8:] if self.sees_class else x[:, :1] - x[:, 1:2]
        return self.head(feature.mean((1, 2, 3))[:, None])


def pictures(count, every, seed):
    """Class 1 is brighter at the top, and red but for one pair in `every`."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    is_red = labels ^ (torch.arange(count) // 2 % every == 0)
    inputs = 0.3 * torch.randn(count, 3, SIDE, SIDE, generator=generator)
    inputs[:, :, :8] += 0.06 * (2 * labels - 1).view(-1, 1, 1, 1)
    inputs[:, :, 8:] -= 0.06 * (2 * labels - 1).view(-1, 1, 1, 1)
    inputs[:, 0] += 0.5 * (2 * is_red - 1).view(-1, 1, 1)
    return TensorDataset(inputs.clamp(-1, 1), labels, is_red)


def written(folder, dataset):
    folder.mkdir()
    inputs, labels, is_red = dataset.tensors
    files = [str(folder / f"{folder.name}{index}.png") for index in range(len(labels))]
    for file, each in zip(files, (127.5 * (inputs + 1)).byte().permute(0, 2, 3, 1).numpy(), strict=True):
        Image.fromarray(each).save(file)
    columns = {"label": np.array(["a", "b"])[labels], "split": folder.name, "red": is_red.numpy().astype(str)}
    return pd.DataFrame({"file_name": files, **columns})


@torch.no_grad()
def on_conflicts(model):
    inputs, labels, _ = pictures(200, 1, 9).tensors
    return 100 * (model.cpu()(inputs).argmax(1) == labels).float().mean().item()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder, train = tmp_path_factory.mktemp("unlabelled"), pictures(120, 12, 0)
    data = pd.concat([written(folder / "train", train), written(folder / "val", pictures(48, 12, 1))])
    wild, biased = written(folder / "wild", pictures(100, 2, 2)), trained(base, train, 10)

    def debias(model=biased, rows=data, **changes):
        given = {"unlabelled": folder / "wild", "teacher": Knowing(), "base": base(), **SETTINGS, **QUICK}
        return unshortcut.debias(model, rows, "red", **given | changes)

    return SimpleNamespace(data=data, wild=wild, biased=biased, debias=debias, result=debias(out=folder / "out"))


def test_the_model_learns_what_the_teacher_knows_and_a_poor_teacher_is_no_success(case):
    record = case.result.record
    assert on_conflicts(case.biased) < 20 and on_conflicts(case.result.model) > 85
    assert record["goal_met"] and record["gain"]["cross_validated"] and record["unlabelled"]["count"] == 100
    assert on_conflicts(case.debias(teacher=Knowing(sees_class=False)).model) < on_conflicts(case.result.model) - 15


def test_a_caveat_says_when_another_method_won(case):
    others = case.debias(method="auto", options={"candidates": "transplant"}).record
    assert others["goal_met"] and "unlabelled-unused" in [each["kind"] for each in others["caveats"]]
    assert "unlabelled-unused" not in [each["kind"] for each in case.result.record["caveats"]]


def test_a_teacher_that_may_have_learned_data_gives_no_cross_validated_evidence(case):
    teacher = Knowing()
    teacher.head = nn.Linear(1, 2)
    assert "cross_validated" not in (case.debias(teacher=teacher).record["gain"] or {})


def test_the_images_worth_labelling_conflict_and_can_be_added_to_data(case):
    rows = pd.read_csv(f"{case.result.out}.private/to-label.csv")
    truth = case.wild.set_index("file_name").loc[rows["file_name"]].reset_index().assign(split="val")
    assert list(rows) == list(case.data) and rows[["label", "red"]].isna().all(axis=None) and len(rows) == 56
    assert ((truth["label"] == "b") != (truth["red"] == "1"))[:40].all()
    assert b"wild" not in everything_in(case.result.out)
    record = case.debias(rows=pd.concat([case.data, truth])).record
    assert record["goal_met"] and record["unlabelled"]["count"] == 44


def test_an_unlabelled_image_is_on_record_can_be_forgotten_and_stays_out(case, tmp_path):
    file, inputs = case.wild["file_name"][0], Path(f"{case.result.out}.private/rows.csv").read_text()
    assert all(f"{sha256(each)},,unlabelled" in inputs for each in case.wild["file_name"])
    with pytest.raises(unshortcut.InputError, match="a method that retrains"):
        unshortcut.forget(case.result.model, case.data, images=[file], method="neggrad")
    asked = {"images": [file], "base": base(), "max_loss": 100, "out": tmp_path / "cleaned"}
    cleaned = unshortcut.forget(case.result.model, case.data, **asked)
    assert cleaned.record["exact"] and "debiasing-undone" in [each["kind"] for each in cleaned.record["caveats"]]
    assert "unlabelled" not in (tmp_path / "cleaned.private/rows.csv").read_text()
    # It comes back under another name, and in another format.
    folder = shutil.copytree(Path(file).parent, tmp_path / "wild")
    Image.open(file).save(folder / "again.bmp")
    again = case.debias(cleaned.model, unlabelled=folder, out=tmp_path / "again", options={"steps": 1})
    inputs = (tmp_path / "again.private/rows.csv").read_text()
    assert again.record["unlabelled"]["count"] == 99 and sha256(file) not in inputs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unlabelled": None}, "Name that folder"),
        ({"unlabelled": "nowhere"}, "is no folder"),
        ({"unlabelled": Path(__file__).parents[1] / "stored"}, "holds no image"),
        ({"teacher": "nowhere"}, "does not exist"),
        ({"method": "dfr", "options": None}, "no use for --unlabelled"),
        ({"unlabelled": None, "teacher": None}, "needs unlabelled images"),
    ],
)
def test_refusals(case, changes, message):
    with pytest.raises(unshortcut.InputError, match=message):
        case.debias(**changes)


@pytest.mark.parametrize("teacher", [None, "none"])
def test_the_base_stands_in_when_asked_or_offline(case, teacher, monkeypatch):
    monkeypatch.setattr("unshortcut.pipeline.unlabelled.DEFAULT_TEACHER", "nowhere")
    record = case.debias(teacher=teacher, options={"steps": 1}).record
    assert record["unlabelled"]["teacher"] is None
    assert ("teacher-unavailable" in [each["kind"] for each in record["caveats"]]) == (teacher is None)


def test_a_transformers_backbone_without_a_head_is_read_at_the_students_size(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=56)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 56, "width": 56}).save_pretrained(tmp_path)
    teacher = load_teacher(tmp_path, Preprocessing((1, 130, 130), (0.0,), (1.0,)), 2, torch.device("cpu"), Notes())
    assert teacher.is_generic and teacher.preprocessing.input_size == (3, 126, 126)
    assert teacher.features(torch.randn(2, 3, 126, 126)).shape == (2, 16)
