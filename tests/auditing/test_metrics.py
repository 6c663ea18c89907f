import numpy as np
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from sklearn.metrics import roc_auc_score

from unshortcut.metrics.co_bum import co_bum
from unshortcut.metrics.detection import attacker_auc, auc, matching_weights, member_rate, partial_auc
from unshortcut.metrics.estimates import percentage
from unshortcut.metrics.fairness import drop, fairness, fairness_notes


@pytest.mark.parametrize(("classes", "values"), [(2, 2), (2, 3), (4, 3)])
def test_fairness_agrees_with_fairlearn(classes, values):
    random = np.random.default_rng(0)
    labels, attributes = random.integers(classes, size=400), random.integers(values, size=400)
    predictions = np.where(random.random(400) < 0.3, attributes % classes, labels)
    ours = fairness(labels, predictions, attributes)
    for gap, theirs in (
        (ours.demographic_parity, demographic_parity_difference),
        (ours.equalized_odds, equalized_odds_difference),
    ):
        each = [
            theirs((labels == c) * 1, (predictions == c) * 1, sensitive_features=attributes) for c in range(classes)
        ]
        assert gap.value == pytest.approx(100 * np.mean(each))
        assert gap.low < gap.value < gap.high


def test_an_empty_cell_leaves_a_gap_undefined():
    gaps = fairness(np.array([0, 0, 1]), np.array([0, 1, 1]), np.array(["a", "b", "a"]))
    assert gaps.equalized_odds is None
    assert gaps.demographic_parity.value == 50
    assert percentage(np.array([], dtype=bool)) is None


def test_drops_are_relative_and_undefined_for_a_tiny_gap():
    assert (drop(40, 10), drop(10, 25), drop(0.5, 0)) == (75, -150, None)


def test_wilson_interval():
    assert percentage(np.arange(10) < 8) == pytest.approx((80, 49.02, 94.33), abs=0.01)


def test_the_partial_auc_agrees_with_scikit_learn():
    scores = np.random.default_rng(0).normal(size=500) + (np.arange(500) < 100)
    # scikit-learn rescales the area so that chance gives 0.5.
    area = 0.005 + (2 * roc_auc_score(np.arange(500) < 100, scores, max_fpr=0.1) - 1) * 0.095
    assert partial_auc(*torch.tensor(scores)[None].split([100, 400], 1))[0] == pytest.approx(1000 * area)


def test_matching_the_group_mix_keeps_an_attack_from_detecting_the_group():
    members, others = np.array([1] * 9 + [0]), np.array([1] * 5 + [0] * 5)
    assert auc(members, others, (np.ones(10), np.ones(10))).value == pytest.approx(0.7)
    assert auc(members, others, matching_weights(members, others)).value == pytest.approx(0.5)


def test_trained_attackers_find_a_leak_only_where_there_is_one():
    members, others = np.random.default_rng(0).normal(size=(2, 200, 3))
    even = (np.ones(200), np.ones(200))
    assert attacker_auc(members, others, even).value == pytest.approx(0.5, abs=0.1)
    assert attacker_auc(members + 2, others, even).value > 0.95
    seen, unseen = members[:, 0], others[:, 0] + 6
    assert member_rate(seen, unseen, members[:, 1]).value > 95
    assert member_rate(seen, unseen, others[:, 1] + 6).value < 5


def test_co_bum_is_a_harmonic_mean_with_a_utility_floor():
    given = {"original_balanced_accuracy": 90, "class_count": 2, "drops": [50, None], "mia_auc": 0.5}
    given |= {"forget_accuracy": 60, "retrained_forget_accuracy": 60, "retrained_seconds": 10}
    assert co_bum(balanced_accuracy=90, seconds=10, **given)["score"] == pytest.approx(5 / 7)
    assert co_bum(balanced_accuracy=55, seconds=10, **given)["score"] == 0
    assert co_bum(balanced_accuracy=90, seconds=None, **given)["score"] is None


def test_a_stray_value_leaves_the_gaps_as_they_were_and_is_named():
    random = np.random.default_rng(0)
    labels, sites = random.integers(2, size=(2, 400))
    predictions = np.where(random.random(400) < 0.3, sites, labels)
    sites = sites.astype(str).astype(object)
    with_stray = np.append(labels, 0), np.append(predictions, 1), np.append(sites, "2")
    assert fairness(*with_stray) == fairness(labels, predictions, sites)
    assert fairness_notes(labels, sites) == []
    (note,) = fairness_notes(with_stray[0], with_stray[2])
    assert "fewer than 5 images: '2'" in note


def test_a_value_that_lacks_a_class_counts_for_the_rates_that_it_has():
    labels, sites = np.array([0] * 5 + [1] * 5 + [0] * 5 + [1] * 5 + [0] * 10), np.repeat(["a", "b", "c"], 10)
    predictions = np.append(labels[:-4], [1] * 4)
    assert fairness(labels, predictions, sites).equalized_odds.value == pytest.approx(40)
    assert "do not occur in every class: 'c'" in fairness_notes(labels, sites)[0]
    assert "undefined" in fairness_notes(labels[:10], sites[:10])[0]
