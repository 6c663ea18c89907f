"""Concepts, the page to decide on them, `--suspect` and `--edit`, on pictures where a green blot gives a class away."""

import shlex
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from chromium import opened, requested
from PIL import Image, ImageDraw
from planted_cues import SIDE, Detector, close_up, photos, radiographs, with_plant
from selenium.webdriver.common.by import By
from tiny import Plain, as_images, trained
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut import InputError
from unshortcut.caveats import Notes
from unshortcut.datasets.cues import Cue, PixelScale
from unshortcut.datasets.sources import read_listing
from unshortcut.discovery import suspicions, words
from unshortcut.discovery.cues.registry import CUE_KINDS
from unshortcut.engine.goals.groups import GroupGoal
from unshortcut.pipeline import bias
from unshortcut.report.cure import Cure

LABELS = ["plain", "<b>'s $(x)"]
SETTINGS = {"labels": LABELS, "size": SIDE, "preprocess": {"crop_pct": 1.0, "mean": 0.5, "std": 0.25}}
TRANSPLANT = {"method": "transplant", "options": {"lr": 3e-3, "steps": 80}}


def blot(picture, random=None):
    """Of any shape and in any place."""
    picture, corner = picture.copy(), torch.randint(SIDE - 10, (2,)).tolist()
    far = [each + extent for each, extent in zip(corner, torch.randint(7, 11, (2,)).tolist(), strict=True)]
    ImageDraw.Draw(picture).ellipse([*corner, *far], (20, 230, 20))
    return picture


