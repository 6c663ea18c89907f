"""The contract that every registered method keeps, and what is particular to each way of forgetting."""

import copy
import json
import math
from dataclasses import fields

import pytest
import torch
from tiny import Plain, accuracy, as_images, changed, patterns, resnet, trained, transformer
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut import InputError
from unshortcut.algorithms.registry import METHODS, method
from unshortcut.engine.sharpness import sharpness
from unshortcut.models.classifier import Classifier

TRAIN, TEST = patterns(40, 0), patterns(40, 1)
ONLY_CLASS = TensorDataset(*TRAIN[:40])
MARKED = (TRAIN.tensors[1] == 0) ^ (torch.arange(160) % 5 == 0)
CORNER = MARKED[:, None, None, None] & (torch.arange(16) < 3) & (torch.arange(16) < 3)[:, None]
WITH_ATTRIBUTE = TensorDataset(TRAIN.tensors[0].masked_fill(CORNER, 5), TRAIN.tensors[1], MARKED)
# The others need more than a model and DATA, and have tests of their own.
PLAIN = {name: each for name, each in METHODS.items() if not {"sums", "unlabelled"} & {*each.needs}}
FORGETTING = [name for name, each in PLAIN.items() if "forget" in each.jobs]
SHORT = {"steps": 2, "trials": 1, "epochs": 1, "fits": 2, "candidates": "dfr,leace", "anchor_steps": 1}
SHORT |= {"rounds": 1}
# The searches over these have tests of their own, and make up most of those methods' time.
SHORT |= {"penalty": 0.01, "caution": 1, "damping": 0.1, "alpha": 2, "retain_alpha": 100, "forget_alpha": 3}
# These drop the original's weights, so they must learn new BatchNorm statistics too.
FROM_SCRATCH = {"retrain": {"epochs": 30}, "retrain-short": {"share": 6}, "rewind": {}, "refit": {}, "relearn": {}}


@pytest.fixture(scope="module")
def plain():
    return trained(Plain, TRAIN)


@pytest.fixture(scope="module")
def with_batchnorm():
    return trained(resnet, TRAIN, 30)


@pytest.fixture(scope="module")
def with_attention():
    return trained(transformer, TRAIN)


def forget(model, name, data=TRAIN, classes=0, **options):
    return unshortcut.forget(model, data, classes, method=name, options=options)


@pytest.mark.parametrize(("name", "job"), [(name, job) for name, each in PLAIN.items() for job in each.jobs])
def test_contract(name, job, with_batchnorm):
    """Given a frozen model left in train mode: it is untouched, and the result is whole and repeatable."""
    given = copy.deepcopy(with_batchnorm).train().requires_grad_(False)
    options = {field.name: SHORT[field.name] for field in fields(METHODS[name].options) if field.name in SHORT}
    target = 0 if job == "forget" else "attribute"
    first, second = (
        getattr(unshortcut, job)(given, WITH_ATTRIBUTE, target, method=name, options=options) for _ in "12"
    )
    assert given.training and not changed(with_batchnorm, given)
    assert not any(parameter.requires_grad for parameter in given.parameters())
    assert first.model.state_dict().keys() == given.state_dict().keys()
    assert all(tensor.isfinite().all() for tensor in first.model.state_dict().values())
    assert not changed(first.model.cpu(), second.model)
    if name not in FROM_SCRATCH:
        assert not [key for key in changed(given, first.model) if "running" in key]
    record = json.loads(json.dumps(first.record, allow_nan=False))
    assert (record["method"], record["goal_met"]) == (name, not record["missed"])


@pytest.mark.parametrize("name", FORGETTING)
def test_the_class_goes_and_the_others_stay(name, plain):
    assert accuracy(plain, TEST, [0]) > 95
    # Our own methods must bound the loss, which takes val rows.
    data = {"train": TRAIN, "val": patterns(40, 2)} if METHODS[name].strict else TRAIN
    result = forget(plain, name, data, **FROM_SCRATCH.get(name, {}))
    assert result.goal_met, result.record["missed"]
    assert accuracy(result.model.cpu(), TEST, [0]) <= 15
    assert accuracy(result.model, TEST, [1, 2, 3]) >= 88


@pytest.mark.parametrize("name", ["cupid", "delete"])
def test_a_transformer_forgets_from_the_class_alone(name, with_attention):
    result = forget(with_attention, name, ONLY_CLASS, lr=1e-3)
    assert result.record["retain_checked"] is False
    assert accuracy(with_attention, TEST, [0]) > 90 > 15 > accuracy(result.model.cpu(), TEST, [0])


def test_several_classes_go_at_once(plain):
    result = forget(plain, "delete", classes=[0, 2])
    assert result.record["forgotten_classes"] == ["0", "2"]
    assert accuracy(result.model.cpu(), TEST, [0, 2]) <= 10 < 90 <= accuracy(result.model, TEST, [1, 3])


