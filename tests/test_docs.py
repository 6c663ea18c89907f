"""The manual's `sh` and `python` examples run, inside the folder that the demo writes."""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import unshortcut
from unshortcut.algorithms.registry import METHODS
from unshortcut.auditing.attacks.registry import ATTACKS

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "demo"
    unshortcut.demo(folder)
    return folder


def test_the_demo_finds_its_shortcut_and_removes_it(demo):
    first = json.loads((demo / "shortcut/found/discovery.json").read_text())["findings"][0]
    assert (first["kind"], first["label"], first["status"]) == ("mark", "coat", "confirmed")
    models = unshortcut.read(demo / "shortcut/audit")["models"]
    assert models["original"]["conflicting_accuracy"] < 20 and models["model"]["conflicting_accuracy"] > 60


def test_the_demos_audit_tells_a_hidden_class_from_a_forgotten_one(demo):
    audit = unshortcut.read(demo)
    model, original, retrained = (audit["models"][role] for role in ("model", "original", "retrained"))
    assert original["forget_accuracy"] > 80 and model["forget_accuracy"] == 0
    for figures in (original, audit["control"]):
        leads = [figures["recovery"][name] - retrained["recovery"][name] for name in ATTACKS]
        assert statistics.median(leads) > 15 and max(leads) > 50
    assert audit["verdict"] == "forgotten"
    assert "<h1>The model has forgotten “sandal”" in (demo / "report.html").read_text(encoding="utf-8")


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


def test_every_method_and_attack_is_documented():
    methods, attacks = ((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("methods.md", "audit.md"))
    assert [name for name in METHODS if f"| `{name}` |" not in methods] == []
    assert [name for name in ATTACKS if f"`{name}`" not in attacks] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if heading else [""]
        assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
