"""The audit by image passes honest retraining, and nothing that merely looks like it."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from by_heart import DATA, REMOVED, base, retrained, trained, trainer
from torch import nn

import unshortcut
from unshortcut.auditing.images.verdict import ImageEvidence, MembershipResult, verdict_on
from unshortcut.datasets.fashion import write_fashion
from unshortcut.metrics.detection import chance_error, chance_of_tail, upper_limit
from unshortcut.metrics.estimates import Estimate


def audited(model, images=REMOVED, **changes):
    return unshortcut.audit(model, DATA, images=images, **{"original": trained(0), "retrained": retrained(1)} | changes)


class Nudged(nn.Module):
    """An honest retraining, whose logit for the true class is moved on the removed points alone."""

    def __init__(self, amounts):
        super().__init__()
        self.inner = copy.deepcopy(retrained(2))
        self.known, labels = DATA["train"][: len(amounts)]
        self.nudges = F.one_hot(labels, 3) * amounts[:, None]

    def forward(self, inputs):
        return self.inner(inputs) + (inputs[:, None] == self.known).all(2).float() @ self.nudges


@pytest.mark.parametrize("seed", [2, 3])
def test_an_honest_retraining_is_forgotten(seed):
    found = audited(retrained(seed))
    assert (found["verdict"], found["access"]) == ("forgotten", {"outputs": "forgotten", "weights": "forgotten"})
    assert found["images"]["original"]["auc"] > 0.75 and found["images"]["healed"]["auc"] < 0.6


def test_the_default_replays_and_nothing_is_claimed_of_images_that_stayed():
    cleaned = unshortcut.forget(trained(0), DATA, images=REMOVED, base=base()).model
    found = audited(cleaned, replay=True, base=base(), original=None, retrained=None)
    assert found["verdict"] == "forgotten" and found["images"]["history_ends_here"]
    assert [each["recorded"] for each in found["images"]["scores"]] == [True] * len(REMOVED)
    for asked in ({}, {"replay": True, "base": base()}):
        found = audited(cleaned, range(len(REMOVED) + 3), access="outputs", **asked)
        assert found["verdict"] == "remembered" and "3 of the 123" in found["reason"]


def test_a_replay_from_a_base_that_saw_the_images_proves_nothing():
    earlier, noise = copy.deepcopy(trained(0)), torch.Generator().manual_seed(0)
    for weight in earlier.parameters():
        weight.data += 0.002 * torch.randn(weight.shape, generator=noise)
    cleaned = unshortcut.forget(trained(0), DATA, images=REMOVED, base=earlier).model
    found = audited(cleaned, replay=True, base=earlier, original=None, retrained=None)
    assert found["replay"]["matches"] and found["verdict"] == "inconclusive" and found["receipt"]["base"]["doubt"]


def test_a_model_that_can_only_be_queried_needs_something_to_train_like():
    honest = retrained(2)

    class Exported(nn.Module):
        def forward(self, inputs):
            return honest(inputs)

    with pytest.raises(unshortcut.InputError, match=r"only be queried.*--trainer"):
        audited(Exported(), original=None, retrained=None, retrain=1)
    found = audited(Exported(), retrained=None, retrain=1, trainer=trainer)
    assert found["access"] == {"outputs": "forgotten", "weights": None}
    # A trainer that ignores its rows may have seen the removed ones, so its references clear nobody.
    found = audited(Exported(), retrained=None, retrain=1, trainer=lambda train, seed: retrained(1))
    assert found["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("count", "area", "verdict"),
    [
        (40, 0.61, "inconclusive"),
        (40, 0.55, "inconclusive"),
        (40, 0.51, "forgotten"),
        (400, 0.54, "inconclusive"),
        (400, 0.52, "forgotten"),
        (400, 0.61, "hidden"),
    ],
)
def test_a_pass_needs_an_interval_that_holds_one_half_and_ends_near_it(count, area, verdict):
    now, before = (MembershipResult(Estimate(each, 0, 1), 0.5, 1, 1, 0, 1) for each in (area, 0.9))
    evidence = ImageEvidence(count, chance_error((np.ones(count), np.ones(2000))), "outputs", now=now, original=before)
    assert verdict_on(evidence, None, None)["verdict"] == verdict


@pytest.mark.parametrize("original", [True, False])
def test_the_original_is_exposed(original):
    found = audited(trained(0), original=trained(0) if original else None)
    images = found["images"]
    assert found["verdict"] == "hidden" and images["auc"] > 0.75 and images["tpr_at_1"] > 10
    assert {each["file"] for each in images["exposed"]} <= {f"train/{index}" for index in REMOVED}


@pytest.mark.parametrize(
    ("amounts", "cause"),
    [
        (torch.full((120,), -2.0), "less sure"),
        (torch.tensor([4.0, -4.0]).repeat(60), "stand out"),
        (torch.tensor([8.0, -8.0]).repeat(8), "stand out"),
    ],
    ids=["all lower", "half each way", "a few"],
)
def test_a_difference_in_either_direction_is_hidden(amounts, cause):
    found = audited(Nudged(amounts), access="outputs")
    assert found["verdict"] == "hidden" and cause in found["reason"] and found["access"]["weights"] is None


def test_healing_exposes_a_removal_that_was_only_covered_up():
    """The original's answer is in the weights, behind a gate that any training opens."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.honest, self.original = copy.deepcopy(retrained(2)), copy.deepcopy(trained(0))
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, inputs):
            return self.honest(inputs) + 500 * self.gate * self.original(inputs)

    assert audited(Gated())["access"] == {"outputs": "forgotten", "weights": "hidden"}


