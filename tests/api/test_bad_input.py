"""Bad files and flags end in exit 2 and one line that names the cause, with nothing written or changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from shared import CLASSES

from unshortcut.datasets.fashion import write_fashion

HTML = b"<!DOCTYPE html><title>Sign in</title>"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
FORGET = "forget model data/manifest.csv --class coat --method mask-logit --out out"
DEBIAS = "debias model data/manifest.csv --out out"
AUDIT = "audit model data/manifest.csv --out out"
BARE = "--arch test_resnet --size 32 --labels labels.txt"


@pytest.fixture(scope="module")
def template(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(original, folder / "model")
    write_fashion(folder / "data", CLASSES, share=0.04)
    torch.save(load_file(original / "model.safetensors"), folder / "bare.pt")
    (folder / "labels.txt").write_text("\n".join(sorted(CLASSES)))
    return folder


@pytest.fixture(autouse=True)
def project(template, tmp_path, monkeypatch):
    """A folder with model/, bare.pt, labels.txt and data/, which a test may spoil."""
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project"))


@pytest.fixture
def refused(cli):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def check(command, *parts):
        before = contents()
        done = cli(*command.split())
        # Notes on what was assumed may come first.
        error = done.err.splitlines()[-1]
        assert (done.status, done.out) == (2, ""), done.err
        assert error.startswith("Error: ") and "Traceback" not in done.err
        assert all(part in error for part in parts), error
        assert contents() == before

    return check


def edit_manifest(change):
    table = pd.read_csv("data/manifest.csv")
    change(table).to_csv("data/manifest.csv", index=False)


def with_cell(column, value):
    """Changes row 3 of the file, which is a train row."""
    edit_manifest(lambda table: table.assign(**{column: table[column].mask(table.index == 1, value)}))


def on_bare(flags, file="bare.pt"):
    return f"{FORGET.replace('model', file)} {flags}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FORGET.replace("coat", "caot"), "Unknown class 'caot'. Nearest: 'coat'"),
        (FORGET.replace("coat", "#4"), "#0 to #3"),
        (FORGET.replace("mask-logit", "cupit"), "Nearest: 'cupid'"),
        (FORGET.replace("mask-logit", "dfr"), "dfr"),
        (FORGET.replace("mask-logit", "neggrad --set rl=1"), "Nearest: 'lr'"),
        (FORGET.replace("mask-logit", "neggrad --set lr=fast"), "a finite number"),
        (FORGET + " --set lr", "key=value"),
        (FORGET + " --class t-shirt --class trouser --class pullover", "every class"),
        (FORGET + " --device gpu", "Use cpu, cuda"),
        (FORGET + " --label-map gone.csv", "gone.csv"),
        (FORGET.replace("model", "modle"), "MODEL modle does not exist"),
        (FORGET.replace("model", "data"), "has no config.json"),
        (FORGET.replace("data/manifest.csv", "gone.csv"), "DATA gone.csv does not exist"),
        (FORGET.replace("data/manifest.csv", "model"), "no class folders"),
        (FORGET.replace("data/manifest.csv", "bare.pt"), "bare.pt"),
        (DEBIAS + " --attribute color", "Nearest: 'colour'"),
        (DEBIAS + " --attribute colour --forget colour=pink", "matches no row"),
        (DEBIAS + " --attribute colour --forget split=train", "matches every row"),
        (AUDIT + " --attribute color", "Nearest: 'colour'"),
        (AUDIT + " --class caot", "Nearest: 'coat'"),
        (AUDIT + " --original gone", "MODEL gone does not exist"),
        ("train data --out out --arch resnet81", "Nearest: 'resnet18'"),
        ("train data --out out --like model --without caot", "Nearest: 'coat'"),
        (on_bare(""), "Pass --arch"),
        (on_bare("--arch test_resnot"), "Nearest: 'test_resnet'"),
        (on_bare("--arch torchvision:resnet81"), "'torchvision:resnet18'"),
        (on_bare("--arch test_convnext"), "bare.pt does not match --arch test_convnext"),
        (on_bare("--arch test_resnet --size 32"), "Unknown class 't-shirt'"),
        (on_bare(BARE.replace("labels.txt", "gone.txt")), "--labels gone.txt"),
        (on_bare(BARE.replace("32", "0")), "at least 1 px"),
        (on_bare(BARE.replace("32", "100000")), "limit of 4096 px"),
        (on_bare(BARE + " --preprocess labels.txt"), "labels.txt as JSON"),
        (FORGET.replace("--out out", "--out data/images"), "data/images"),
        (FORGET.replace("--out out", "--out model"), "never changed"),
        (FORGET.replace("--out out", "--out model --overwrite"), "never changed"),
        (FORGET.replace("--out out", "--out model/config.json --overwrite"), "is a file"),
        (FORGET.replace("--out out", "--out data/images --overwrite"), "never changed"),
        (AUDIT.replace("--out out", "--out data --overwrite"), "never changed"),
        ("train data --like model --out model --overwrite", "never changed"),
    ],
)
def test_bad_flags(refused, command, message):
    refused(command, message)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("labels.txt", "", "is empty"),
        ("labels.txt", "coat\npullover\n", "4 outputs and 2 class names"),
        ("preprocess.json", '{"means": 0.5}', "Nearest: 'mean'"),
        ("preprocess.json", '{"input_size": 32}', "[channels, height, width]"),
        ("preprocess.json", "[0.5]", "one JSON object"),
    ],
)
def test_bad_descriptions_of_a_checkpoint(refused, file, content, message):
    Path("preprocess.json").write_text("{}")
    Path(file).write_text(content)
    refused(on_bare(BARE + " --preprocess preprocess.json"), message)


def test_an_existing_output_needs_overwrite(cli, refused):
    Path("out").mkdir()
    refused(FORGET, "--overwrite")
    assert cli(*FORGET.split(), "--overwrite").status == 0


def test_a_method_that_data_cannot_serve_names_those_that_would_work(refused):
    edit_manifest(lambda table: table.drop(columns="colour"))
    refused(DEBIAS + " --method balance", "afr")
    edit_manifest(lambda table: table[table["label"] == "coat"])
    refused(FORGET.replace("mask-logit", "finetune"), "cupid")


@pytest.mark.parametrize("file", ["bare.pt", "bare.safetensors", "model/model.safetensors"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(HTML, "HTML page"), (LFS, "Git LFS pointer"), (b"", "empty"), (None, "truncated")],
    ids=["html", "lfs", "empty", "truncated"],
)
def test_weights_that_are_not_weights(refused, file, content, cause):
    whole = Path(file if file == "bare.pt" else "model/model.safetensors").read_bytes()
    Path(file).write_bytes(whole[: len(whole) // 2] if content is None else content)
    refused(FORGET if "/" in file else on_bare(BARE, file), file, cause)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {key: value for key, value in weights.items() if key != "fc.bias"}, "it has no fc.bias"),
        (lambda weights: weights | {"fc2.bias": torch.zeros(4)}, "an extra fc2.bias"),
        (lambda weights: weights | {"fc.weight": torch.zeros(4, 7)}, "fc.weight has shape (4, 7)"),
        (lambda weights: weights | {"fc.bias": torch.full([4], torch.nan)}, "not finite"),
        (lambda weights: {"student": weights, "teacher": weights}, "['student', 'teacher']"),
        (lambda _: torch.nn.Linear(2, 2), "model.state_dict()"),
    ],
)
def test_a_checkpoint_that_does_not_fit(refused, change, message):
    torch.save(change(torch.load("bare.pt")), "bare.pt")
    refused(on_bare(BARE), message)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("file", ["bare.pt", "model/pytorch_model.bin"])
def test_no_code_from_a_pickle_runs(refused, file, zipped):
    Path("model/model.safetensors").unlink()
    torch.save({"state_dict": torch.load("bare.pt"), "hook": Hostile()}, file, _use_new_zipfile_serialization=zipped)
    refused(FORGET if "/" in file else on_bare(BARE), file, "mkdir", "could run code")


def test_no_code_from_a_transformers_pickle_runs(refused):
    Path("model/model.safetensors").unlink()
    Path("model/config.json").write_text('{"model_type": "resnet", "hidden_sizes": [8], "depths": [1]}')
    torch.save({"hook": Hostile()}, "model/pytorch_model.bin")
    refused(FORGET, "pytorch_model.bin", "could run code")


def test_a_whole_checkpoint_that_cannot_be_loaded_safely_is_not_called_damaged(refused):
    torch.save(torch.load("bare.pt"), "bare.pt", pickle_protocol=4)
    refused(on_bare(BARE), "more than plain data")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", "{", "config.json as JSON"),
        ("config.json", "{}", "neither timm's"),
        ("config.json", '{"architecture": "test_resnot"}', "Nearest: 'test_resnet'"),
        ("unshortcut.json", '{"format_version": 99}', "format_version 99"),
    ],
)
def test_a_damaged_model_folder(refused, file, content, message):
    Path("model", file).write_text(content)
    refused(FORGET, message)


@pytest.mark.parametrize(
    ("column", "value", "command", "cause"),
    [
        ("label", "", FORGET, "blank"),
        ("colour", " ", DEBIAS + " --attribute colour", "blank"),
        ("colour", "", AUDIT + " --attribute colour", "blank"),
        ("file_name", "images/gone.png", FORGET, "gone.png is missing"),
        ("file_name", "images/gone.png", AUDIT, "gone.png is missing"),
        ("file_name", "images/gone.png", "train data --like model --out out", "gone.png is missing"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(refused, column, value, command, cause):
    with_cell(column, value)
    refused(command, "row 3", f"column {column!r}", cause)


@pytest.mark.parametrize(("content", "cause"), [(HTML, "HTML page"), (LFS, "Git LFS"), (None, "truncated")])
def test_an_image_that_is_not_an_image(refused, content, cause):
    file = Path("data/images/0-001.png")
    file.write_bytes(content or file.read_bytes()[:200])
    refused(FORGET, str(file), cause)


def test_forget_never_opens_test_rows(cli):
    edit_manifest(lambda table: table.assign(file_name=table["file_name"].mask(table["split"] == "test", "gone.png")))
    assert cli(*FORGET.split()).status == 0


def test_numbered_folders_keep_their_labels(cli):
    numbers = dict(zip(sorted(CLASSES), ["2", "10", "1", "03"], strict=True))
    Path("labels.txt").write_text("\n".join(numbers.values()))
    edit_manifest(lambda table: table[(table["label"] != "pullover") | (table["split"] != "test")])
    for row in pd.read_csv("data/manifest.csv").itertuples():
        folder = Path("folders", row.split, numbers[row.label])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("data", row.file_name), folder)
    flags = [*BARE.split(), "--preprocess", "model/config.json", "--json"]
    by_number = cli("audit", "bare.pt", "folders", "--out", "numbered", *flags).json
    by_name = cli(*AUDIT.split(), "--json").json
    assert by_number["checked_classes"] == ["2", "1", "03"]
    assert by_number["models"]["model"]["accuracy"] == by_name["models"]["model"]["accuracy"] > 40


def test_two_classes_work_with_a_warning(cli):
    weights = torch.load("bare.pt")
    torch.save(weights | {key: weights[key][:2] for key in ("fc.weight", "fc.bias")}, "bare.pt")
    Path("labels.txt").write_text("coat\npullover")
    edit_manifest(lambda table: table[table["label"].isin(["coat", "pullover"])])
    done = cli(*on_bare(BARE).split())
    assert done.status == 0 and "trivial" in done.err


@pytest.mark.parametrize("name", ["[bold]<script>", "=1+1", "\x1b[2Jcoat"])
def test_odd_class_names_stay_text_in_the_terminal(cli, name):
    Path("labels.txt").write_text(Path("labels.txt").read_text().replace("coat", name))
    edit_manifest(lambda table: table[table["label"] == "coat"].replace("coat", name))
    done = cli(*AUDIT.replace("model", "bare.pt").split(), *BARE.split(), "--attribute", "colour")
    assert done.status == 0 and name.replace("\x1b", "\\x1b") in done.out and "\x1b" not in done.out


def test_a_missing_extra_is_named(refused, monkeypatch):
    for package in ("peft", "transformers"):
        monkeypatch.setitem(sys.modules, package, None)
    refused(DEBIAS + " --attribute colour --forget label=coat --method lora", "unshortcut[lora]")
    Path("model/config.json").write_text('{"model_type": "resnet"}')
    refused(FORGET, "unshortcut[transformers]")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "unshortcut", "forget", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "pandas"}
