"""Small models trained on the embedded data, shared by the whole suite. Nothing here downloads."""

import json
import os
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

import unshortcut
from unshortcut.cli.main import main
from unshortcut.datasets.fashion import write_fashion

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

CLASSES = ("t-shirt", "trouser", "pullover", "coat")
RECIPE = {
    "arch": "test_resnet",
    "size": 32,
    "epochs": 6,
    "lr": 3e-3,
    "batch_size": 32,
    "pretrained": False,
    "augment": False,
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Before the fixtures, so that no test depends on which ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Four classes whose `colour` gives them away in train: 480 train, 120 val and 200 test rows."""
    return write_fashion(tmp_path_factory.mktemp("fashion"), CLASSES, share=0.5)


@pytest.fixture(scope="session")
def original(manifest, tmp_path_factory):
    """A timm folder with a small ResNet that took the shortcut."""
    return unshortcut.train(manifest, out=tmp_path_factory.mktemp("original") / "model", **RECIPE).out


@pytest.fixture(scope="session")
def retrained(manifest, original, tmp_path_factory):
    """The same recipe without the class `coat`."""
    out = tmp_path_factory.mktemp("retrained") / "model"
    return unshortcut.train(manifest, like=original, without="coat", out=out).out


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process: `cli("forget", model, ...)`."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["unshortcut", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run