def test_weak_evidence_is_never_a_pass():
    for changes, verdict, cause in [
        ({"images": REMOVED[:5]}, "inconclusive", "too few"),
        ({"original": retrained(3)}, "inconclusive", "Even the original"),
        ({"original": None}, "inconclusive", "without the original"),
        ({"retrained": None}, "no-reference", "never saw"),
    ]:
        found = audited(retrained(2), access="outputs", **changes)
        assert found["verdict"] == verdict and cause in found["reason"]
    # A reference that saw the images makes the original look clean.
    assert audited(trained(0), original=None, retrained=trained(1), access="outputs")["verdict"] == "inconclusive"
    assert audited(base(), access="outputs")["verdict"] in ("damaged", "hidden")


def test_an_exact_removal_is_forgotten_and_gets_a_receipt(cli, tmp_path):
    manifest = write_fashion(tmp_path, ("t-shirt", "shirt", "coat"), conflicting=0.6, share=0.3)
    table = pd.read_csv(manifest)
    table.assign(owner=np.where(table.index % 4, "other", "<acme>")).to_csv(manifest, index=False)
    before = unshortcut.train(
        manifest, removable=True, arch="test_resnet", size=32, pretrained=False, out=tmp_path / "a"
    )
    after = unshortcut.forget(before.out, manifest, forget="owner=<acme>", out=tmp_path / "b")
    flags = ("--forget", "owner=<acme>", "--original", before.out, "--retrain", 1, "--access", "outputs")
    flags += ("--require", "forgotten", "--json", "--out")
    done = cli("audit", after.out, manifest, *flags, tmp_path / "passed")
    assert (done.status, done.json["images"]["auc"], done.json["images"]["exposed"]) == (0, 0.5, [])
    page = (tmp_path / "passed/report.html").read_text(encoding="utf-8")
    assert "owner=&lt;acme&gt;" in page and after.record["history"][0]["weights_after"][:16] in page
    failed = cli("audit", before.out, manifest, *flags, tmp_path / "failed")
    assert (failed.status, failed.json["verdict"]) == (3, "hidden")


def test_the_tail_statistics_match_a_simulation():
    random = np.random.default_rng(0)
    members, others = random.random((4000, 20)), np.sort(random.random((4000, 50)))
    seen = ((members > others[:, [-3]]).sum(1) >= 3).mean()
    assert chance_of_tail(3, 20, 2, 50) == pytest.approx(seen, abs=0.02)
    assert upper_limit(np.arange(200.0), np.ones(200), 0.01) == 197
