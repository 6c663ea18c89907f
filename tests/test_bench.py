"""Running suites: resuming, failed cells, other places to run, and what the results hold."""

import csv
import json
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import pytest
from PIL import Image

import unshortcut
from unshortcut.benchmark.experiments import measure

COMMAND = [sys.executable, "-m", "unshortcut", "bench"]
TABLES = ("results.csv", "results.md", "results.tex")
HOSTILE = "=1+1 <script> a_b|c $x^$ ../"
HEAD = """
train = { arch = "test_resnet", pretrained = false, size = 32, epochs = 3, lr = 3e-3, batch_size = 16 }
budget = { lr = 1e-3, steps = 2, batch_size = 8 }
datasets.mine = { class = "coat", attribute = "colour", limit = { train = 96, val = 32, test = 48 } }
"""
SUITE = f"""
seeds = 2
figures = ["shortcut", "partition", "grad-cam"]
{HEAD}
datasets.absent = {{ class = "cat" }}
[methods]
retrain = {{}}
neggrad = {{}}
'{HOSTILE}' = {{ method = "mask-logit" }}
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    file = tmp_path_factory.mktemp("suite") / "tiny.toml"
    file.write_text(SUITE)
    return file


@pytest.fixture(scope="module")
def finished(suite, manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("bench") / "run"
    unshortcut.bench(suite, out=out, data={"mine": manifest})
    return out


@pytest.fixture
def small(tmp_path):
    """One seed and no figures, for tests of the machinery."""
    file = tmp_path / "small.toml"
    file.write_text(f"{HEAD}\nmethods = {{ neggrad = {{}}, mask-logit = {{}} }}")
    return file


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("cells/*/*/*.json")}


def wait_until(holds, process):
    deadline = time.monotonic() + 300
    while not holds():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def assert_agrees(results, finished):
    """Workers use other thread counts, so a borderline image may differ."""
    assert results["counts"] == {"done": 3, "failed": 0, "pending": 0}
    expected = {cell["row"]: cell["figures"] for cell in unshortcut.read(finished)["cells"] if cell["seed"] == 0}
    for cell in results["cells"][:2]:
        assert cell["figures"]["accuracy"] == pytest.approx(expected[cell["row"]]["accuracy"], abs=8)


def test_tables_hold_the_mean_and_spread_of_the_cells(finished):
    results = unshortcut.read(finished)
    assert results["counts"] == {"done": 8, "failed": 0, "pending": 0}
    assert results["skipped"] == ["absent"]
    assert "Skipped absent" in (finished / "results.md").read_text()
    for row in results["tables"][0]["rows"]:
        values = [cell["figures"]["retain_accuracy"] for cell in results["cells"] if cell["row"] == row["row"]]
        expected = {"mean": statistics.mean(values), "sd": statistics.stdev(values), "seeds": 2}
        assert row["values"]["retain_accuracy"] == pytest.approx(expected, abs=1e-3)


def test_a_cell_is_what_the_commands_give(finished, tmp_path):
    original, manifest = finished / "models/mine/seed-1", finished / "data/mine/manifest.csv"
    options = {"lr": 1e-3, "steps": 2, "batch_size": 8}
    model = unshortcut.forget(original, manifest, "coat", method="neggrad", options=options, seed=1, out=tmp_path / "m")
    audited = unshortcut.audit(model.out, manifest, "coat", attributes="colour", seed=1)["models"]["model"]
    (cell,) = (each for each in unshortcut.read(finished)["cells"] if (each["seed"], each["row"]) == (1, "neggrad"))
    for key in ("accuracy", "groups", "recovery", "train"):
        assert cell["figures"][key] == audited[key]


def test_users_names_stay_text(finished):
    with (finished / "results.csv").open(newline="") as file:
        assert f"'{HOSTILE}" in {row["method"] for row in csv.DictReader(file)}
    assert r"| =1+1 &lt;script&gt; a\_b\|c \$x^\$ ../ | 2 |" in (finished / "results.md").read_text()
    latex = r"=1+1 \textless{}script\textgreater{} a\_b\textbar{}c \$x\textasciicircum{}\$ ../ & 2 &"
    assert latex in (finished / "results.tex").read_text()
    assert len(stamps(finished)) == 8


def test_plots_and_tables_are_drawn_again_from_the_results(finished, tmp_path, cli):
    done = cli("bench", finished / "results.json", "--out", tmp_path / "again")
    assert done.status == 0 and "<script>" in done.out
    for name in TABLES:
        assert (tmp_path / "again" / name).read_bytes() == (finished / name).read_bytes()
    for name in ("table-results", "shortcut-mine", "partition-mine", "grad-cam-mine"):
        assert Image.open(tmp_path / "again/plots" / f"{name}.png").convert("L").getextrema() == (0, 255)


def test_a_killed_run_resumes_and_gives_the_same_tables(suite, manifest, finished, tmp_path):
    out = tmp_path / "run"
    with subprocess.Popen([*COMMAND, suite, "--out", out, "--data", f"mine={manifest}"]) as process:
        try:
            wait_until(lambda: len(stamps(out)) >= 5, process)
        finally:
            process.kill()
    before, counts = stamps(out), unshortcut.read(out)["counts"]
    assert counts["done"] >= 4 and counts["pending"]
    unshortcut.bench(suite, out=out, data={"mine": manifest})
    assert before.items() < stamps(out).items()
    for name in TABLES:
        assert (out / name).read_bytes() == (finished / name).read_bytes()


def test_a_folder_made_otherwise_is_refused_and_left_alone(suite, manifest, finished, tmp_path, cli):
    before = (finished / "results.json").read_bytes(), stamps(finished)
    edited, fewer = tmp_path / suite.name, tmp_path / "fewer.csv"
    edited.write_text(SUITE.replace("steps = 2", "steps = 3"))
    header, *rows = manifest.read_text().splitlines()
    fewer.write_text("\n".join([header, *(f"{manifest.parent}/{row}" for row in rows[::2])]))
    for file, data, flags, said in [
        (suite, manifest, ["--seeds", 3], "seeds was 2 and is now 3"),
        (suite, manifest, ["--seed", 1], "seed was 0 and is now 1"),
        (edited, manifest, [], "steps was 2 and is now 3"),
        (suite, fewer, [], "other images or rows for mine"),
    ]:
        refused = cli("bench", file, "--out", finished, "--data", f"mine={data}", *flags)
        assert refused.status == 2 and said in refused.err
    assert ((finished / "results.json").read_bytes(), stamps(finished)) == before


def test_another_folder_or_an_input_is_never_replaced(small, manifest, tmp_path, cli):
    (tmp_path / "mine").mkdir()
    assert "exists" in cli("bench", small, "--out", tmp_path / "mine", "--data", f"mine={manifest}").err
    for out in (manifest.parent, manifest.parent / "images", small.parent):
        before = sorted(out.rglob("*"))
        refused = cli("bench", small, "--out", out, "--data", f"mine={manifest}", "--overwrite")
        assert refused.status == 2 and "are never changed" in refused.err and sorted(out.rglob("*")) == before


def test_a_failed_cell_is_reported_and_tried_again(small, manifest, tmp_path, cli, monkeypatch):
    def breaking(*arguments, method, **options):
        if method == "neggrad":
            raise RuntimeError("out of memory")
        return unshortcut.forget(*arguments, method=method, **options)

    arguments = ["bench", small, "--out", tmp_path / "run", "--data", f"mine={manifest}", "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(measure, "forget", breaking)
        first = cli(*arguments)
    assert first.status == 3 and "neggrad failed: RuntimeError: out of memory" in first.err
    assert [cell["status"] for cell in first.json["cells"]] == ["done", "failed", "done"]
    assert "| neggrad | 0 | n/a |" in (tmp_path / "run/results.md").read_text()
    second = cli(*arguments)
    assert second.status == 0 and "2 of 3 cells are already done" in second.err


def test_debiasing_is_scored_against_the_references(tmp_path):
    file = tmp_path / "debias.toml"
    job = 'embedded = ["coat", "bag"], forget = "label=coat,colour=magenta"'
    file.write_text(HEAD.replace('class = "coat"', job) + "methods = { retrain = {}, gradient-ascent = {} }")
    cells = unshortcut.bench(file, out=tmp_path / "run")["cells"]
    _, retrained, ascent = (cell["figures"] for cell in cells)
    efficiency = 1 / (1 + ascent["seconds"] / retrained["seconds"])
    assert ascent["co_bum"]["components"]["efficiency"] == pytest.approx(efficiency)
    assert retrained["co_bum"]["components"]["quality"] == 1
    assert ascent["drops"].keys() >= {"demographic_parity", "equalized_odds", "accuracy_gap"}


def test_local_workers_agree_with_one_process(small, manifest, finished, tmp_path):
    assert_agrees(unshortcut.bench(small, out=tmp_path / "run", data={"mine": manifest}, jobs=2), finished)


@pytest.fixture
def cluster(tmp_path):
    """A one-node Ray cluster that speaks only to loopback: its address, and the environment for a client."""
    # Without this file Ray asks cloud metadata servers where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    # Ray's socket paths must be short, which pytest's folders are not.
    scratch = tempfile.mkdtemp(prefix="ray")
    environment = os.environ | {"HOME": str(tmp_path), "RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}
    # Despite its name, this makes Ray take 127.0.0.1 as the node's address on any system.
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"]
    start += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0", "--include-dashboard=false"]
    log = tmp_path / "ray.log"
    with log.open("w") as output, subprocess.Popen(start, env=environment, stdout=output) as head:
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text(), head)
            yield f"127.0.0.1:{port}", environment
        finally:
            head.terminate()
    shutil.rmtree(scratch, ignore_errors=True)


def test_a_ray_cluster_agrees_with_one_process(small, manifest, finished, cluster, tmp_path):
    address, environment = cluster
    command = [*COMMAND, small, "--out", tmp_path / "run", "--data", f"mine={manifest}", "--ray", address, "--json"]
    printed = subprocess.run([*command, "--device", "cpu"], env=environment, stdout=subprocess.PIPE, timeout=600).stdout
    assert_agrees(json.loads(printed), finished)