def test_a_rate_of_zero_changes_no_weight_or_statistic(with_batchnorm):
    result = forget(with_batchnorm, "cupid", lr=0, steps=2)
    assert not changed(with_batchnorm, result.model)
    assert "still there" in result.record["missed"][0]


@pytest.mark.parametrize("rate", [10, 1e30])
def test_a_huge_rate_misses_the_goal_and_stays_finite(plain, rate):
    result = forget(plain, "neggrad", lr=rate)
    assert not result.goal_met
    assert result.model.cpu()(TEST.tensors[0]).isfinite().all()


@pytest.mark.parametrize("name", ["neggrad", "anchored"])
def test_a_wrecked_model_misses_the_goal_even_from_the_class_alone(plain, name):
    assert not forget(plain, name, ONLY_CLASS, lr=1000).goal_met


def test_retraining_is_refused_when_it_would_lose_a_class(plain):
    with pytest.raises(InputError, match="every class"):
        forget(plain, "retrain", TensorDataset(*TRAIN[:120]))


def test_two_classes_work_without_a_bias_and_are_called_trivial():
    pair = patterns(40, 0, classes=2)
    result = unshortcut.forget(trained(lambda: nn.Sequential(Plain(8), nn.Linear(8, 2, bias=False)), pair), pair, 0)
    assert accuracy(result.model.cpu(), pair, [0]) <= 10
    assert any("trivial" in note for note in result.record["notes"])


def test_missing_retain_data_names_the_methods_that_would_do(plain):
    with pytest.raises(InputError, match=r"salun needs images of the classes that stay.*cupid"):
        forget(plain, "salun", ONLY_CLASS)


def test_a_name_can_be_registered_once():
    with pytest.raises(ValueError, match="Two methods"):
        method("cupid", "forget")(METHODS["cupid"].function)


def kinds(result):
    return [each["kind"] for each in result.record["caveats"]]


def moved(before, after):
    pairs = zip(before.parameters(), after.cpu().parameters(), strict=True)
    return torch.cat([(old != new).flatten() for old, new in pairs])


def test_cupids_two_components_move_disjoint_pathways(plain):
    causal, bias = (
        moved(plain, forget(plain, "cupid", components=part, mask_share=0.2, lr=1e-3, steps=2, weight_decay=0.1).model)
        for part in ("causal", "bias")
    )
    assert causal.float().mean() == pytest.approx(0.2, abs=0.01)
    assert bias.any() and not (causal & bias).any()


def test_each_ablation_of_cupid_gives_other_weights(plain):
    variants = [{}, {"stages": "none"}, {"stages": "partition"}, {"stages": "pathway"}, {"weighting": "none"}]
    variants += [{"weighting": "batch"}, {"refresh": "once"}, {"hessian": "hutchinson"}, {"k": 50}]
    variants += [{"weighting": "raw"}, {"hessian": "squared-gradient"}]
    models = [forget(plain, "cupid", lr=1e-3, steps=3, **variant).model.cpu() for variant in variants]
    assert all(changed(one, other) for index, one in enumerate(models) for other in models[:index])
    assert not changed(models[1], forget(plain, "neggrad", lr=1e-3, steps=3).model)


def test_batch_norm_moves_its_statistics_only_in_train_mode(with_batchnorm):
    model = with_batchnorm
    frozen, moving = (forget(model, "neggrad", lr=0, steps=2, batch_norm=mode).model for mode in ("frozen", "train"))
    assert not changed(model, frozen)
    assert {name.rpartition(".")[2] for name in changed(model, moving)} >= {"running_mean", "running_var"}
    assert not any(each.training for each in moving.modules())


def test_salun_moves_only_the_salient_share(plain):
    result = forget(plain, "salun", mask_share=0.1, lr=1e-3, steps=2, weight_decay=0.1)
    assert moved(plain, result.model).float().mean() == pytest.approx(0.1, abs=0.01)


def test_mask_logit_only_lowers_one_bias(plain):
    result = forget(plain, "mask-logit")
    model = result.model.cpu()
    assert "control-only-hides" in kinds(result)
    assert changed(plain, model) == {"out.bias"}
    assert (model.out.bias - plain.out.bias).tolist() == pytest.approx([-100, 0, 0, 0])


def test_ssd_only_shrinks_weights_and_counts_them(plain):
    result = forget(plain, "ssd", alpha=2, dampening=1)
    assert int(moved(plain, result.model).sum()) == pytest.approx(result.record["details"]["changed_weights"], rel=0.01)
    assert all(
        (new.abs() <= old.abs()).all() for old, new in zip(plain.parameters(), result.model.parameters(), strict=True)
    )


