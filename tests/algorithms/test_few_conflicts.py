"""`debias` where val has a handful of conflicting images: cross-validation, `relearn`, and groups that nobody named."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import permutation_test
from tiny import as_images, changed, trained
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.caveats import Notes
from unshortcut.datasets.cues import Cue, PixelScale
from unshortcut.engine.goals.groups import Gain, GroupGoal, lags, p_value
from unshortcut.engine.selection import cross_validate
from unshortcut.numerics.clusters import k_means
from unshortcut.pipeline import bias


def tied(count, every, seed):
    """Column 0 holds the label with noise, and column 1 the attribute, clearly. One pair in `every` conflicts."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    attribute = labels ^ (torch.arange(count) // 2 % every == 0)
    signal = torch.stack([3 * labels - 1.5, 10.0 * attribute - 5], dim=1)
    return TensorDataset(F.pad(signal, (0, 4)) + torch.randn(count, 6, generator=generator), labels, attribute)


DATA = {"train": tied(1200, 20, 0), "val": tied(120, 30, 1)}
TEST = tied(1000, 2, 2)


def base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))


@torch.no_grad()
def on_conflicts(model, data=TEST):
    inputs, labels, attribute = data.tensors
    return 100 * (model.cpu()(inputs).argmax(1) == labels)[labels != attribute].float().mean().item()


def test_the_conflicting_train_images_give_the_evidence_that_val_cannot():
    biased = trained(base, DATA["train"], 25)
    result = unshortcut.debias(biased, DATA, "attribute", base=base())
    gain = result.record["gain"]
    assert result.goal_met and result.record["evidence"] == "real" and gain["cross_validated"] and gain["count"] == 64
    assert on_conflicts(biased) < 20 and on_conflicts(result.model) > 60
    assert abs(gain["after"] - on_conflicts(result.model)) < 15
    audited = unshortcut.audit(result.model, {"test": DATA["val"]}, original=biased, access="outputs")["models"]
    assert result.record["validation"]["accuracy"] == pytest.approx(audited["model"]["accuracy"], abs=0.01)
    # Without the base, every weight has seen the train images, and four in val cannot show a gain.
    alone = unshortcut.debias(biased, DATA, "attribute", method="reweight")
    assert not alone.goal_met and "Collect images" in alone.record["missed"][-1]


def test_a_model_that_does_not_lag_keeps_its_weights_though_balancing_beats_not_balancing():
    fair, data = trained(base, tied(1200, 2, 3), 200), DATA | {"val": tied(240, 20, 1)}
    result = unshortcut.debias(fair, data, "attribute", base=base(), options={"candidates": "reweight,relearn"})
    assert not result.goal_met and not changed(fair, result.model)


def test_relearn_mends_what_the_bases_features_cannot_show():
    blind = base()
    blind[0].weight.data[:, 0] *= 0.01
    biased = trained(lambda: copy.deepcopy(blind), DATA["train"], 10)
    head, network = (
        unshortcut.debias(biased, DATA, "attribute", base=blind, method=name, options=options)
        for name, options in (("reweight", {"penalty": 0.3}), ("relearn", {"lr": 0.02}))
    )
    assert network.goal_met and on_conflicts(network.model) > 70 > 55 > on_conflicts(head.model)


def cross_validated(fit, right_on_val=0):
    """`fit(train, columns, scored)` says whether the fitted model is right on each scored image."""
    images = as_images(TensorDataset(*map(torch.cat, zip(*(each.tensors for each in DATA.values()), strict=True))), 2)
    train, val = images[:1200], images[1200:]

    def conflicts(scored):
        return scored.labels != torch.tensor(scored.table["attribute"].astype(int).to_numpy())

    def logits(scored, right):
        return F.one_hot(scored.labels.where(right | ~conflicts(scored), 1 - scored.labels), 2).float()

    is_right = torch.isin(images.rows, val[conflicts(val)].rows[:right_on_val])
    goal = GroupGoal(
        lambda each: logits(each, is_right[each.rows]), train, val, ["attribute"], [], torch.Generator(), Notes()
    )
    job = SimpleNamespace(
        goal=goal, train=train, attributes=["attribute"], seed=0, model=SimpleNamespace(class_count=2)
    )
    return cross_validate(job, lambda *given: lambda each: logits(each, fit(*given, each)), is_unseen=True)


