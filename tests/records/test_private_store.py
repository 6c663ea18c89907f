"""What ships tells nothing of who was removed, and what stays private keeps them out."""

import copy
import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
import torch
from photos import COLOURS, TINY, everything_in, in_the_sums, sha256, write_photos
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_tensor

import unshortcut
from unshortcut.records.store import StoredFile


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def rows(folder):
    return write_photos(folder / "data")


@pytest.fixture(scope="module")
def model(rows, folder):
    return unshortcut.train(rows, removable=True, out=folder / "model", **TINY)


@pytest.fixture(scope="module")
def cleaned(model, rows, folder):
    return unshortcut.forget(model.out, rows, forget="owner=acme", out=folder / "cleaned")


def traces(content, rows):
    hashes = list(map(sha256, rows.file_name))
    texts = [text.encode() for text in ("acme", "photo0", *hashes)]
    return sum(each in content for each in [*texts, *map(bytes.fromhex, hashes)])


def test_only_the_store_names_anyone(cleaned, rows, folder, tmp_path):
    torch.save(cleaned.model, tmp_path / "module.pt")
    assert traces(everything_in(cleaned.out, tmp_path) + pickle.dumps(cleaned), rows) == 0
    assert traces(everything_in(folder / "cleaned.private"), rows) > len(rows)
    assert (folder / "cleaned.private").stat().st_mode & 0o777 == 0o700
    public = json.loads((cleaned.out / "unshortcut.json").read_bytes())
    assert public["history"][0]["count"] == 9 and public["history"][0]["when"]
    assert public["store"]["digest"] == sha256(folder / "cleaned.private/history.json")
    assert unshortcut.read(cleaned.out) == cleaned.record and cleaned.record["history"][0]["filters"] == ["owner=acme"]


def test_only_what_is_listed_is_public():
    caveats = [
        {"kind": "copies-included", "effect": "info", "text": "DATA has a copy, such as acme/0.png."},
        {"kind": "a-kind-of-tomorrow", "effect": "info", "text": "Acme left."},
        {"kind": "approximate", "effect": "info", "text": "This result is approximate."},
    ]
    record = {"caveats": caveats, "notes": [each["text"] for each in caveats], "a_key_of_tomorrow": ["acme"]}
    record |= {"base": "/home/acme/base.pt", "method": "acme.training:forget", "seed": 7, "hashes": {"data": "acme"}}
    record |= {"curves": [{"attribute": "acme"}], "replay": {"rows": "acme", "plan": {"start": "base"}}}
    public = unshortcut.records.public_part(record | {"history": [{"count": 2, "ticket": "acme"}]})
    assert "acme" not in json.dumps(public).lower()
    assert (public["notes"][2], public["seed"], public["history"][0]["count"]) == (caveats[2]["text"], 7, 2)
    assert unshortcut.records.public_part(record | {"base": "timm/resnet18"})["base"] == "timm/resnet18"


def test_a_model_without_removed_images_needs_no_store(cleaned, original, manifest, tmp_path):
    out = unshortcut.forget(original, manifest, "coat", method="mask-logit", out=tmp_path / "out").out
    shutil.rmtree(f"{out}.private")
    later = unshortcut.forget(out, manifest, "trouser", method="mask-logit").record
    assert later["forgotten_classes"] == ["coat", "trouser"]
    with pytest.raises(unshortcut.InputError, match="another model's store"):
        unshortcut.forget(out, manifest, "trouser", history=f"{cleaned.out}.private")


@pytest.mark.parametrize("form", ["folder", "weights", "pickle"])
def test_a_model_without_its_store_is_refused_until_the_store_is_named(form, cleaned, rows, folder, tmp_path):
    hints = {}
    if form == "folder":
        alone = shutil.copytree(cleaned.out, tmp_path / "alone")
    elif form == "pickle":
        alone = pickle.loads(pickle.dumps(cleaned.model))
    else:
        alone = shutil.copy(cleaned.out / "model.safetensors", tmp_path / "v2.safetensors")
        hints = {"arch": "test_resnet", "labels": list(COLOURS), "preprocess": cleaned.out / "config.json"}
    request = {"images": [rows.file_name[20]], **hints}
    with pytest.raises(unshortcut.InputError, match="--history"):
        unshortcut.forget(alone, rows, **request)
    with pytest.raises(unshortcut.InputError, match="another model's store"):
        unshortcut.forget(alone, rows, history=folder / "model.private", **request)
    later = unshortcut.forget(alone, rows, history=folder / "cleaned.private", **request).record
    assert later["exact"] and later["details"]["remaining"] == 26 and len(later["history"]) == 2
    assert unshortcut.audit(alone, rows, **hints)["models"]["model"]["accuracy"] > 50


