"""An output appears whole or not at all, and never replaces an input."""

import json
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from unshortcut import InputError
from unshortcut.outputs import OutputFolder


def tree(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/weights").write_text("old")
    return tmp_path / "old"


def test_overwrite_replaces_the_whole_folder(old):
    with pytest.raises(InputError, match="pass --overwrite"):
        OutputFolder(old, overwrite=False)
    with OutputFolder(old, overwrite=True).writing() as folder:
        (folder / "record").write_text("new")
    assert tree(old.parent) == {"old/record": b"new"}


def test_a_folder_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(InputError, match="exists"), OutputFolder(tmp_path / "out", overwrite=False).writing():
        (tmp_path / "out").mkdir()


@pytest.mark.parametrize(
    ("out", "given"),
    [
        ("old", "old"),
        ("old", "old/weights"),
        ("link", "old"),
        ("old", "link/weights"),
        ("old/../old/", "old"),
        ("old/weights", "old"),
        (".", "elsewhere"),
    ],
)
def test_an_input_is_refused_even_with_overwrite(old, monkeypatch, out, given):
    monkeypatch.chdir(old.parent)
    (old.parent / "link").symlink_to(old)
    with pytest.raises(InputError, match="--out"):
        OutputFolder(out, overwrite=True, inputs=[given])


@pytest.mark.parametrize("out", ["weights/out", "x" * 300], ids=["under a file", "long name"])
def test_an_impossible_destination_is_refused_at_once(old, out):
    with pytest.raises(InputError, match="Cannot write --out"):
        OutputFolder(old / out, overwrite=False)


def test_an_interrupted_write_leaves_the_old_output(old):
    with pytest.raises(KeyboardInterrupt), OutputFolder(old, overwrite=True).writing() as folder:
        (folder / "weights").write_text("half")
        raise KeyboardInterrupt
    assert list(old.parent.iterdir()) == [old] and tree(old) == {"weights": b"old"}


def test_a_killed_write_leaves_the_old_output(old):
    script = """
import os, signal, sys
from unshortcut.outputs import OutputFolder
with OutputFolder(sys.argv[1], overwrite=True).writing() as folder:
    (folder / "weights").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, old], check=False).returncode == -signal.SIGKILL
    assert tree(old) == {"weights": b"old"}


@contextmanager
def disk_full_after(size):
    """Writes past `size` fail with an OS error, in Python and in native code alike."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("form", ["folder", "checkpoint"])
def test_a_full_disk_leaves_the_old_output(cli, original, manifest, old, tmp_path_factory, form):
    model = [original]
    if form == "checkpoint":
        file = tmp_path_factory.mktemp("bare") / "weights.pt"
        torch.save(load_file(original / "model.safetensors"), file)
        names = json.loads((original / "config.json").read_text())["label_names"]
        file.with_suffix(".txt").write_text("\n".join(names))
        model = [file, "--arch", "test_resnet", "--size", 32, "--labels", file.with_suffix(".txt")]
    with disk_full_after(200_000):
        done = cli("forget", *model, manifest, "--class", "coat", "--method", "mask-logit", "--out", old, "--overwrite")
    assert done.status == 2 and "Free some space" in done.err.splitlines()[-1]
    assert list(old.parent.iterdir()) == [old] and tree(old) == {"weights": b"old"}


def test_written_files_have_the_usual_permissions(original, tmp_path):
    (tmp_path / "usual").touch()
    assert {file.stat().st_mode for file in original.iterdir()} == {(tmp_path / "usual").stat().st_mode}
