"""An output appears whole or not at all, and never replaces an input or a file of the user's."""

import hashlib
import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from unshortcut import InputError
from unshortcut.benchmark.folder import Destination, write_whole
from unshortcut.outputs import OutputFolder, writing_together
from unshortcut.outputs.inventory import LIST_FILE


def tree(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != LIST_FILE)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def replace(folder):
    with OutputFolder(folder, overwrite=True).writing() as new:
        (new / "record").write_text("new")
    assert tree(folder) == {"record": b"new"}


def assert_refused(folder, name):
    before = tree(folder)
    with pytest.raises(InputError, match=f"changed since: {re.escape(repr(name))}\\. "):
        OutputFolder(folder, overwrite=True)
    assert tree(folder) == before


@pytest.fixture
def old(tmp_path):
    with OutputFolder(tmp_path / "old", overwrite=False).writing() as folder:
        (folder / "weights").write_text("old")
    return tmp_path / "old"


@pytest.mark.parametrize("on_windows", [False, True])
def test_overwrite_replaces_the_whole_folder(old, monkeypatch, on_windows):
    if on_windows:
        monkeypatch.delattr("os.chown", raising=False)
    with pytest.raises(InputError, match="pass --overwrite"):
        OutputFolder(old, overwrite=False)
    with OutputFolder(old, overwrite=True).writing() as folder:
        (folder / "record").write_text("new")
    assert tree(old.parent) == {"old/record": b"new"}


@pytest.mark.parametrize(
    "name", ["letter.txt", ".env", "a/b/c.txt", "weights", "._forgotten", ".unshortcut-notes/a.txt"]
)
def test_a_file_that_the_user_added_or_changed_is_named_and_kept(old, name):
    assert_refused(put(old, {name: "new"}), name)


def test_a_link_an_empty_folder_or_another_output_inside_is_kept(old):
    (old / "link").symlink_to(old.parent)
    assert_refused(old, "link")
    (old / "link").unlink()
    (old / "later").mkdir()
    assert_refused(old, "later")
    replace(old / "later")
    assert_refused(old, "later/record")


@pytest.mark.parametrize("name", ["report.html", "audit.json", "config.json", "model.safetensors", "options.json"])
def test_a_file_that_only_has_one_of_our_names_is_kept(tmp_path, name):
    assert_refused(put(tmp_path, {name: {"format_version": 1}}), name)


def test_an_output_that_was_copied_browsed_or_thinned_is_still_replaced(old, tmp_path):
    replace(put(shutil.copytree(old, tmp_path / "copy", copy_function=shutil.copy), {".DS_Store": "", "._weights": ""}))
    (old / "weights").unlink()
    replace(old)


def test_a_file_that_appears_during_the_run_is_kept(old):
    with pytest.raises(InputError, match="'letter'"), OutputFolder(old, overwrite=True).writing():
        put(old, {"letter": "mine"})
    assert tree(old.parent) == {"old/weights": b"old", "old/letter": b"mine"}


def test_a_folder_without_a_list_of_its_files_is_never_replaced(old):
    (old / LIST_FILE).unlink()
    assert_refused(old, "weights")


def test_a_benchmark_resumes_beside_a_users_file_and_never_deletes_it(tmp_path):
    out = tmp_path / "run"
    for mine in ("plots/mine.png", "models/mine.pt", "models/b/seed-0/mine.txt"):
        with Destination(out, {"suite": {}}, False, []) as destination:
            write_whole(destination.open().path / "results.md", mine)
            replace(out / "models/b/seed-0")
        put(out, {mine: "mine"})
        with Destination(out, {"suite": {}}, False, []) as destination:
            destination.open()
        assert_refused(out, mine)
        (out / mine).unlink()
        shutil.rmtree(out / "plots", ignore_errors=True)
    with Destination(out, {"other": 1}, True, []) as destination:
        destination.open()
    assert list(tmp_path.iterdir()) == [out] and list(tree(out)) == ["options.json"]


