"""Small models trained on the embedded data, shared by the whole suite. Nothing here downloads."""

import gc
import json
import os
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from shared import CLASSES, RECIPE, built_once, memoised

import unshortcut
from unshortcut.audits import subjects
from unshortcut.cli.main import main
from unshortcut.datasets.fashion import write_fashion

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

# xdist hands out whole files in order. With the slowest first, no worker is left alone with one at the end.
SLOWEST = ("test_docs", "test_studies", "test_verdict", "test_bench", "test_methods", "test_rewind", "test_ranks")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOWEST.index(item.path.stem) if item.path.stem in SLOWEST else len(SLOWEST))
    # Every full garbage collection would otherwise walk all of torch and transformers.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Before the fixtures, so that no test depends on which ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def search_for_duplicates_once():
    """Every audit searches its splits for copies, and most audits here share their images with others."""

    def content(*galleries):
        return tuple((*each.names, *each.hashes, *each.pairs.items()) for each in galleries)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subjects, "find_duplicates", memoised(subjects.find_duplicates, content))
        yield


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Four classes whose `colour` gives them away in train: 480 train, 120 val and 200 test rows."""
    return built_once(tmp_path_factory, "data", lambda out: write_fashion(out, CLASSES, share=0.5)) / "manifest.csv"


@pytest.fixture(scope="session")
def few_rows(tmp_path_factory):
    """The same classes in 96 train rows, half in other colours, for tests that need no accuracy."""
    folder = built_once(tmp_path_factory, "few", lambda out: write_fashion(out, CLASSES, conflicting=0.5, share=0.1))
    return folder / "manifest.csv"


@pytest.fixture(scope="session")
def original(manifest, tmp_path_factory):
    """A timm folder with a small ResNet that took the shortcut."""

    def build(folder):
        unshortcut.train(manifest, out=folder / "model", **RECIPE)

    return built_once(tmp_path_factory, "original", build) / "model"


@pytest.fixture(scope="session")
def retrained(manifest, original, tmp_path_factory):
    """The same recipe without the class `coat`."""

    def build(folder):
        unshortcut.train(manifest, like=original, without="coat", out=folder / "model")

    return built_once(tmp_path_factory, "retrained", build) / "model"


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
