"""What users have stored keeps opening. Add a folder under `stored` for each new format version; never edit one."""

import json
import shutil
from pathlib import Path

import pytest

import unshortcut

STORED = Path(__file__).parent / "stored"


def leaves(content, path=()):
    if not (isinstance(content, dict | list) and content):
        return {path: content}
    parts = content.items() if isinstance(content, dict) else enumerate(content)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*.json")), ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_stored_file_opens_whole(file):
    assert leaves(json.loads(file.read_bytes())).items() <= leaves(unshortcut.read(file)).items()


def test_a_stored_record_gains_the_keys_that_it_implies():
    stored, record = json.loads((STORED / "1/unshortcut.json").read_bytes()), unshortcut.read(STORED / "1")
    assert not stored.keys() & {"history", "exact", "selected_on_val", "layers"}
    assert (record["history"], record["exact"], record["selected_on_val"]) == ([], True, False)


def test_a_stored_record_still_gives_its_recipe_and_forgotten_classes(original, manifest, tmp_path):
    model = shutil.copytree(original, tmp_path / "model")
    shutil.copy(STORED / "1/unshortcut.json", model)
    record = unshortcut.train(manifest, like=model, epochs=1).record
    assert (record["recipe"]["lr"], record["recipe"]["batch_size"], record["forgotten_classes"]) == (3e-3, 32, ["coat"])


def test_stored_benchmark_results_still_give_their_tables(tmp_path):
    unshortcut.bench(STORED / "1/results.json", out=tmp_path / "tables")
    assert "| retrain | 1 |" in "".join(
        file.read_text(encoding="utf-8") for file in (tmp_path / "tables").rglob("*.md")
    )


def test_a_later_format_is_refused_by_name(tmp_path):
    (tmp_path / "audit.json").write_text('{"format_version": 99}')
    with pytest.raises(unshortcut.InputError, match=r"format_version 99.*Upgrade"):
        unshortcut.read(tmp_path)