def drawn(count, conflict_every, seed):
    """The label is a step in brightness from left to right. The blot is far easier to see."""
    torch.manual_seed(seed)
    labels = torch.arange(count) % 2
    has_blot = (labels ^ (torch.arange(count) // 2 % conflict_every == 0)).bool()
    pictures = 0.25 + photos(count, seed) / 2 + (labels - 0.5).view(-1, 1, 1, 1) * torch.linspace(-0.2, 0.2, SIDE)
    pictures[has_blot] = with_plant(pictures[has_blot].clamp(0, 1), blot)
    return pictures.clamp(0, 1), labels, has_blot


def model_of(pictures, labels, steps):
    return trained(lambda: Plain(2), TensorDataset((pictures - 0.5) / 0.25, labels), steps)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("blots"), []
    splits = {"train": drawn(200, 25, 0), "val": drawn(120, 20, 1), "test": drawn(120, 2, 2)}
    for split, parts in splits.items():
        for picture, label, has_blot in zip(*parts, strict=True):
            Image.fromarray((255 * picture).byte().permute(1, 2, 0).numpy()).save(file := folder / f"{len(rows)}.bmp")
            rows.append({"file_name": str(file), "label": LABELS[label], "split": split, "blot": bool(has_blot)})
    table = pd.DataFrame(rows)
    table.drop(columns="blot").to_csv(folder / "data.csv", index=False)
    pictures, _, has_blot = splits["train"]
    biased, fair = model_of(pictures, has_blot.long(), 40), model_of(*drawn(400, 2, 3)[:2], 150)
    # Without the search for marks, only its concept can find the blot.
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(CUE_KINDS, "mark")
        found = unshortcut.discover(biased, folder / "data.csv", out=folder / "found", all_rows=True, **SETTINGS)
    paths = {"folder": folder, "data": folder / "data.csv", "manifest": folder / "found/manifest.csv"}
    return SimpleNamespace(table=table, biased=biased, fair=fair, found=found, **paths)


@torch.no_grad()
def on_conflicts(model, of=(0, 1)):
    pictures, labels, _ = drawn(200, 1, 4)
    is_right = model.cpu()((pictures - 0.5) / 0.25).argmax(1) == labels
    return 100 * is_right[torch.isin(labels, torch.tensor(of))].float().mean().item()


def test_the_strongest_concept_is_what_the_model_follows(world):
    first = world.found["concepts"][0]
    assert first["label"] == LABELS[1] and first["interval"][0] < first["effect"] and first["interval"][0] > 60
    assert first["share_in_class"] > 85 and first["share_elsewhere"] < 10 and 5 < first["area"] < 20
    assert ((pd.read_csv(world.manifest)[first["column"]] == "yes") == world.table["blot"]).mean() > 0.95
    assert world.found.table("concepts")["column"][0] == first["column"]
    # The same images, and a model that ignores the blot.
    others = unshortcut.discover(world.fair, world.data, **SETTINGS)
    blots = [
        each
        for each in others["concepts"]
        if (others.table("images")[each["column"]] == "yes").eq(world.table["blot"])[:320].mean() > 0.95
    ]
    assert blots and all(each["effect"] < 15 for each in blots)


def test_a_concept_is_removed_and_audited_when_named_and_only_then(world, tmp_path):
    column = world.found["concepts"][0]["column"]
    result = unshortcut.debias(world.biased, world.manifest, column, **TRANSPLANT, **SETTINGS)
    assert result.goal_met and on_conflicts(world.biased) < 20 and on_conflicts(result.model) > 70
    audited = unshortcut.audit(
        result.model,
        world.manifest,
        attributes=column,
        original=world.biased,
        shortcuts=world.folder / "found",
        **SETTINGS,
    )
    (tested,) = [each for each in audited["shortcuts"] if each["column"] == column]
    assert tested["original_effect"] > 60 and tested["effect"] < 15
    # A concept's column is never taken for an attribute, wherever the table is copied to.
    table = world.found.table("images").assign(blot=world.table["blot"])
    assert [each for each in read_listing(table).likely_attributes() if each.startswith(("concept", "blot"))] == [
        "blot"
    ]
    (shutil.copytree(world.folder / "found", tmp_path / "found") / "concepts.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"concepts\.npz.*discover` again"):
        unshortcut.debias(world.biased, shutil.copy(world.manifest, tmp_path / "found/mine.csv"), column, **SETTINGS)
    with pytest.raises(InputError, match="only the folder that `discover` wrote"):
        unshortcut.debias(world.biased, table, column, **SETTINGS)


def test_a_teachers_features_define_the_concepts(world):
    found = unshortcut.discover(world.biased, world.data, teacher=world.fair, **SETTINGS)
    assert found["concepts"][0]["effect"] > 60
    assert [each["area"] for each in found["concepts"]] != [each["area"] for each in world.found["concepts"]]


def test_ticks_on_the_page_give_the_command(world, original, manifest, tmp_path):
    (tmp_path / "my model's").symlink_to(original)
    rows = pd.read_csv(manifest).drop(columns="colour").query("label in ('coat', 'trouser')")[::2]
    rows.assign(file_name=[manifest.parent / each for each in rows["file_name"]]).to_csv(
        tmp_path / "d.csv", index=False
    )
    found = unshortcut.discover(tmp_path / "my model's", tmp_path / "d.csv", out=tmp_path / "found")
    with opened(page := tmp_path / "found/report.html") as browser:

        def command():
            return browser.find_element(By.CSS_SELECTOR, "#command pre").get_attribute("textContent")

        def toggle(box):
            browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", box)
            box.click()

        assert command() == (found["command"] or "") and requested(browser, page) == {page.as_uri()}
        for box in browser.find_elements(By.CSS_SELECTOR, "input:checked"):
            toggle(box)
        assert command() == ""
        first, concept = browser.find_element(By.CLASS_NAME, "concept"), found["concepts"][0]
        toggle(first.find_element(By.TAG_NAME, "input"))
        assert command() == concept["command"] and shlex.split(command())[2] == str(tmp_path / "my model's")
        pictures = first.find_elements(By.TAG_NAME, "img")
        assert sum(each.is_displayed() for each in pictures) == 5 and pictures[0].size["width"] > 120
        toggle(first.find_element(By.TAG_NAME, "summary"))
        assert all(each.is_displayed() for each in pictures) and len(pictures) > 5
        # A class's name stays text, and with Python objects the command is a call.
        browser.get((world.folder / "found/report.html").as_uri())
        first = browser.find_element(By.CLASS_NAME, "concept")
        toggle(first.find_element(By.TAG_NAME, "input"))
        assert LABELS[1] in first.text and repr(world.found["concepts"][0]["column"]) in command()
        compile(command(), "the page", "eval")
        assert browser.get_log("browser") == []


def test_an_edit_is_tested_trained_against_and_gated_on(world, tmp_path):
    def finding(model, **more):
        found = unshortcut.discover(model, world.data, edits=[blot], **more, **SETTINGS)
        return next(each for each in found["findings"] if each["kind"] == "edit")

    followed, ignored = finding(world.biased, out=tmp_path / "found"), finding(world.fair)
    assert (followed["status"], followed["label"], ignored["status"]) == ("confirmed", LABELS[1], "suspected")
    assert followed["effect"] > 80 and ignored["effect"] < 10 and "edits=[blot]" in followed["command"]
    result = unshortcut.debias(world.biased, world.data, edits=[blot], **TRANSPLANT, **SETTINGS)
    # The edit only adds the blot, so that is all that the model can learn to ignore.
    assert result.goal_met and on_conflicts(world.biased, of=[0]) < 20 and on_conflicts(result.model, of=[0]) > 70
    (before, *_), (after, *_) = (
        unshortcut.audit(each, world.data, edits=blot, **SETTINGS)["edits"] for each in (world.biased, result.model)
    )
    assert before["effect"] > 40 and after["effect"] < 10
    # A stored finding never imports code, and so it cannot be cleared without the flag.
    gate = unshortcut.audit(result.model, world.data, shortcuts=tmp_path / "found", require="reliance<=100", **SETTINGS)
    assert not gate["goal_met"] and "--edit" in gate["requirements"][0]["reason"]


@pytest.mark.parametrize(("is_exact", "is_required"), [(False, False), (True, False), (False, True)])
def test_a_gain_on_real_images_does_not_excuse_following_an_exact_or_a_named_cue(is_exact, is_required):
    pictures, labels, has_blot = drawn(200, 5, 0)
    images = as_images(TensorDataset(pictures, labels, has_blot.long()), 2)
    change = SimpleNamespace(add=lambda batch: batch.pictures, remove=None)
    cue = Cue({}, "edit", "mine:edit", change, PixelScale.of(images), True, is_exact, is_required)

    def answering(answers):
        return lambda scored: F.one_hot(1 - scored.labels if scored.edit else answers[scored.rows], 2).float()

    goal = GroupGoal(answering(has_blot.long()), images, images, ["attribute"], [cue], torch.Generator(), Notes())
    missed = goal.check(answering(labels)).missed
    assert missed == ["The copies for mine:edit went from 0.0% to 0.0%, so the model still follows it."] * (
        is_exact or is_required
    )


@pytest.mark.parametrize("verb", ["discover", "debias"])
@pytest.mark.parametrize(
    ("body", "message"), [("1 / 0", 'broken.py", line 2'), ("return None", "must return the edited")]
)
def test_a_broken_edit_is_bad_input(cli, original, manifest, tmp_path, monkeypatch, verb, body, message):
    (tmp_path / "broken.py").write_text(f"def edit(image):\n    {body}\n")
    monkeypatch.chdir(tmp_path)
    finished = cli(verb, original, manifest, "--edit", "broken:edit", "--out", "out")
    assert finished.status == 2 and message in finished.err and not (tmp_path / "out").exists()


class Greens:
    """An image-text model that knows one word, and counts what it reads."""

    read = 0

    def __init__(self, *_):
        Greens.read = 0

    def texts(self, phrases):
        return 50 * torch.tensor([[1.0, 0] if "green" in phrase else [0, 1.0] for phrase in phrases])

    def images(self, scene, images):
        Greens.read += len(images)
        pictures = scene.pictures(images)
        greenness = (pictures[:, 1] - pictures[:, 0]).amax((1, 2))
        return torch.stack([greenness, torch.full_like(greenness, 0.5)], 1)


@pytest.fixture
def greens(monkeypatch):
    for module in (words, bias):
        monkeypatch.setattr(module, "Describer", Greens)
    monkeypatch.setattr(suspicions, "ROUND_IMAGES", 24)


def test_words_become_a_model_labelled_column_from_a_part_of_the_images(world, greens, tmp_path):
    found = unshortcut.discover(
        world.biased, world.data, suspect="a green blot | no blot", out=tmp_path / "o", **SETTINGS
    )
    (finding,) = [each for each in found["findings"] if each["kind"] == "suspicion"]
    written = pd.read_csv(tmp_path / "o/manifest.csv")[finding["column"]]
    assert written[:320].eq("a green blot").eq(world.table["blot"][:320]).mean() > 0.98 and Greens.read == 120
    assert finding["status"] == "confirmed" and set(written[320:]) == {"unread"}
    assert "“no blot”: 160 images, model-labelled" in (tmp_path / "o/report.html").read_text()
    # Test rows change no finding, and those that share the tie cannot clear the model.
    table = world.table[(world.table["split"] != "test") | (world.table["blot"] == (world.table["label"] != "plain"))]
    more = {"suspect": "a green blot | no blot", "all_rows": True, "out": tmp_path / "all"}
    filled = unshortcut.discover(world.biased, table := table.drop(columns="blot"), **more, **SETTINGS)
    assert [each["evidence"] for each in filled["findings"]] == [each["evidence"] for each in found["findings"]]
    audited = unshortcut.audit(world.biased, table, shortcuts=tmp_path / "all", **SETTINGS)
    assert any("Only 0 test images break the pattern" in each for each in audited["reliance_unclear"])
    record = unshortcut.debias(world.biased, world.data, suspect="green|not", method="reweight", **SETTINGS).record
    assert record["attributes"] == ["suspect"] and record["suspect"]["values"] == {"green": 160, "not": 160}


@pytest.mark.parametrize(
    ("suspect", "message"),
    [("a cat|a dog", "do not split the images: 24 of 24 suit “a cat”"), ("green", "two or more"), ("a|A", "different")],
)
def test_words_that_split_nothing_are_refused(world, greens, suspect, message):
    with pytest.raises(InputError, match=message):
        unshortcut.discover(world.biased, world.data, suspect=suspect, **SETTINGS)


def test_framing_is_confirmed_only_for_a_model_that_follows_it():
    pictures, labels = radiographs(240, 0), torch.arange(240) % 3
    pictures[labels == 1] = with_plant(pictures[labels == 1], close_up)

    def statuses(score):
        findings = unshortcut.discover(Detector(score), TensorDataset(pictures, labels))["findings"]
        return {part["status"] for each in findings for part in (each, *each["parts"]) if part["kind"] == "framing"}

    assert statuses(lambda inputs: inputs.mean((1, 2, 3)) - 0.445) == {"confirmed"}
    assert statuses(lambda inputs: inputs.mean((1, 2, 3)) - 2) == {"suspected"}


def test_the_python_call_names_every_edit():
    edits = {"m:blot": blot, "m:<lambda>": lambda image: image, "m:<lambda> (3)": lambda image: image, "m:f": "m:f"}
    call = Cure(object(), "d.csv", {}, True, edits)(["a", *edits])
    assert call == "unshortcut.debias(model, 'd.csv', ['a'], edits=[blot, edits[1], edits[2], 'm:f'])"