def test_no_scored_image_reaches_the_fit_that_scores_it():
    by_heart = cross_validated(lambda train, columns, scored: torch.isin(scored.rows, train.rows) & bool(columns))
    learned = cross_validated(lambda train, columns, scored: torch.tensor(bool(columns)))
    assert not by_heart.met and learned.met and learned.claim["gain"]["points"] == 100


@pytest.mark.parametrize(("right_on_val", "evidence"), [(1, "real"), (2, "none"), (4, "none")])
def test_cross_validation_is_no_evidence_if_val_contradicts_it(right_on_val, evidence):
    """The result is wrong on all four conflicting val images, and the original on fewer."""
    check = cross_validated(lambda train, columns, scored: (scored.rows < 1200) & bool(columns), right_on_val)
    assert check.claim["evidence"] == evidence and check.met == (evidence == "real")


@pytest.mark.parametrize(
    ("wrong", "count", "others_wrong", "expected"),
    [(3, 6, 10, True), (1, 6, 10, False), (300, 1000, 40, False), (0, 0, 10, False)],
)
def test_a_lag_must_be_large_and_beyond_luck(wrong, count, others_wrong, expected):
    right = torch.cat([torch.arange(count) >= wrong, torch.arange(200) >= others_wrong])
    assert lags(right, torch.arange(count + 200) < count) == expected


def changes(wins, losses, count):
    places = torch.arange(count)
    return Gain((places >= wins).double(), (places < count - losses).double(), places)


def test_the_p_value_of_two_gains_is_that_of_flipping_every_sign():
    points = [1 / 8] * 3 + [-1 / 8] + [1 / 50] * 6 + [-1 / 50] * 2
    flipped = permutation_test([points], sum, permutation_type="samples", alternative="greater")
    assert p_value(changes(3, 1, 8), changes(6, 2, 50)) == pytest.approx(flipped.pvalue)
    assert p_value(changes(5, 0, 9)) == pytest.approx(1 / 32)


@pytest.mark.parametrize(
    ("rare", "usual", "met"),
    [((3, 0), (9, 0), True), ((3, 0), (0, 0), False), ((6, 0), (0, 45), False), ((1, 0), (15, 0), False)],
)
def test_a_gain_counts_with_what_the_other_images_gain_or_lose(rare, usual, met):
    """Wins and losses among 16 conflicting and 144 other images. The last result is better, and no less biased."""
    images = as_images(tied(160, 10, 0), 2)
    is_rare = images.labels != torch.tensor(images.table["attribute"].astype(int).to_numpy())
    hits = torch.empty(2, 160, dtype=torch.float64)
    hits[:, is_rare], hits[:, ~is_rare] = torch.stack(changes(*rare, 16)[:2]), torch.stack(changes(*usual, 144)[:2])
    before, after = (F.one_hot(images.labels.where(each > 0, 1 - images.labels), 2).float() for each in hits)
    goal = GroupGoal(lambda each: before[each.rows], images, images, ["attribute"], [], torch.Generator(), Notes())
    assert goal.check(lambda each: after[each.rows], 0.05).met == met


