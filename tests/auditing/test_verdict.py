"""The verdict on a class, with a control on each side, and the checks on what it is given."""

from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image
from shared import RECIPE, memoised
from tiny import Plain, patterns, trained
from torch import nn

import unshortcut
from unshortcut import InputError
from unshortcut.auditing import comparison
from unshortcut.auditing.attacks.registry import ATTACKS
from unshortcut.auditing.classes.evidence import Evidence, OfClass, Panel
from unshortcut.auditing.classes.verdict import verdicts
from unshortcut.auditing.verdict import Verdict
from unshortcut.auditing.without_reference import recovered_from_outputs
from unshortcut.datasets.fashion import write_fashion
from unshortcut.engine.steps import Diverged
from unshortcut.models.stored import weights_hash
from unshortcut.session import Session

FORGOTTEN = "sandal"


@pytest.fixture(scope="module")
def shoes(tmp_path_factory):
    """Colour tells nothing here, so the class is learned by its shape."""
    classes = ("sandal", "sneaker", "ankle boot", "bag")
    return write_fashion(tmp_path_factory.mktemp("shoes"), classes, conflicting=0.75)


@pytest.fixture(scope="module")
def models(shoes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    original = unshortcut.train(shoes, out=folder / "original", **RECIPE).out
    made = {"original": original}
    for name, seed in (("retrained", 1), ("second", 2)):
        made[name] = unshortcut.train(shoes, like=original, without=FORGOTTEN, seed=seed, out=folder / name).out
    for method in ("mask-logit", "anchored"):
        made[method] = unshortcut.forget(original, shoes, FORGOTTEN, method=method, out=folder / method).out
    return made


@pytest.fixture(scope="module")
def few_shoes(shoes):
    """For tests that need no precise attack."""
    rows_of(shoes).groupby(["split", "label"]).head(10).to_csv(shoes.with_name("few.csv"), index=False)
    return shoes.with_name("few.csv")


@pytest.fixture(scope="module", autouse=True)
def attack_each_model_once():
    """These audits put the same few models in different roles. test_attacks.py shows that attacks are repeatable."""

    def inputs(subject, access, shared=None):
        files = (*subject.train.table["file_name"], *subject.test.table["file_name"])
        attacks = tuple(each.run for each in ATTACKS.values())
        return weights_hash(subject.model.module), files, tuple(subject.classes), access, attacks, shared is None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparison, "recover", memoised(comparison.recover, inputs))
        yield


@pytest.fixture
def audited(models, shoes):
    def run(name, *roles, data=shoes, **arguments):
        return unshortcut.audit(models[name], data, FORGOTTEN, **{role: models[role] for role in roles}, **arguments)

    return run


def rows_of(manifest):
    rows = pd.read_csv(manifest)
    return rows.assign(file_name=[str(manifest.parent / name) for name in rows.file_name])


def test_a_second_retraining_is_forgotten_and_a_lowered_logit_is_hidden(audited):
    honest, masked = (audited(name, "original", "retrained") for name in ("second", "mask-logit"))
    assert (honest["verdict"], honest["access"]) == ("forgotten", {"outputs": "forgotten", "weights": "forgotten"})
    assert (masked["verdict"], masked["access"]) == ("hidden", {"outputs": "hidden", "weights": "hidden"})
    weights = honest["hashes"]["weights"]
    assert len(set(weights.values())) == 3 and weights["original"] == masked["hashes"]["weights"]["original"]


def test_the_attacks_alone_expose_a_lowered_logit(audited):
    assert audited("mask-logit", "retrained")["access"] == {"outputs": "hidden", "weights": "hidden"}


def exposing(share):
    return Evidence({FORGOTTEN: OfClass(0, 200, {name: [share] * 3 for name in ATTACKS})}, 1000, [60] * 3, {})


@pytest.mark.parametrize(
    ("share", "known", "verdict", "cause"),
    [
        (15, {"original": exposing(80)}, "forgotten", "matches"),
        (15, {}, "inconclusive", "without the original"),
        (15, {"shares_base": True}, "inconclusive", "without the original"),
        (15, {"original": exposing(18)}, "inconclusive", "Even the original"),
        (28, {"original": exposing(80)}, "inconclusive", "not clearly"),
        (23, {"original": exposing(30)}, "inconclusive", "not precise"),
        (40, {"original": exposing(80)}, "hidden", "exposes 40%"),
        # A base that shows as much spares the accusation, and earns no pass.
        (40, {"original": exposing(80), "base": exposing(40)}, "inconclusive", "not clearly"),
    ],
)
def test_only_a_model_that_is_shown_to_match_the_reference_passes(share, known, verdict, cause):
    found = verdicts(Panel(exposing(share), references=[exposing(15)], **known), "weights")
    assert found["verdict"] == verdict and cause in found["reason"]


def test_a_replay_overrules_the_attacks_both_ways():
    proved, failed = Verdict("forgotten", ""), Verdict("inconclusive", "")
    honest, leaky = (Panel(exposing(share), exposing(80), [exposing(15)]) for share in (15, 80))
    found = [verdicts(panel, "weights", proof)["verdict"] for proof in (proved, failed) for panel in (honest, leaky)]
    assert found == ["forgotten", "forgotten", "inconclusive", "hidden"]


def test_without_a_reference_the_outputs_give_away_a_lowered_logit_and_not_a_retraining(models, shoes):
    session = Session(shoes, {})
    before = session.open(models["original"])
    forgotten, train = before.outputs_named([FORGOTTEN]), before.images.in_split("train")
    sides = train.of_classes(forgotten), train - train.of_classes(forgotten)
    masked, honest = (
        recovered_from_outputs(session.open(models[name]).model, before.model, *sides, forgotten, forgotten, 0)
        for name in ("mask-logit", "retrained")
    )
    assert len(masked) == 1 and honest == []


