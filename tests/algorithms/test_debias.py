"""The promise of `debias`, with its control: the shortcut is there before and gone after."""

from functools import partial
from types import SimpleNamespace

import by_heart
import pytest
import torch
import torch.nn.functional as F
from tiny import Plain, as_images, changed, patterns, trained
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut import InputError
from unshortcut.algorithms.debias.afr import error_weights
from unshortcut.caveats import Notes
from unshortcut.datasets.cues import Cue, PixelScale
from unshortcut.datasets.groups import deal, group_ids, hold_out
from unshortcut.discovery.for_debias import cues_behind
from unshortcut.discovery.scene import Scene
from unshortcut.engine.goals.groups import Gain, GroupGoal
from unshortcut.models.classifier import Classifier
from unshortcut.numerics.linear_models import invariant_logistic


def two_cues(count, agreement, seed):
    """Column 0 holds the label with noise. Column 1 holds the attribute, clearly."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    attribute = labels ^ (torch.rand(count, generator=generator) > agreement)
    signal = torch.stack([3 * labels - 1.5, 8.0 * attribute - 4], dim=1)
    return TensorDataset(F.pad(signal, (0, 4)) + torch.randn(count, 6, generator=generator), labels, attribute)


DATA = {"train": two_cues(600, 0.95, 0), "val": two_cues(400, 0.5, 1)}
TEST = two_cues(2000, 0.5, 2)


@pytest.fixture(scope="module")
def biased():
    return trained(
        lambda: nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)),
        DATA["train"],
        25,
    )


@torch.no_grad()
def worst_group(model):
    inputs, labels, attribute = TEST.tensors
    correct, groups = model.cpu()(inputs).argmax(1) == labels, 2 * labels + attribute
    return min(100 * correct[groups == group].float().mean().item() for group in range(4))


@pytest.mark.parametrize("method", [None, "dfr", "afr", "leace", "fmd", "rebalance", "reweight"])
def test_the_worst_group_recovers_and_a_head_method_changes_only_the_head(biased, method):
    result = unshortcut.debias(biased, DATA, "attribute", method=method)
    assert result.goal_met and result.record["evidence"] == "real"
    assert worst_group(biased) < 30
    assert worst_group(result.model) > (65 if method in ("leace", "afr") else 80)
    assert method is None or changed(biased, result.model) <= {"4.weight", "4.bias"}


def test_the_backbone_runs_once_however_many_head_methods_are_tried(biased):
    seen = []
    with biased[0].register_forward_hook(lambda _, args, output: seen.extend(args[0].tolist())):
        result = unshortcut.debias(biased, DATA, "attribute", options={"candidates": "dfr,afr,leace,fmd"})
    real = set(map(tuple, DATA["val"].tensors[0].tolist()))
    seen = [tuple(row) for row in seen if tuple(row) in real]
    assert len(result.record["search"]) == 4
    assert len(seen) == len(set(seen)) >= 400


def test_without_attributes_it_helps_and_says_what_it_could_not_check(biased):
    result = unshortcut.debias(biased, {name: TensorDataset(*split.tensors[:2]) for name, split in DATA.items()})
    assert worst_group(result.model) > 65
    assert "only classes could be checked" in " ".join(result.record["notes"])
    assert "attribute" in result.record["details"]["skipped"]["dfr"]


def test_when_nothing_helps_the_model_is_unchanged_and_the_goal_is_missed():
    fair = nn.Linear(6, 2)
    fair.weight.data, fair.bias.data = F.pad(torch.tensor([[-1.0], [1.0]]), (0, 5)), torch.zeros(2)
    result = unshortcut.debias(fair, DATA, "attribute")
    assert not result.goal_met and not changed(fair, result.model)


class WithColumns(torch.utils.data.Dataset):
    def __init__(self, inputs, labels, **columns):
        self.inputs, self.labels, self.columns = inputs, labels, columns

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index], {name: values[index] for name, values in self.columns.items()}


def test_several_attributes_at_once(biased):
    data = {
        name: WithColumns(*split.tensors[:2], side=split.tensors[0][:, 5] > 0, place=split.tensors[2])
        for name, split in DATA.items()
    }
    result = unshortcut.debias(biased, data, ["side", "place"], method="dfr", options={"c": 0.3})
    assert "place=" in result.record["forget"]
    assert worst_group(result.model) > 80


@pytest.mark.parametrize("update", ["newton", "swap"])
def test_fmd_uses_true_pairs_where_there_are_some(biased, update):
    inputs, labels, attribute = DATA["val"].tensors
    flipped = inputs * torch.tensor([1, -1, 1, 1, 1, 1])
    paired = WithColumns(
        torch.cat([inputs, flipped]),
        labels.repeat(2),
        attribute=torch.cat([attribute, 1 - attribute]),
        pair=torch.arange(800) % 400,
    )
    result = unshortcut.debias(biased, DATA | {"val": paired}, "attribute", method="fmd", options={"update": update})
    assert result.record["details"]["counterfactuals"] == "pairs"
    assert worst_group(result.model) > worst_group(biased) + 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "fmd", "options": {"update": "swap"}}, "needs counterfactual pairs"),
        ({"forget": "attribute=7"}, "matches no row"),
        ({"forget": "split=train"}, "matches every row"),
        ({"method": "transplant"}, "needs a small mark.*dfr"),
        ({"method": "cupid"}, "not for debias"),
    ],
)
def test_refusals(biased, arguments, message):
    with pytest.raises(InputError, match=message):
        unshortcut.debias(biased, DATA, "attribute", **arguments)


@pytest.mark.parametrize(("method", "setting"), [("dfr", {"c": 0.3}), ("rebalance", {"penalty": 0.03, "caution": 2})])
def test_a_class_that_validation_lacks_is_not_lost(biased, method, setting):
    inputs, labels, attribute = DATA["val"].tensors
    val = TensorDataset(inputs[labels == 0], labels[labels == 0], attribute[labels == 0])
    model = unshortcut.debias(biased, DATA | {"val": val}, "attribute", method=method, options=setting).model.cpu()
    assert (model(inputs[labels == 1]).argmax(1) == 1).float().mean() > 0.5


def test_afr_weights_favour_mistakes_and_small_classes():
    weights = error_weights(torch.tensor([[9.0, -9], [-9, 9], [-9, 9]]), torch.tensor([0, 0, 1]), gamma=1)
    expected = torch.tensor([0.5 / torch.e, 0.5, 1 / torch.e])
    torch.testing.assert_close(weights, expected / expected.sum())


def stamped(inputs, colour, place):
    inputs, generator = inputs.clone(), torch.Generator().manual_seed(0)
    for image in inputs:
        top, left = place or torch.randint(12, (2,), generator=generator).tolist()
        image[:, top : top + 4, left : left + 4] = torch.tensor(colour)[:, None, None]
    return inputs


def with_patch(dataset, colour, place):
    inputs, labels = dataset.tensors
    carries = (labels == 0) & (torch.arange(len(labels)) % 2 == 0)
    return TensorDataset(stamped(inputs, colour, place).where(carries[:, None, None, None], inputs), labels, carries)


CUES = [((9.0, -9.0, -9.0), (0, 0)), ((-9.0, 9.0, 9.0), (7, 5)), ((9.0, 9.0, -9.0), None)]


def cues_in(dataset):
    images = as_images(dataset)
    model = Classifier(Plain(), images[:2].inputs())
    return list(cues_behind(Scene(model, images, images, lambda: None, torch.Generator()), ["attribute"], {}))


@pytest.mark.parametrize(("colour", "place"), CUES)
def test_the_cue_behind_an_attribute_is_found_exactly_in_any_colour_or_place(colour, place):
    (cue,) = cues_in(with_patch(patterns(60, 0), colour, place))
    assert str(cue) == "attribute=True" and cue.change.moves == (place is None)
    pasted = cue.scale.copies(cue.change.add, as_images(patterns(5, 1))).inputs()
    is_patch = ((pasted - torch.tensor(colour)[:, None, None]).abs() < 1).all(1)
    assert is_patch.sum((1, 2)).tolist() == [16] * 20


def test_no_cue_is_found_where_there_is_none():
    inputs, labels = patterns(60, 0).tensors
    assert not cues_in(TensorDataset(inputs, labels, torch.arange(240) % 2))


@pytest.mark.parametrize(("colour", "place"), CUES[1:])
def test_transplant_frees_a_model_from_a_patch_that_validation_never_shows_elsewhere(colour, place):
    data = {name: with_patch(patterns(80, seed), colour, place) for seed, name in enumerate(("train", "val"))}
    inputs, labels, _ = data["train"].tensors
    # A model that was taught the patch outright: other classes with it count as class 0.
    taught = TensorDataset(torch.cat([inputs, stamped(inputs, colour, place)]), torch.cat([labels, labels * 0]))
    model, (clean, truth) = trained(Plain, taught, 150), patterns(50, 5).tensors

    def gap(candidate):
        hits = [(candidate(each).argmax(1) == truth).float().mean() for each in (clean, stamped(clean, colour, place))]
        return 100 * hits[0].item(), 100 * (hits[0] - hits[1]).item()

    result = unshortcut.debias(model, data, "attribute", method="transplant", options={"lr": 3e-3})
    assert result.goal_met and result.record["evidence"] == "edited"
    # The worst group counts real images, on which the original was never wrong.
    assert result.record["validation"]["original_worst_group_accuracy"] > 90
    assert gap(model)[1] > 60
    clean_accuracy, remaining = gap(result.model.cpu())
    assert clean_accuracy > 95 and remaining < 6


def judged(groups, before, after):
    """The check of a model that gets `after` images of each group right, where the original got `before`.

    Groups are (label, attribute, size), and a label is usually its attribute.
    """
    labels, values = (torch.cat([torch.full((group[2],), group[i]) for group in groups]) for i in range(2))
    val = as_images(TensorDataset(torch.zeros(len(labels), 1), labels, values))

    def predictor(counts):
        right = torch.cat([torch.arange(group[2]) < count for group, count in zip(groups, counts, strict=True)])
        return lambda images: F.one_hot(torch.where(right, labels, 3), 4).float()[images.rows]

    goal = GroupGoal(predictor(before), val, val, ["attribute"], [], torch.Generator(), Notes())
    return goal.check(predictor(after))


def test_the_worst_group_is_one_group_with_its_size_however_small_its_neighbours():
    check = judged([(0, 0, 100), (1, 1, 100), (0, 1, 10), (1, 0, 6)], [90, 63, 0, 5], [90, 90, 1, 5])
    assert check.figures["worst_group_accuracy"] == 10
    named = {"label": "#0", "column": "attribute", "value": "1", "count": 10}
    assert check.details["worst_group"] == named | {"accuracy": 10, "original_accuracy": 0}
    assert not check.met


@pytest.mark.parametrize(
    ("rare", "before", "after", "is_met"),
    [
        (40, [95, 95, 10, 10], [93, 93, 30, 30], True),
        # Three points, as luck gives.
        (100, [95, 95, 34, 34], [95, 95, 37, 37], False),
        # A large gain on too few images.
        (6, [95, 95, 1, 1], [95, 95, 3, 3], False),
        # The worst group that can be checked gains, and the conflicting ones cannot be checked.
        (2, [95, 60, 0, 0], [95, 90, 0, 0], False),
        # The conflicting images gain, and one group pays for it.
        (40, [95, 95, 10, 10], [95, 95, 40, 5], False),
        # The groups change places.
        (40, [95, 95, 10, 10], [40, 40, 30, 30], False),
    ],
)
def test_only_a_real_gain_meets_the_goal(rare, before, after, is_met):
    assert judged([(0, 0, 100), (1, 1, 100), (0, 1, rare), (1, 0, rare)], before, after).met == is_met


def judged_with_copies(real_after, is_two_way=True):
    """Both models are right on usual images. The original fails every copy and 12 real conflicting images."""
    labels, values = torch.tensor([0] * 62 + [1] * 50), torch.tensor([0] * 50 + [1] * 62)
    val = as_images(TensorDataset(torch.zeros(112, 1), labels, values))
    change = SimpleNamespace(add=None, remove=None)
    cue = Cue({"attribute": "1"}, "mark", "", change, PixelScale(torch.zeros(1), torch.ones(1)), is_two_way, True)

    def predictor(real, copies):
        right = (labels == values) | (torch.arange(112) < 50 + real)
        return lambda images: F.one_hot(
            labels.where(right if images.edit is None else torch.tensor(copies), 3), 4
        ).float()[images.rows]

    return GroupGoal(predictor(0, False), val, val, ["attribute"], [cue], torch.Generator(), Notes()).check(
        predictor(real_after, True)
    )


@pytest.mark.parametrize(
    ("real_after", "is_two_way", "evidence"),
    [(10, True, "real"), (5, True, "edited"), (1, True, "none"), (5, False, "none")],
)
def test_copies_count_only_if_the_edit_stands_for_the_shortcut_and_real_images_agree(real_after, is_two_way, evidence):
    check = judged_with_copies(real_after, is_two_way)
    assert check.claim["evidence"] == evidence and check.met == (evidence != "none")
    assert check.figures["worst_group_accuracy"] == pytest.approx(100 * real_after / 12)


def test_a_collapsed_model_ranks_below_one_that_misses_mildly_whatever_the_evidence():
    labels = torch.arange(4).repeat_interleave(50)
    val = as_images(TensorDataset(torch.zeros(200, 1), labels, (labels == 1).long()))
    change = SimpleNamespace(add=None, remove=None)
    cue = Cue({"attribute": "1"}, "mark", "", change, PixelScale(torch.zeros(1), torch.ones(1)), True, True)

    def predictor(real, copies):
        def predict(images):
            counts = torch.tensor(real)[labels] if images.edit is None else copies
            return F.one_hot(labels.where(torch.arange(200) % 50 < counts, 4), 5).float()[images.rows]

        return predict

    goal = GroupGoal(predictor([40] * 4, 25), val, val, ["attribute"], [cue], torch.Generator(), Notes())
    mended, one_class_pays = (goal.check(predictor([first, 40, 40, 40], 45)) for first in (40, 20))
    unchanged, wrecked = (goal.check(predictor([each] * 4, 25)) for each in (40, 25))
    assert mended.met and not (one_class_pays.met or one_class_pays.collapsed) and wrecked.collapsed
    assert wrecked.rank < min(one_class_pays.rank, unchanged.rank) < mended.rank


@pytest.mark.parametrize("count", [12, 100])
def test_the_interval_of_a_gain_covers_the_true_one(count):
    draws = torch.rand(300, 2, count, generator=torch.Generator().manual_seed(0))
    intervals = [
        Gain((a < 0.3).double(), (b < 0.7).double(), torch.arange(count)).described["interval"] for a, b in draws
    ]
    assert 0.92 < sum(low < 40 < high for low, high in intervals) / 300 < 0.995


@pytest.mark.parametrize("pairs", [0, 40])
def test_the_invariant_head_is_the_minimum_of_its_formula(pairs):
    generator = torch.Generator().manual_seed(0)
    features, differences = torch.randn(100, 5, generator=generator).double().split([60, 40])
    labels, weights = (features[:, 0] > 0).long(), torch.full((60,), 1 / 60).double()
    head = [
        each.requires_grad_() for each in invariant_logistic(features, labels, weights, differences[:pairs], 2, 0.05)
    ]
    spread = features.std(0, correction=0) + 0.05 * features.std()
    loss = F.cross_entropy(F.linear(features, *head), labels) + 0.05 * (head[0] * spread).square().sum()
    loss = loss + (differences[:pairs] @ head[0].T).square().sum() / max(pairs, 1)
    assert max(each.abs().max() for each in torch.autograd.grad(loss, head)) < 1e-3


def test_counterfactual_pairs_are_never_split():
    labels = torch.arange(200) % 2
    images = as_images(
        WithColumns(torch.zeros(200, 1), labels, side=torch.arange(200) // 100, pair=torch.arange(200) % 100)
    )
    strata = group_ids(images, ["side"])
    train, val = hold_out(images, strata, torch.Generator())
    assert len(val) >= 30 and not set(train.table["pair"]) & set(val.table["pair"])
    folds = deal(images, strata, torch.Generator())[0] % 4
    assert torch.equal(folds[:100], folds[100:]) and folds.bincount().min() >= 48


def test_retraining_starts_from_the_base_that_was_given():
    labels = by_heart.DATA["train"].tensors[1]
    data = {"train": TensorDataset(*by_heart.DATA["train"].tensors, (labels + torch.arange(len(labels)) // 90) % 2)}
    retrain = partial(
        unshortcut.debias, by_heart.trained(0), data, "attribute", method="retrain", options={"epochs": 1}
    )
    assert [retrain(base=each).record["replay"]["plan"]["start"] for each in (by_heart.base(), None)] == [
        "base",
        "noise",
    ]


def test_a_miss_gives_its_cause_and_the_next_step_and_no_list_of_methods(cli, original, manifest, tmp_path):
    finished = cli(
        "debias", original, manifest, "--attribute", "colour", "--set", "candidates=distil", "--out", tmp_path / "out"
    )
    assert finished.status == 3 and "needs unlabelled images" in finished.err and "with --unlabelled" in finished.err
    assert "Skipped" not in finished.out and "Tried" not in finished.out
