"""The manual's `sh` and `python` examples run, inside the folder that the demo writes."""

import doctest
import inspect
import json
import os
import re
import runpy
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from photos import COLOURS, write_photos

import unshortcut
from unshortcut.algorithms.registry import METHODS
from unshortcut.auditing.attacks.registry import ATTACKS

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def examples(page):
    """A block under a comment that names a file is saved as that file, and any other is run."""
    pattern = r"^(?:<!-- file: (\S+) -->\n)?```(sh|python)\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run(command, cli):
    """A plain command runs in this process, which spares it the import of torch."""
    if command.startswith("unshortcut ") and not set(command) & set("|&;$*"):
        done = cli(*shlex.split(command, comments=True)[1:])
        assert done.status == 0, f"{command}\n{done.err}"
        return
    if script := re.fullmatch(r"python (\w+\.py)", command):
        runpy.run_path(script[1], run_name="__main__")
        return
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", command], env=os.environ | {"PATH": path}, check=True)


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
def test_examples_run(page, demo, cli, monkeypatch):
    monkeypatch.chdir(demo)
    registered = set(METHODS)
    try:
        for file, language, code in examples(page):
            if file:
                Path(file).write_text(code, encoding="utf-8")
                continue
            if language == "python":
                exec(compile(code, page.name, "exec"), {"__name__": __name__})
                continue
            for command in re.split(r"^((?:unshortcut|python) .*)", code.replace("\\\n", ""), flags=re.MULTILINE):
                run(command, cli)
    finally:
        for name in set(METHODS) - registered:
            del METHODS[name]


def test_the_example_for_the_transformers_trainer_replays(tmp_path):
    transformers = pytest.importorskip("transformers")
    rows, script = write_photos(tmp_path / "data", 4), {}
    exec(next(code for file, _, code in examples(ROOT / "docs/api.md") if file == "my_transformer.py"), script)
    script |= {"BASE": tmp_path / "base", "CLASSES": list(COLOURS)}
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "base")
    for folder in ("base", "model"):
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / folder)
    script["train"](rows.assign(target=[0, 1, 2] * 4), 0).save_pretrained(tmp_path / "model")
    request = {"images": [rows.file_name[0]], "trainer": script["train"], "receipt": tmp_path / "receipt"}
    assert unshortcut.forget(tmp_path / "model", rows, **request).receipt["replay"]["matches"] is True


@pytest.mark.parametrize("verb", ["train", "discover", "debias", "forget", "audit", "read"])
def test_a_verbs_docstring_explains_every_argument_and_its_example_runs(verb, original, manifest, tmp_path):
    function = getattr(unshortcut, verb)
    assert [name for name in inspect.signature(function).parameters if f"{name}:" not in function.__doc__] == []
    names = {"unshortcut": unshortcut, "model": original, "data": manifest, "out": tmp_path / "out"}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, verb, None, 0)
    assert example.examples and not doctest.DocTestRunner().run(example).failed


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
