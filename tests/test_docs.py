"""The manual's `sh` and `python` examples run, inside the folder that the demo writes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import unshortcut
from unshortcut.algorithms.registry import METHODS

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "demo"
    unshortcut.demo(folder)
    return folder


def test_the_demo_shows_a_shortcut_and_forgets_its_class(demo):
    audit = unshortcut.read(demo)
    model, original = audit["models"]["model"], audit["models"]["original"]
    assert original["aligned_accuracy"] > original["conflicting_accuracy"] + 30
    assert original["forget_accuracy"] > 40 and model["forget_accuracy"] == 0
    assert audit["verdict"] in (demo / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, demo, monkeypatch):
    monkeypatch.chdir(demo)
    registered = set(METHODS)
    try:
        for language, code in examples(page):
            if language == "python":
                exec(compile(code, page.name, "exec"), {"__name__": __name__})
                continue
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            done = subprocess.run(
                ["bash", "-ec", code], env=os.environ | {"PATH": path}, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"
    finally:
        for name in set(METHODS) - registered:
            del METHODS[name]


def test_every_method_is_documented():
    text = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    assert [name for name in METHODS if f"| `{name}` |" not in text] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