def test_projection_changes_every_weight_and_no_bias(plain):
    assert changed(plain, forget(plain, "projection").model) == {f"{name}.weight" for name, _ in plain.named_children()}


def test_lora_starts_at_the_original_and_merges_a_low_rank_change(plain):
    assert not changed(plain, forget(plain, "lora", lr=0, steps=1).model)
    model = forget(plain, "lora", lr=1e-2, steps=4, rank=2).model.cpu()
    assert type(model.hidden) is nn.Linear
    assert torch.linalg.matrix_rank(model.hidden.weight - plain.hidden.weight, rtol=1e-3) == 2


def test_finetune_never_learns_from_the_class(plain):
    inputs, labels = TRAIN.tensors
    scrambled = TensorDataset(inputs.where(labels[:, None, None, None] != 0, -inputs), labels)
    one, other = (forget(plain, "finetune", data, lr=1e-3, steps=3).model.cpu() for data in (TRAIN, scrambled))
    assert changed(plain, one) and not changed(one, other)


def class_probabilities(model):
    with torch.no_grad():
        return model.cpu()(ONLY_CLASS.tensors[0]).softmax(1)


def test_delete_keeps_each_images_runner_up_while_random_labels_spread(plain):
    runner_up = class_probabilities(plain)[:, 1:].argmax(1) + 1
    distilled, random = (
        class_probabilities(forget(plain, name, lr=2e-3, steps=60).model) for name in ("delete", "random-label")
    )
    assert (distilled.argmax(1) == runner_up).float().mean() > 0.8
    assert random.mean(0).tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.15)


def test_boundary_shrink_without_a_step_relabels_to_the_runner_up(plain):
    runner_up = class_probabilities(plain)[:, 1:].argmax(1) + 1
    shrunk = class_probabilities(forget(plain, "boundary-shrink", epsilon=0, lr=2e-3, steps=60).model)
    assert (shrunk.argmax(1) == runner_up).float().mean() > 0.8


def test_boundary_expand_leaves_no_extra_output(plain):
    model = forget(plain, "boundary-expand", lr=1e-3, steps=5).model
    assert class_probabilities(model).shape == (40, 4)
    assert class_probabilities(model)[:, 0].mean() < class_probabilities(plain)[:, 0].mean()


def test_bad_teaching_leaves_the_class_uninformed_and_the_rest_right(plain):
    model = forget(plain, "bad-teaching", lr=2e-3, steps=60).model
    assert class_probabilities(model).mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.15)
    assert accuracy(model, TEST, [1, 2, 3]) > 90


def test_the_retain_term_is_what_protects_other_classes_in_gradient_ascent(plain):
    kept, bare = (forget(plain, "gradient-ascent", alpha=alpha, lr=1e-3, steps=30).model.cpu() for alpha in (10, 0))
    assert accuracy(kept, TEST, [1, 2, 3]) > accuracy(bare, TEST, [1, 2, 3]) + 20


@pytest.mark.parametrize("schedule", ["joint", "alternating"])
def test_the_forget_term_is_what_makes_scrub_forget(plain, schedule):
    pushed, unpushed = (
        forget(plain, "scrub", schedule=schedule, forget_weight=weight, pass_steps=20, lr=1e-3, steps=40).model.cpu()
        for weight in (1, 0)
    )
    assert accuracy(pushed, TEST, [0]) < 20 < 80 < accuracy(unpushed, TEST, [0])


def test_cupid_names_the_images_of_each_partition_with_their_sharpness(plain):
    details = forget(plain, "cupid", ONLY_CLASS, k=25, lr=0, steps=1, sharpness="exact").record["details"]
    listed, images = details["images"], as_images(ONLY_CLASS)
    omega = sharpness(Classifier(plain, TRAIN[:2][0]), images, exact=True)
    measured = dict(zip(images.table["file_name"], omega.tolist(), strict=True))
    assert all(each["sharpness"] == pytest.approx(measured[each["file_name"]], rel=1e-3) for each in listed)
    causal, bias = ([each["sharpness"] for each in listed if each["partition"] == side] for side in ("causal", "bias"))
    assert len(causal) == details["causal_images"] == math.ceil(len(listed) / 4) and min(causal) >= max(bias)


def test_cupid_says_when_sharpness_cannot_part_the_images(plain):
    alike = TensorDataset(*TRAIN[[0] * 12])
    said = [kinds(forget(plain, "cupid", data, lr=0, steps=1, sharpness="exact")) for data in (alike, ONLY_CLASS)]
    assert ["cupid-equal-sharpness" in each for each in said] == [True, False]


def test_lora_says_when_it_adapts_more_layers_than_asked(plain):
    said = [kinds(forget(plain, "lora", layers=share, lr=0, steps=1)) for share in (0.01, 1)]
    assert ["lora-on-every-layer" in each for each in said] == [True, False]
