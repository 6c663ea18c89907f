"""A loss of accuracy that the rows cannot bound is a miss, unless the result is a full retraining."""

import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from overlapping import descendant, points
from tiny import accuracy, as_images
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut.engine.goals.accuracy import AccuracyJudge

TRAIN, TEST = points(2000, 0), points(4000, 1)
SAMPLE = TensorDataset(*TRAIN[:40])


@cache
def blank_images(labels):
    return as_images(TensorDataset(torch.zeros(len(labels), 1), torch.tensor(labels)), max(labels) + 1)


def compared(unseen, trained, before, after):
    """The first two count each class's images. `before` and `after` say which rows a model gets right."""
    labels = torch.cat([torch.arange(len(each)).repeat_interleave(torch.tensor(each)) for each in (unseen, trained)])
    images = blank_images(tuple(labels.tolist()))

    def model(is_right):
        guesses = torch.where(is_right(torch.arange(len(labels)), labels), labels, (labels + 1) % len(unseen))
        return lambda batch: (2 * F.one_hot(guesses, len(unseen)) + F.one_hot(labels, len(unseen)))[batch.rows].float()

    judge = AccuracyJudge(model(before), images[: sum(unseen)], images[sum(unseen) :], 0, is_retrained=True)
    hits = judge.hits(logits := model(after)(judge.images))
    return judge.possible_loss(hits), judge.shown_loss(hits, model(after)), judge.is_back(logits, 2)


def always(row, label):
    return row >= 0


@pytest.mark.parametrize("rare", [0, 2, 10])
def test_a_rare_class_that_is_wiped_out_is_shown_although_accuracy_rises(rare):
    def before(row, label):
        return (label == 2) | (row % 10 > 1)

    sizes = [200, 200, rare], [500, 500, 6]
    possible, shown, _ = compared(*sizes, before, lambda row, label: label != 2)
    assert possible.points < 0 and shown.points > 2 and "'#2'" in shown.text
    assert compared(*sizes, before, always)[1].points < 0


def test_the_true_loss_lies_between_the_shown_one_and_the_possible_one():
    def losses(after):
        for seed in range(20):
            draws = torch.rand(2, 3500, generator=torch.Generator().manual_seed(seed))
            yield compared([150] * 10, [200] * 10, lambda *_, d=draws: d[0] < 0.9, lambda *_, d=draws: d[1] < after)

    level, worse = list(losses(0.9)), list(losses(0.83))
    assert sum(shown.points > 2 for _, shown, _ in level) <= 1
    assert sum(2 < shown.points <= 7 <= possible.points for possible, shown, _ in worse) >= 16


def test_equal_answers_bound_a_loss_only_on_enough_rows_of_every_class():
    def outcome(unseen):
        possible, _, is_back = compared(unseen, [100, 100], always, always)
        return possible.points <= 2, is_back

    assert outcome([100, 100]) == (True, True) and outcome([60, 60]) == outcome([200, 10]) == (True, False)
    assert outcome([12, 12]) == outcome([200, 0]) == outcome([0, 0]) == (False, False)


def test_accuracy_is_not_back_while_retraining_could_be_ahead_whatever_the_original_scores():
    def is_back(sizes, before, after):
        return compared(sizes, [50] * len(sizes), before, after)[2]

    def errs(every, label=None):
        return lambda row, labels: (row % every > 0) | (labels != (labels if label is None else label))

    # A tie with the original, and a lead over it, still leave 4 points to gain.
    assert not is_back([500, 500], errs(25), errs(25)) and not is_back([500, 500], errs(5), errs(25))
    assert is_back([500, 500], always, errs(200)) and is_back([500, 500], errs(5), errs(200))
    # A small class hardly shows in the overall rate.
    assert not is_back([1800, 200], errs(20, 1), errs(20, 1)) and is_back([1800, 200], always, errs(100, 1))


def test_training_rows_show_a_collapse_and_no_looser_fit():
    def shown(after):
        return compared([0, 0], [200, 200], always, after)[1].points

    assert shown(lambda row, _: row % 10 > 0) < 2 < shown(lambda row, _: row % 2 > 0)


@pytest.fixture(scope="module")
def base():
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))


@pytest.fixture(scope="module")
def model(base):
    return descendant(base, TRAIN)


def lost(model, result):
    return accuracy(model, TEST, [1, 2, 3]) - accuracy(result.model.cpu(), TEST, [1, 2, 3])


@pytest.mark.parametrize("method", ["refit", "retrain", "retrain-short"])
@pytest.mark.parametrize("val", [0, 24, 1000])
def test_a_sample_of_data_misses_and_the_limit_that_is_named_accepts_it(base, model, method, val):
    data = {"train": SAMPLE} | ({"val": points(val, 2)} if val else {})
    missed = unshortcut.forget(model, data, images=[0], base=base, method=method)
    (text,) = missed.record["missed"]
    assert lost(model, missed) > 5 and "--trainer" in text and ("add val rows" in text or val)
    assert val or missed.record["accuracy_change"] is None or missed.record["accuracy"]["count"] == 4
    needed = int(re.search(r"--max-loss (\d+)", text)[1])
    met = [
        unshortcut.forget(model, data, images=[0], base=base, method=method, max_loss=limit).goal_met
        for limit in (needed - 1, needed)
    ]
    assert met == [False, True] and lost(model, missed) <= needed


def test_a_trainers_full_run_meets_its_goal_unless_the_rows_show_a_loss(base, model):
    def forget(data):
        return unshortcut.forget(model, data, images=[0], trainer=lambda train, _: descendant(base, train))

    assert forget(TRAIN).goal_met and forget({"train": TRAIN, "val": points(24, 2)}).goal_met
    assert "every training row" in forget({"train": SAMPLE, "val": points(1000, 2)}).record["missed"][0]


def test_a_loss_in_a_full_run_of_the_recipe_is_told_and_misses_only_a_limit_that_was_given(base):
    data = {"train": TensorDataset(*TRAIN[:400]), "val": points(1000, 2)}
    model = unshortcut.train(data, like=base, lr=0.01, pretrained=False).model
    most_of_a_class = range(4, 400, 4)
    told, given = (unshortcut.forget(model, data, images=most_of_a_class, max_loss=each) for each in (None, 2))
    assert told.goal_met and "full-run-lost" in [each["kind"] for each in told.record["caveats"]]
    assert "suffered" in given.record["missed"][0]


def test_an_edit_is_bounded_like_any_other_result(model):
    def met(data):
        return unshortcut.forget(model, data, 0, method="mask-logit", max_loss=2).goal_met

    class_only = TensorDataset(*TRAIN[::4])
    assert met(TRAIN) and met({"train": SAMPLE, "val": points(400, 2)})
    assert not met(SAMPLE) and not met({"train": TRAIN, "val": points(12, 2)}) and not met(class_only)
