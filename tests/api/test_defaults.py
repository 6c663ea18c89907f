"""No default gives a wrong result with exit 0."""

import pytest
import torch
from shared import CLASSES
from torch import nn
from torch.utils.data import TensorDataset

import unshortcut


def points(count, seed=0):
    labels = torch.arange(count) % 4
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed)) + 5 * torch.eye(8)[labels]
    return TensorDataset(inputs, labels, torch.arange(count) // 4 % 2)


DATA = {"train": points(240), "val": points(120, 1), "test": points(120, 2)}


def network(reads=(0, 1, 2, 3)):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    for layer in model:
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    model[1].weight.data = 3 * torch.eye(8)[list(reads)]
    for layer in model:
        layer.weight.data += 0.001
    return model


def missed(result):
    return {each["kind"] for each in result.record["caveats"] if each["effect"] == "missed"}


@pytest.mark.parametrize(
    ("model", "cause"),
    [(network(reads=(4, 5, 6, 7)), "no better than chance"), (network(reads=(0, 1, 3, 2)), "not in the order")],
    ids=["chance", "order"],
)
def test_a_model_that_is_read_wrongly_is_refused_and_an_audit_says_so(model, cause):
    for verb in (lambda: unshortcut.forget(model, DATA, 0), lambda: unshortcut.debias(model, DATA, "attribute")):
        with pytest.raises(unshortcut.InputError, match=f"{cause}.*--labels"):
            verb()
    assert cause in unshortcut.audit(model, DATA)["misfit"]


def test_a_weak_model_that_is_read_rightly_is_not():
    merges_two_classes = network(reads=(0, 1, 2, 2))
    assert unshortcut.audit(merges_two_classes, DATA)["misfit"] is None
    assert unshortcut.forget(merges_two_classes, DATA, 0, method="mask-logit").goal_met


def test_the_weaker_removal_must_be_asked_for(tmp_path):
    inputs, labels = DATA["train"].tensors[:2]
    class_only = TensorDataset(inputs[labels == 0], labels[labels == 0])
    unasked = unshortcut.forget(network(), class_only, 0)
    assert missed(unasked) == {"weights-unprotected"} and not unasked.goal_met
    for asked in ({"access": "outputs"}, {"method": "mask-logit"}):
        assert "weights-unprotected" not in missed(unshortcut.forget(network(), class_only, 0, **asked))
    unproved = unshortcut.forget(network(), class_only, 0, access="outputs", receipt=tmp_path / "receipt")
    assert unproved.record["goal_met"] and not unproved.goal_met and (tmp_path / "receipt/report.html").exists()
    assert unshortcut.forget(network(), DATA, 0).record["access"] == "weights"
    with pytest.raises(unshortcut.InputError, match="--access outputs"):
        unshortcut.forget(network(), DATA, 0, options={"max_steps": 5})


def test_access_outputs_attacks_its_own_result(original, manifest):
    def lowered(model, forget, retain):
        model.fc.bias.data[sorted(CLASSES).index("coat")] -= 100
        return model

    hidden = unshortcut.forget(original, manifest, "coat", access="outputs", method=lowered)
    assert missed(hidden) == {"recovered-from-outputs"} and hidden.record["validation"]["forget_accuracy"] == 0
    assert unshortcut.forget(original, manifest, "coat", access="outputs").goal_met


def test_forgetting_that_undoes_debiasing_misses_its_goal():
    options = {"penalty": 0.03, "caution": 2}
    debiased = unshortcut.debias(network(), DATA, "attribute", method="rebalance", options=options).model
    assert missed(unshortcut.forget(debiased, DATA, 0)) == {"debiasing-undone"}
    kept = unshortcut.forget(debiased, DATA, 0, method="mask-logit")
    assert kept.goal_met and kept.record["debiased"]


def test_a_sample_of_data_is_not_taken_for_all_of_it():
    model = unshortcut.train(DATA, like=network(), epochs=20, lr=0.05, pretrained=False).model
    sample = DATA | {"train": TensorDataset(*DATA["train"][:24])}
    with pytest.raises(unshortcut.InputError, match="24 of the 240"):
        unshortcut.forget(model, sample, images=[0])
    assert missed(unshortcut.forget(model, sample, 0)) == {"weights-unprotected"}
    assert unshortcut.forget(model, sample, images=[0], max_loss=50).record["trained_rows"] == 23
    assert unshortcut.forget(model, DATA, images=[0]).goal_met