def test_history_none_goes_on_and_a_copy_in_memory_keeps_the_store(cleaned, rows, tmp_path):
    alone = shutil.copytree(cleaned.out, tmp_path / "alone")
    assert unshortcut.train(rows, like=alone, history="none").record["trained_rows"] == 36
    assert unshortcut.train(rows, like=copy.deepcopy(cleaned.model)).record["trained_rows"] == 27


def test_the_store_can_be_kept_elsewhere_and_damage_is_noticed(model, rows, cli, tmp_path):
    rows.to_csv(data := tmp_path / "data.csv", index=False)
    flags = ("--forget", "owner=acme", "--out", tmp_path / "out", "--private")
    assert cli("forget", model.out, data, *flags, tmp_path / "out/inside").status == 2
    assert cli("forget", model.out, data, *flags, tmp_path / "vault").status == 0
    assert not (tmp_path / "out.private").exists()
    shutil.copy(f"{model.out}.private/removable.sums", tmp_path / "vault")
    done = cli("train", data, "--like", tmp_path / "out", "--history", tmp_path / "vault", "--out", tmp_path / "next")
    assert done.status == 2 and "damaged, or another model's" in done.err


def test_removed_photos_may_be_deleted_and_no_others(tmp_path):
    rows = write_photos(tmp_path / "data", 6)
    model = unshortcut.train(rows, removable=True, out=tmp_path / "model", **TINY).out
    unshortcut.forget(model, rows, images=rows.file_name[:3], out=(out := tmp_path / "out"))
    for file in rows.file_name[:3]:
        Path(file).unlink()
    assert unshortcut.train(rows, like=out).record["trained_rows"] == 15
    assert unshortcut.audit(out, rows)["models"]["model"]["accuracy"] > 50
    assert unshortcut.forget(out, rows, images=[rows.file_name[3]], out=tmp_path / "later").record["exact"]
    assert in_the_sums(tmp_path / "later", rows.file_name[3:]) == 14
    Path(rows.file_name[9]).unlink()
    with pytest.raises(unshortcut.InputError, match=r"photo3\.png"):
        unshortcut.train(rows, like=out)


def test_a_removed_image_is_recognised_in_another_form(cleaned, rows, tmp_path):
    Image.open(rows.file_name[0]).resize((64, 64)).save(again := tmp_path / "again.jpg", quality=90)
    joined = pd.concat([rows[9:], rows[:1].assign(file_name=str(again), owner="new")])
    assert unshortcut.train(joined, like=cleaned.model).record["trained_rows"] == 27
    cropped = torch.stack([to_tensor(Image.open(file))[:, :32, 16:] for file in rows.file_name]) * 2 - 1
    for first in (0, 9):
        tensors = TensorDataset(cropped[first:], torch.arange(first, 36) % 3)
        record = unshortcut.train(tensors, like=cleaned.model).record
        assert (record["exact"], record["trained_rows"]) == (True, 27)


def test_a_flag_of_one_value_cannot_be_repeated(model, rows, cli, tmp_path):
    rows.to_csv(data := tmp_path / "data.csv", index=False)
    done = cli("forget", model.out, data, "--forget", "owner=acme", "--forget=label=red", "--out", tmp_path / "out")
    assert done.status == 2 and "--forget is given 2 times" in done.err
    for name, part in (("a.txt", rows[:2]), ("b.txt", rows[2:4])):
        (tmp_path / name).write_text("\n".join(part.file_name))
    lists = ("--images", tmp_path / "a.txt", "--images", tmp_path / "b.txt")
    assert cli("forget", model.out, data, *lists, "--out", tmp_path / "out").status == 0
    assert (in_the_sums(model.out, rows.file_name[:4]), in_the_sums(tmp_path / "out", rows.file_name[:4])) == (4, 0)


def test_a_large_file_stays_on_disk_and_outlasts_the_replacement_of_its_store(tmp_path):
    file, content = tmp_path / "large", bytes(range(256)) * 2**15
    StoredFile.of([content[:9], content[9:]]).save(file)
    tracemalloc.start()
    held, peak = StoredFile.open(file), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held.digest == sha256(file) and peak < len(content) / 4
    file.unlink()
    file.write_bytes(b"another")
    assert held.read(2**22 + 3, 4) == bytes([3, 4, 5, 6])