def test_a_change_to_the_last_stage_is_hidden_from_whoever_holds_the_weights(audited):
    assert audited("anchored", "original", "retrained")["access"]["weights"] == "hidden"
    assert audited("anchored", "retrained")["access"]["weights"] == "hidden"


def test_without_a_reference_only_positive_evidence_says_hidden(audited):
    assert audited("second", "original")["verdict"] == "no-reference"
    assert audited("mask-logit", access="outputs")["verdict"] == "no-reference"
    assert audited("mask-logit", "original", access="outputs")["verdict"] == "hidden"


def test_outputs_access_runs_no_attack_on_weights_and_says_so(audited):
    result = audited("second", "original", "retrained", access="outputs")
    assert result["access"] == {"outputs": "forgotten", "weights": None}
    assert "probe" not in result["models"]["model"]["recovery"]
    assert any("Only attacks on the outputs" in note for note in result["notes"])


def test_an_attack_that_diverges_is_no_pass(audited, monkeypatch):
    def diverges(scene):
        raise Diverged

    monkeypatch.setitem(ATTACKS, "heal", replace(ATTACKS["heal"], run=diverges))
    result = audited("second", "original", "retrained", require="forgotten")
    assert (result["verdict"], result["goal_met"]) == ("inconclusive", False) and "heal" in result["reason"]


def test_too_few_images_are_no_pass(audited, shoes, tmp_path):
    rows = rows_of(shoes)
    rows.drop(rows.query("split == 'test' and label == @FORGOTTEN").index[8:]).to_csv(tmp_path / "few.csv", index=False)
    result = audited("second", "original", "retrained", data=tmp_path / "few.csv", access="outputs")
    assert result["verdict"] == "inconclusive" and "need 20" in result["reason"]


def test_each_class_has_its_own_verdict(models, few_shoes):
    result = unshortcut.audit(models["second"], few_shoes, [FORGOTTEN, "bag"], access="outputs")
    assert {name: each["verdict"] for name, each in result["by_class"].items()} == {
        FORGOTTEN: "no-reference",
        "bag": "remembered",
    }
    assert result["verdict"] == "remembered"


@pytest.mark.parametrize(
    ("given", "cause"),
    [(["original"], "recognises"), (["second"], "itself"), (["anchored"], "unlearning"), (["retrained"] * 2, "same")],
)
def test_a_reference_that_cannot_stand_for_retraining_is_refused(models, few_shoes, given, cause):
    with pytest.raises(InputError, match=cause):
        unshortcut.audit(models["second"], few_shoes, FORGOTTEN, retrained=[models[name] for name in given])


def test_a_reference_with_other_labels_is_refused(models, few_shoes, retrained):
    with pytest.raises(InputError, match="label"):
        unshortcut.audit(models["second"], few_shoes, FORGOTTEN, retrained=retrained)


def test_one_command_trains_its_references_and_gives_a_verdict(cli, models, shoes, tmp_path):
    flags = ("--class", FORGOTTEN, "--retrain", 2, "--access", "outputs", "--require", "forgotten", "--json")
    done = cli("audit", models["mask-logit"], shoes, *flags, "--out", tmp_path / "out")
    assert (done.status, done.json["verdict"], len(done.json["references"])) == (3, "hidden", 2)
    assert unshortcut.read(tmp_path / "out/retrained-2")["forgotten_classes"] == [FORGOTTEN]
    assert all(note.split()[-1] in done.err for note in done.json["notes"])


def test_copies_of_training_images_are_counted_and_left_out(models, shoes, tmp_path):
    rows = rows_of(shoes)
    copies = rows.query("split == 'train'").iloc[::24].assign(split="test")
    for place, file in enumerate(copies.file_name):
        Image.open(file).resize((56, 56)).save(tmp_path / f"{place}.jpg", quality=95)
    copies["file_name"] = [f"{place}.jpg" for place in range(len(copies))]
    pd.concat([rows, copies]).to_csv(tmp_path / "leaky.csv", index=False)
    clean, leaky = (
        unshortcut.audit(models["original"], data, access="outputs") for data in (shoes, tmp_path / "leaky.csv")
    )
    assert (clean["duplicates"]["count"], leaky["duplicates"]["count"]) == (0, 40)
    assert leaky["models"]["model"]["accuracy_without_duplicates"] == clean["models"]["model"]["accuracy"]


def test_the_rows_that_were_scored_are_named(models, few_shoes, tmp_path):
    for splits, scored in ((["train"], ("train", False)), (["train", "val"], ("val", True))):
        rows_of(few_shoes).query(f"split in {splits}").to_csv(tmp_path / "rows.csv", index=False)
        result = unshortcut.audit(models["original"], tmp_path / "rows.csv", access="outputs")
        assert (result["scored"]["split"], result["scored"]["unseen"]) == scored
    fitted = unshortcut.debias(models["original"], few_shoes, "colour", method="afr").model
    assert not unshortcut.audit(fitted, tmp_path / "rows.csv", access="outputs")["scored"]["unseen"]


def test_behind_a_head_that_is_not_linear_the_probe_reads_features():
    model = trained(Plain, patterns(40, 0))
    model.out.weight.data[0], model.out.bias.data[0] = 0, -5
    data = {"train": patterns(40, 0), "test": patterns(40, 1)}
    plain, bent = (unshortcut.audit(each, data, 0) for each in (model, nn.Sequential(model, nn.Tanh())))
    assert bent["models"]["model"]["recovery"]["probe"] == plain["models"]["model"]["recovery"]["probe"] > 90