def test_two_runs_never_share_a_folder(tmp_path):
    out = tmp_path / "run"
    with Destination(out, {}, False, []) as first, Destination(out, {}, True, []) as started_too:
        first.open()
        for second in (started_too.open, lambda: Destination(out, {}, False, []), lambda: replace(out)):
            with pytest.raises(InputError, match="in use by another run"):
                second()
    assert Destination(out, {}, False, []).resumes


def test_a_killed_run_leaves_no_lock(old):
    script = """
import sys
from unshortcut.outputs import OutputFolder
with OutputFolder(sys.argv[1], overwrite=True).locked():
    print(flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script, old], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        with pytest.raises(InputError, match="in use by another run"):
            OutputFolder(old, overwrite=True)
        run.kill()
    replace(old)
    assert list(old.parent.iterdir()) == [old]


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


def test_a_killed_write_leaves_the_old_output_and_none_of_the_new(old):
    script = """
import os, signal, sys
from unshortcut.outputs import OutputFolder
with OutputFolder(sys.argv[1], overwrite=True).writing() as folder:
    (folder / "weights").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, old], check=False).returncode == -signal.SIGKILL
    assert tree(old) == {"weights": b"old"}
    deadline = time.monotonic() + 30
    while b"half" in tree(old.parent).values() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert b"half" not in tree(old.parent).values()


def test_the_next_run_removes_what_a_power_cut_left(old):
    with OutputFolder(old, overwrite=True).writing() as folder:
        staging = folder.parent
    put(staging, {"new/weights": "half"})
    replace(old)
    assert list(old.parent.iterdir()) == [old]


def test_resume_state_is_private_and_lasts_until_the_output_is_written(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt), OutputFolder(out, overwrite=False).resuming() as state:
        put(state, {"epoch": "3"})
        with pytest.raises(InputError, match="in use by another run"):
            OutputFolder(out, overwrite=False)
        raise KeyboardInterrupt
    with OutputFolder(out, overwrite=False).resuming() as state:
        assert tree(state) == {"epoch": b"3"} and mode(state) == 0o700
    replace(out)
    assert list(tmp_path.iterdir()) == [out]


def test_of_two_runs_that_overlap_the_later_one_does_not_replace_the_other(old):
    slower = OutputFolder(old, overwrite=True)
    replace(old)
    with pytest.raises(InputError, match="written by another run"), slower.writing():
        pass
    assert tree(old) == {"record": b"new"}


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("given", [0o700, 0o750, 0o755])
def test_a_replaced_folder_and_its_files_keep_their_permissions(old, given):
    replace(old)
    old.chmod(given), (old / "record").chmod(0o600)
    replace(old)
    assert (mode(old), mode(old / "record")) == (given, 0o600)


def write_both(out, content, secret):
    output = OutputFolder(out, overwrite=True)
    with writing_together(output, output.private_store()) as (public, private):
        put(public, {"weights": content}), put(private, secret)


def test_a_private_store_is_its_owners_and_goes_with_its_model(old):
    store = old.with_name("old.private")
    write_both(old, "first", {"sums.safetensors": "first"})
    assert (mode(store), mode(store / "sums.safetensors")) == (0o700, 0o600)
    write_both(old, "second", {})
    assert list(old.parent.iterdir()) == [old]
    with pytest.raises(InputError, match="inside the other"):
        OutputFolder(old, overwrite=True).private_store(old / "private")


def test_a_model_and_its_store_are_replaced_together_or_not_at_all(old, monkeypatch):
    write_both(old, "first", {"sums": "first"})
    rename = os.rename

    def failing(source, target):
        if str(target).endswith("old.private") and os.fspath(source).endswith("new"):
            raise OSError("No space left on device")
        rename(source, target)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(InputError, match="Could not write"):
        write_both(old, "second", {"sums": "second"})
    assert tree(old.parent) == {"old/weights": b"first", "old.private/sums": b"first"}


def write_model(out, content):
    """As a model's record does, the public file holds the digest of the store."""
    write = OutputFolder(out, overwrite=True)
    with writing_together(write, write.private_store()) as (public, private):
        put(private, {"history.json": content})
        put(public, {"record.json": hashlib.sha256(content.encode()).hexdigest()})
    return out.with_name(f"{out.name}.private")