@pytest.mark.parametrize(("before", "after", "met"), [(13, 13, True), (0, 0, False), (15, 14, True), (15, 13, False)])
def test_a_few_real_images_veto_the_copies_only_beyond_luck(before, after, met):
    """How many of 16 conflicting images are right. Half of the copies are mended."""
    images = as_images(textured(160, 10, 0), 2)
    place = (images.labels != torch.tensor(images.table["attribute"].astype(int).to_numpy())).long()
    place *= place.cumsum(0)
    cue = Cue({}, "style", "", SimpleNamespace(add=None, remove=None), PixelScale.of(images), True, False)

    def answering(right, every):
        def predict(scored):
            is_right = scored.rows % every == 1 if scored.edit else place[scored.rows] <= right
            return F.one_hot(scored.labels.where(is_right, 1 - scored.labels), 2).float()

        return predict

    goal = GroupGoal(answering(before, 1), images, images, ["attribute"], [cue], torch.Generator(), Notes())
    assert goal.check(answering(after, 2)).claim["evidence"] == ("edited" if met else "none")


def test_k_means_finds_blobs_and_survives_identical_points():
    truth = torch.tensor([0] * 30 + [1] * 20 + [2] * 10)
    assert k_means(10 * torch.eye(3)[truth] + torch.randn(60, 3), 3, torch.Generator()).equal(truth)
    assert not k_means(torch.ones(3, 2), 4, torch.Generator()).any()


def textured(count, every, seed):
    """The label is a faint step from left to right. The attribute is how bright and grainy the picture is."""
    signal, labels, attribute = tied(count, every, seed).tensors
    level, noise = (
        attribute.view(-1, 1, 1, 1),
        torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed)),
    )
    step = signal[:, 0].view(-1, 1, 1, 1) * torch.linspace(-0.1, 0.1, 8)
    return TensorDataset(step + level - 0.5 + (0.05 + 0.1 * level) * noise, labels, attribute)


def test_clusters_serve_as_groups_where_nothing_is_confirmed_and_only_if_the_model_lags_on_them(monkeypatch):
    def flat():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 2))

    monkeypatch.setattr(bias, "find_shortcuts", lambda *_: [])
    splits = {"train": textured(400, 12, 0), "val": textured(120, 12, 1)}
    data, test = {name: TensorDataset(*each.tensors[:2]) for name, each in splits.items()}, textured(400, 2, 2)
    biased, fair = trained(flat, splits["train"], 10), trained(flat, textured(400, 2, 3), 100)
    mended, kept = (
        unshortcut.debias(each, data, base=flat(), options={"candidates": "reweight"}) for each in (biased, fair)
    )
    (trial,) = mended.record["groupings"]
    assert (
        mended.goal_met
        and mended.record["attributes"] == ["cluster"]
        and trial["with_groups"] > trial["without_groups"]
    )
    assert on_conflicts(biased, test) < 20 and on_conflicts(mended.model, test) > 55
    assert kept.record["attributes"] == [] and not changed(fair, kept.model)


@pytest.mark.parametrize("is_mended", [True, False])
def test_an_edit_that_misleads_one_class_of_many_is_not_averaged_away(is_mended):
    """The real conflicting images gain either way. Two edits share a name, and only the first does harm."""
    labels, values = torch.arange(500) % 25, (torch.arange(500) < 50).long()
    images = as_images(TensorDataset(torch.rand(500, 1, 8, 8), labels, values), 25)
    changes = [SimpleNamespace(add=lambda batch, v=value: batch.pictures * 0 + v, remove=None) for value in (0, 1)]
    cues = [Cue({}, "edit", "<lambda>", each, PixelScale.of(images), True, True, True) for each in changes]

    def answering(is_biased, follows):
        def predict(scored):
            is_wrong = (values[scored.rows] > 0) & is_biased
            if scored.edit:
                is_wrong = (scored.labels == 0) & (scored.inputs().mean((1, 2, 3)) < 0.1) & follows
            return F.one_hot((scored.labels + is_wrong) % 25, 25).float()

        return predict

    for columns in (["attribute"], []):
        goal = GroupGoal(answering(bool(columns), True), images, images, columns, cues, torch.Generator(), Notes())
        assert goal.check(answering(False, not is_mended)).met == is_mended
