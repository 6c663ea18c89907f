"""A suite with the user's own checkpoint, trainer and method."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from shared import CLASSES

import unshortcut
from unshortcut.benchmark import run

CODE = """
from lab_settings import AMOUNT

def lower(model, forget, retain):
    model.fc.bias.data[next(iter(forget))[1][0]] -= AMOUNT
    return model

def broken(model, forget, retain):
    return 1 / 0
"""
TRAINER = """
import pathlib, timm

def train(train, seed):
    with pathlib.Path(__file__).with_name("trained-on").open("a") as file:
        print(*train["label"], file=file)
    model = timm.create_model("test_resnet", num_classes=4)
    model.fc.bias.data[0] = -100
    return model
"""
SUITE = f"""
model = "best.pt"
arch = "test_resnet"
size = 32
labels = {json.dumps(sorted(CLASSES))}
trainer = "lab_training:train"
datasets.mine = {{ class = "coat", limit = {{ train = 96, val = 32, test = 48 }} }}
[methods]
mine = {{ method = "lab_methods:lower" }}
"""


@pytest.fixture
def lab(original, tmp_path, monkeypatch):
    """A folder with the suite and all that it names. It is not the current one."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(run, "write_plots", lambda *_: [])
    torch.save(load_file(original / "model.safetensors"), tmp_path / "best.pt")
    files = {"lab_methods.py": CODE, "lab_training.py": TRAINER, "lab_settings.py": "AMOUNT = 0", "suite.toml": SUITE}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_an_edit_to_the_users_code_or_model_runs_its_rows_again(lab, manifest):
    def ran():
        before = {(file, file.stat().st_mtime_ns) for file in lab.glob("run/cells/*/*/*.json")}
        results = unshortcut.bench(lab / "suite.toml", out=lab / "run", data={"mine": manifest})
        assert not results["counts"]["failed"], results["cells"]
        files = lab.glob("run/cells/*/*/*.json")
        rows = {file.stem for file in files if (file, file.stat().st_mtime_ns) not in before}
        return rows, results.table("results").set_index("method")["forget_accuracy"]

    rows, accuracy = ran()
    assert rows == {"original", "mine"} and accuracy["mine"] == accuracy["original"] > 20
    (lab / "suite.toml").write_text(SUITE + "retrain = {}")
    assert ran()[0] == {"retrain"} and {*(lab / "trained-on").read_text().split()} == {*CLASSES} - {"coat"}
    (lab / "lab_settings.py").write_text("AMOUNT = 99")
    rows, accuracy = ran()
    assert rows == {"mine"} and accuracy["mine"] == 0
    (lab / "lab_training.py").write_text(TRAINER.replace("-100", "-200"))
    assert ran()[0] == {"retrain"}
    (lab / "suite.toml").write_text(SUITE + "[tables.results]\nrows = ['original']")
    torch.save({key: value * 0 for key, value in torch.load(lab / "best.pt").items()}, lab / "best.pt")
    assert ran()[0] == {"original"}


def test_a_method_that_raises_fails_its_cell_with_its_own_traceback(lab, manifest, cli):
    debiasing = 'forget = "label=coat,colour=magenta", attribute = "colour"'
    suite = SUITE.replace('class = "coat"', debiasing) + "'lab_methods:broken' = {}"
    (lab / "suite.toml").write_text(suite)
    done = cli("bench", lab / "suite.toml", "--out", lab / "run", "--data", f"mine={manifest}", "--json")
    assert done.status == 3 and "return 1 / 0" in done.err
    assert [cell["status"] for cell in done.json["cells"]] == ["done", "done", "failed"]
    assert "row with the method retrain" in done.json["cells"][1]["figures"]["co_bum"]["reason"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("lab_methods:lower", "lab_methods:lowr", "Cannot import lab_methods:lowr"),
        ("lab_training:train", "absent:train", "Cannot import absent:train"),
        ('lower" }', 'lower", lr = 1 }', "takes no options"),
        ("best.pt", "last.pt", "last.pt does not exist"),
        ('arch = "test_resnet"', "", "does not name its architecture"),
        ('model = "best.pt"', "", "describes a model of your own"),
        ("limit =", "train.epochs = 1, limit =", "either model or train"),
    ],
)
def test_a_mistake_is_refused_before_any_work(old, new, said, lab, manifest, cli):
    (lab / "suite.toml").write_text(SUITE.replace(old, new))
    refused = cli("bench", lab / "suite.toml", "--out", lab / "run", "--data", f"mine={manifest}")
    assert refused.status == 2 and said in refused.err and not (lab / "run").exists()