def test_a_replaced_model_takes_its_store_along(tmp_path):
    out = tmp_path / "model"
    write_model(out, "first")
    replace(out)
    assert list(tmp_path.iterdir()) == [out]
    write_model(out, "second")
    output = OutputFolder(out, overwrite=True)
    with writing_together(output, output.private_store(tmp_path / "vault")) as (_, private):
        put(private, {"sums": "third"})
    assert tree(tmp_path) == {"vault/sums": b"third"}


def test_a_store_stays_that_is_an_input_or_another_models_or_holds_a_file_of_the_users(tmp_path):
    out = tmp_path / "model"
    store = write_model(out, "first")
    output = OutputFolder(out, overwrite=True)
    output.protect([[store / "history.json"]])
    with output.writing() as new:
        put(new, {"record.json": "of a model without a store"})
    replace(out)
    assert tree(store) == {"history.json": b"first"}
    put(write_model(out, "second"), {"letter": "mine"})
    with pytest.raises(InputError, match=r"private store.*'letter'"):
        OutputFolder(out, overwrite=True)


KILLED_AT_A_RENAME = """
import itertools, os, signal, sys
from pathlib import Path
from unshortcut.outputs import OutputFolder, scratch, writing_together

out, form, last = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
# As when a container is killed, no other process is left to clean up.
scratch._REMOVER = ""
os.path.ismount = lambda path: form == "mount" and path == out
output = OutputFolder(out, overwrite=True)
stores = [] if form == "no store" else [output.private_store(f"{out}.private")]
rename, count = os.rename, itertools.count()

def counted(source, target):
    rename(source, target)
    if next(count) == last:
        os.kill(os.getpid(), signal.SIGKILL)

with writing_together(output, *stores) as folders:
    for folder in folders:
        (folder / "content").write_text("second")
    os.rename = counted
"""


def killed_at(rename, out, form):
    write_model(out, "first")
    status = subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, out, form, str(rename)], check=False).returncode
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("form", ["store", "no store", "mount"])
def test_after_a_kill_at_any_rename_the_next_run_finds_one_model_with_its_own_store(form, tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: form == "mount" and path.name == "model" and is_mounted)
    first = {"model/record.json": hashlib.sha256(b"first").hexdigest().encode(), "model.private/history.json": b"first"}
    second = {"model/content": b"second"} | ({} if form == "no store" else {"model.private/content": b"second"})
    found = []
    for rename in itertools.count():
        out, is_mounted = tmp_path / str(rename) / "model", False
        if not killed_at(rename, out, form):
            break
        is_mounted = True
        OutputFolder(out, overwrite=True)
        found.append([first, second].index(tree(out.parent)))
        assert not list(out.parent.rglob(".unshortcut-*.*"))
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.mark.parametrize(("rename", "message"), [(2, "'letter'"), (5, "in the way")])
def test_finishing_a_killed_run_keeps_what_the_user_put_there_since(rename, message, tmp_path):
    out = tmp_path / "model"
    assert killed_at(rename, out, "store")
    put(out, {"letter": "mine"})
    with pytest.raises(InputError, match=message):
        OutputFolder(out, overwrite=True)
    assert out.rename(tmp_path / "mine").joinpath("letter").read_text() == "mine"
    OutputFolder(out, overwrite=True)
    assert tree(out) == {"content": b"second"}


def test_a_mount_point_is_filled_in_place_and_keeps_no_store_beside_it(tmp_path, monkeypatch):
    volume = tmp_path / "volume"
    (volume / "lost+found").mkdir(parents=True)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == volume)
    inode = volume.stat().st_ino
    with OutputFolder(volume, overwrite=False).writing() as folder:
        put(folder, {"weights": "old"})
        assert list(tmp_path.iterdir()) == [volume]
    with pytest.raises(InputError, match="pass --overwrite"):
        OutputFolder(volume, overwrite=False)
    replace(volume)
    assert volume.stat().st_ino == inode
    assert {each.name for each in volume.iterdir()} == {"lost+found", "record", LIST_FILE}
    with pytest.raises(InputError, match=r"mount point.*--private"):
        OutputFolder(volume, overwrite=True).private_store()
    assert OutputFolder(volume, overwrite=True).private_store(tmp_path / "kept").is_private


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
