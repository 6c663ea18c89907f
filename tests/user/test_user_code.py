"""The user's own trainer and method, named on the command line or passed as functions."""

import shutil
import sys
from contextlib import nullcontext

import pytest
import torch
from by_heart import DATA, REMOVED, trained
from photos import sha256, write_photos
from torch import nn
from training_script import write_project

import unshortcut
from unshortcut.user.code import load

FUNCTIONS = """
def reads_the_manifest(rows, seed):
    return train(pandas.read_csv("data.csv")[:24].assign(target=[0, 1, 2] * 8), seed)

def saves(rows, seed):
    model = train(rows, seed)
    for file in ("best.pt", "last.pt"):
        torch.save(model.state_dict(), file)
    return model

def raises(*_):
    return 1 / 0

def nothing(*_):
    pass

def two_classes(*_):
    return timm.create_model("test_resnet", num_classes=2)

def another_architecture(*_):
    return timm.create_model("test_efficientnet", num_classes=3)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder: a training script, its manifest and the checkpoint that it saved."""
    folder = tmp_path_factory.mktemp("project")
    rows = write_photos(folder / "data", 10)
    rows.loc[24:, "split"] = "test"
    write_project(folder, "their_script", rows, FUNCTIONS)
    return folder, rows


def test_one_command_gives_a_cleaned_checkpoint_and_its_receipt(project, cli, monkeypatch, tmp_path):
    folder, rows = project
    monkeypatch.chdir(folder)
    seen = sys.modules["their_script"].seen
    seen.clear()
    flags = ("--trainer", "their_script:train", "--json", "--out")
    first = cli(
        "forget", "best.pt", "data.csv", "--forget", "owner=acme", "--receipt", tmp_path / "r", *flags, tmp_path / "v2"
    )
    assert (first.status, first.json["method"], first.json["exact"]) == (0, "retrain", True)
    assert (first.json["receipt"]["verdict"], first.json["receipt"]["replay"]["matches"]) == ("forgotten", True)
    assert seen[-1] == sorted(rows.file_name[9:24])
    assert set().union(*seen) == set(seen[-1])
    seen.clear()
    assert sha256(rows.file_name[0]) in (tmp_path / "r/report.html").read_text(encoding="utf-8")

    second = cli("forget", tmp_path / "v2", "data.csv", "--images", rows.file_name[9], *flags, tmp_path / "v3")
    assert second.status == 0 and seen[-1] == sorted(rows.file_name[10:24])
    # A record names its trainer, and never gets it imported.
    unnamed = cli("audit", tmp_path / "v3", "data.csv", "--replay", "--out", tmp_path / "audit")
    assert unnamed.status == 2 and "--trainer" in unnamed.err


@pytest.mark.parametrize("flag", ["--trainer", "--method"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent:train", "ModuleNotFoundError"),
        ("their_script:absent", "AttributeError"),
        ("their_script:raises", "return 1 / 0"),
        ("their_script:nothing", "returned NoneType"),
        ("their_script:two_classes", "2 outputs"),
        ("their_script:another_architecture", "another architecture"),
    ],
)
def test_code_that_fails_gives_exit_2_and_writes_nothing(flag, name, cause, project, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(project[0])
    done = cli("forget", "best.pt", "data.csv", "--class", "red", flag, name, "--out", tmp_path / "out")
    assert done.status == 2 and cause in done.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "cause"), [("resumes", "original's weights"), ("reads_the_manifest", "was not given")]
)
def test_a_cheating_trainer_gives_exit_3_although_it_replays(name, cause, project, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(project[0])
    flags = ("--trainer", f"their_script:{name}", "--json", "--out", tmp_path / "v2", "--receipt", tmp_path / "r")
    done = cli("forget", "best.pt", "data.csv", "--forget", "owner=acme", *flags)
    assert (done.status, done.json["exact"]) == (3, False) and cause in " ".join(done.json["missed"])
    assert (done.json["receipt"]["verdict"], done.json["receipt"]["replay"]["matches"]) == ("inconclusive", True)


def test_the_models_file_is_put_back_and_the_trainers_other_files_are_the_real_runs(project, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(project[0] / "best.pt", tmp_path)
    result = unshortcut.forget(
        "best.pt", project[1], forget="owner=acme", trainer=load("their_script:saves", project[0])
    )
    assert result.record["exact"] and sha256("best.pt") == sha256(project[0] / "best.pt")
    assert torch.equal(torch.load("last.pt")["fc.weight"], result.model.fc.weight.cpu())
    assert {file.name for file in tmp_path.iterdir()} == {"best.pt", "last.pt"}


def test_a_method_is_judged_by_the_same_goal_as_ours():
    def idle(model, forget, retain):
        return model

    def silence(model, forget, retain):
        (target,) = torch.cat([labels for _, labels in forget]).unique()
        assert all(target not in labels for _, labels in retain)
        model[2].bias.data[target] = -100
        return nn.Sequential(model)

    missed, met = (unshortcut.forget(trained(0), DATA, 0, method=method) for method in (idle, silence))
    assert not missed.goal_met and met.goal_met and not met.record["exact"]
    assert met.record["method"].endswith("silence") and met.model[0][2].bias[0] == -100 < trained(0)[2].bias[0]


def test_an_edit_to_the_code_or_to_what_it_imports_is_loaded(tmp_path):
    (tmp_path / "their_method.py").write_text("from their_settings import RATE\ndef method(): return RATE\n")
    loaded = []
    for rate in (1, 1, 2):
        (tmp_path / "their_settings.py").write_text(f"RATE = {rate}\n")
        loaded.append(load("their_method:method", tmp_path))
    assert [each.function() for each in loaded] == [1, 1, 2]
    assert loaded[0].digest == loaded[1].digest != loaded[2].digest


@pytest.mark.parametrize("caller_casts", [False, True])
def test_a_trainer_with_mixed_precision_learns_as_it_does_by_itself(caller_casts):
    """Inside another autocast block, torch would go on using the first step's weights."""

    def trainer(rows, seed):
        torch.manual_seed(seed)
        model, (inputs, labels) = nn.Linear(48, 3), DATA["train"][:]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            with torch.autocast("cpu"):
                loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model

    original, alone = trained(0), trainer(None, 0)
    with torch.autocast("cpu", enabled=False):
        assert not torch.equal(trainer(None, 0).weight, alone.weight)
    with torch.autocast("cpu") if caller_casts else nullcontext():
        result = unshortcut.forget(original, DATA, images=REMOVED, trainer=trainer, device="cpu")
    assert torch.equal(result.model.weight, alone.weight)
