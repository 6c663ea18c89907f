"""What users have stored keeps opening. Add a folder under `stored` for each new format version; never edit one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from photos import TINY, everything_in, in_the_sums, write_photos
from safetensors.torch import load_file, save_file
from torch.utils.data import TensorDataset

import unshortcut

STORED = Path(__file__).parents[1] / "stored"


def leaves(content, path=()):
    if not (isinstance(content, dict | list) and content):
        return {path: content}
    parts = content.items() if isinstance(content, dict) else enumerate(content)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*.json")), ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_stored_file_opens_whole(file):
    assert leaves(json.loads(file.read_bytes())).items() <= leaves(unshortcut.read(file)).items()


def keys(content):
    """Every path of keys, with the positions in lists left out."""
    paths = [tuple(part for part in path if isinstance(part, str)) for path in leaves(content)]
    return {path[:length] for path in paths for length in range(1, len(path) + 1)}


def test_todays_audit_and_record_have_every_key_of_the_stored_ones(original, retrained, few_rows):
    models = {"original": original, "retrained": retrained}
    result = unshortcut.forget(original, few_rows, "coat", method="mask-logit")
    audit = unshortcut.audit(result.model, few_rows, "coat", attributes="colour", **models)
    assert keys(json.loads((STORED / "1/audit.json").read_bytes())) - keys(audit) == set()
    assert json.loads((STORED / "1/unshortcut.json").read_bytes()).keys() <= {
        *result.record,
        *unshortcut.read(original),
    }


def points():
    """The DATA of the stored removable models."""
    numbers, labels = torch.arange(48), torch.arange(48) % 3
    return TensorDataset(numbers[:, None] * torch.tensor([3, 5, 7, 11]) % 47 / 32 + 4 * torch.eye(4)[labels], labels)


def test_a_stored_private_store_opens_whole_and_its_model_replays_and_takes_another_request():
    folder, model = (
        STORED / "store-1",
        torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3)),
    )
    stored = json.loads((folder / "model.private/history.json").read_bytes())["record"]
    stored.pop("store", None)
    assert leaves(stored).items() <= leaves(unshortcut.read(folder / "model")).items()
    model.load_state_dict(load_file(folder / "model/model.safetensors"))
    history = folder / "model.private"
    assert unshortcut.audit(model, points(), history=history, replay=True)["verdict"] == "forgotten"
    result = unshortcut.forget(model, points(), images=[6, 7], history=history)
    assert result.record["exact"] and result.record["details"] == {"subtracted": 2, "remaining": 43}
    assert unshortcut.audit(result.model, points(), replay=True)["verdict"] == "forgotten"


def test_a_pickle_with_its_history_and_sums_inside_opens_and_the_next_one_has_neither(tmp_path):
    stored = torch.load(STORED / "0.1/removable.pt", weights_only=False)
    result = unshortcut.forget(stored, points(), images=[6, 7])
    assert result.record["exact"] and result.record["details"] == {"subtracted": 2, "remaining": 40}
    removed = result.record["history"][0]["images"]
    torch.save(result.model, tmp_path / "next.pt")
    assert len(removed) == 6 and removed[0].encode() in everything_in(STORED / "0.1/removable.pt")
    assert removed[0].encode() not in everything_in(tmp_path) and b"_unshortcut_ledger" not in everything_in(tmp_path)


def test_a_folder_with_its_history_and_sums_inside_opens_and_the_next_one_is_split(tmp_path):
    rows, old = write_photos(tmp_path / "data"), tmp_path / "old"
    recipe = unshortcut.train(rows[9:], removable=True, out=old, **TINY).record["recipe"]
    save_file(load_file(old / "model.safetensors"), old / "model.safetensors")
    shutil.move(f"{old}.private/removable.sums", old)
    shutil.rmtree(f"{old}.private")
    record = json.loads((STORED / "0.1/unshortcut.json").read_bytes())
    record["recipe"]["backbone"] = recipe["backbone"]
    (old / "unshortcut.json").write_text(json.dumps(record))
    Path(rows.file_name[0]).unlink()
    rows = rows.drop(columns="owner")
    assert unshortcut.train(rows, like=old).record["trained_rows"] == 27
    result = unshortcut.forget(old, rows, images=[rows.file_name[9]], out=tmp_path / "new")
    assert result.record["exact"] and result.record["history"][0]["filters"] == ["owner=acme"]
    assert in_the_sums(result.out, rows.file_name[1:]) == 26 and b"acme" not in everything_in(result.out)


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
