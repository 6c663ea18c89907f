"""Finding the weights that a model was fine-tuned from, and doubting those that saw its data."""

import copy
import json
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hub_cache import (
    caches,  # noqa: F401
    descendant,
    on_hub,
)
from model_files import open_vit, save_vit
from photos import everything_in
from safetensors.torch import save_file
from tiny import ARCHITECTURES, patterns, trained, transformer
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut import InputError
from unshortcut.caveats import Notes
from unshortcut.models.bases.search import with_published_weights
from unshortcut.models.loading import ModelHints, load_model
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.records import Record
from unshortcut.session import Session

DATA = patterns(2, 0)


def in_torch_cache(weights, network):
    folder = Path(torch.hub.get_dir(), "checkpoints")
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), folder / Path(weights.url).name)


def finder(model, given=None, data=DATA, record=None, **hints):
    session = Session(data, hints)
    bound = session.open(model)
    if record:
        bound = bound.with_model(bound.model, Record.from_json(record))
    return BaseFinder(session, bound, given)


def differing(ours, theirs):
    return {key for key, value in ours.state_dict().items() if not torch.equal(value, theirs.state_dict()[key])}


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_an_ancestor_is_taken_and_a_stranger_or_the_model_itself_refused(architecture):
    base = architecture()
    model = descendant(base)
    found = finder(model, base)().module
    assert [key.split(".")[1] for key in sorted(differing(found, base))] == ["bias", "weight"]
    assert differing(found, model) >= dict(found.named_parameters()).keys()
    with pytest.raises(InputError, match="do not descend"):
        finder(model, architecture())
    with pytest.raises(InputError, match="the model itself"):
        finder(model, model)


def test_a_base_is_the_same_in_every_form_and_for_every_descendant(tmp_path):
    base = transformer()
    for parameter in base.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    weights, keys = base.state_dict(), list(base.state_dict())
    torch.save({"model": nn.DataParallel(base).state_dict(), "epoch": 1}, tmp_path / "base.pt")
    save_file(weights, on_hub("someone/base") / "model.safetensors")
    for folder in (tmp_path / "shards", on_hub("someone/shards")):
        folder.mkdir(exist_ok=True)
        index = {key: f"model-{place % 3}.safetensors" for place, key in enumerate(keys)}
        for shard in set(index.values()):
            save_file({key: weights[key] for key in keys if index[key] == shard}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    renamed = {}
    for key, value in weights.items():
        parts = zip("qkv", value.chunk(3), strict=True) if "qkv" in key else [("", value)]
        renamed |= {"encoder_" + key.replace("qkv", name): part.clone() for name, part in parts}
    save_file(renamed, tmp_path / "other-library.safetensors")

    first, forms = finder(descendant(base), base), ["base.pt", "shards", "other-library.safetensors"]
    for form in [*(tmp_path / name for name in forms), "someone/base", "hf-hub:someone/shards"]:
        other = finder(descendant(base), form)
        assert other.digest == first.digest and not differing(other().module, first().module)
    assert finder(descendant(base), descendant(base)).digest != first.digest
    (tmp_path / "shards/model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"shard model-1\.safetensors is missing"):
        finder(descendant(base), tmp_path / "shards")


def test_a_sibling_that_learned_the_same_classes_is_refused(tmp_path):
    base = transformer()
    save_file(descendant(base).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"label_names": ["a", "b", "c", "d"]}')
    with pytest.raises(InputError, match="own classes"):
        finder(descendant(base), tmp_path, labels=list("abcd"))


def test_a_recorded_base_that_is_gone_is_a_problem_and_a_missed_guess_is_none(tmp_path):
    record = {"base": str(tmp_path / "gone")}
    lost = finder(transformer(), record=record)
    assert lost() is None and "does not exist" in lost.problem and "--base none" in lost.problem
    for fine in (finder(transformer(), "none", record=record), finder(ARCHITECTURES["resnet"]())):
        assert (fine(), fine.problem) == (None, None)


@pytest.mark.parametrize("method", ["rewind", "retrain"])
def test_noise_never_stands_in_for_a_recorded_base(method, tmp_path):
    data, base = patterns(8, 0), ARCHITECTURES["resnet"](7)
    torch.save(base.state_dict(), tmp_path / "base.pt")
    torch.save(trained(lambda: descendant(base), data, 20).state_dict(), tmp_path / "best.pt")
    flags = {"arch": "test_resnet", "base": tmp_path / "base.pt", "out": tmp_path / "once"}
    once = unshortcut.forget(tmp_path / "best.pt", data, 0, method="mask-logit", **flags)
    # The path may name a person, so only the store has it.
    assert finder(once.out).name == str(flags["base"]) and b"base.pt" not in everything_in(once.out)
    flags["base"].unlink()
    with pytest.raises(InputError, match=r"base\.pt cannot be used: it does not exist"):
        unshortcut.forget(once.out, data, 1, method=method)


def test_a_recorded_base_is_compared_each_time(tmp_path):
    data, base = patterns(8, 0), ARCHITECTURES["plain"](7)
    torch.save(base.state_dict(), file := tmp_path / "base.pt")
    model = trained(lambda: descendant(base), data, 20)
    once = unshortcut.forget(model, data, images=[0], base=file, max_loss=100).model
    assert unshortcut.forget(once, data, images=[1], max_loss=100).record["exact"]
    torch.save(descendant(model, 7).state_dict(), file)
    with pytest.raises(InputError, match="its weights have changed"):
        unshortcut.forget(once, data, images=[1])
    assert unshortcut.audit(once, data, replay=True)["replay"]["matches"] is False


def test_a_base_of_ours_says_itself_which_images_it_saw(tmp_path):
    data, settings = patterns(8, 0), {"epochs": 1, "lr": 1e-4, "pretrained": False}
    seen = TensorDataset(data.tensors[0][:4], torch.arange(4))
    base = unshortcut.train(seen, like=ARCHITECTURES["plain"](7), **settings).model
    model = trained(lambda: descendant(base), data, 20)
    for part in ("_unshortcut_record", "_unshortcut_store"):
        vars(model).pop(part)
    for image, is_exact in ((0, False), (4, True)):
        assert unshortcut.forget(model, data, images=[image], base=base, max_loss=100).record["exact"] == is_exact


def test_a_pruned_models_base_is_pruned_as_far_by_its_own_weights():
    base = ARCHITECTURES["plain"]()
    models = descendant(base), descendant(base)
    for model in models:
        prune.l1_unstructured(model.hidden, "weight", 0.8)
        prune.ln_structured(model.conv2, "weight", 0.25, 2, 0)
    one, other = (finder(model, base)().module for model in models)
    assert finder(models[0], base).new_parameters == ["out.weight", "out.bias"]
    assert differing(*models) >= {"hidden.weight_mask"} and not differing(one, other)
    assert one.hidden.weight_mask.sum() == models[0].hidden.weight_mask.sum()
    assert sorted(one.conv2.weight_mask.mean((1, 2, 3)).tolist()) == [0] * 4 + [1] * 12
    assert torch.equal(one.hidden.weight, base.hidden.weight * one.hidden.weight_mask)


@pytest.mark.parametrize("form", ["checkpoint", "module", "wrapped", "named"])
def test_torchvisions_weights_are_found_by_comparing_them(form, tmp_path):
    versions = torchvision.models.MobileNet_V2_Weights
    stranger, base = (torchvision.models.mobilenet_v2(num_classes=7) for _ in range(2))
    in_torch_cache(versions.DEFAULT, stranger), in_torch_cache(versions.IMAGENET1K_V1, base)
    model = descendant(base)
    torch.save(model.state_dict(), tmp_path / "best.pt")
    source = {"module": model, "wrapped": nn.Sequential(nn.Identity(), model)}.get(form, tmp_path / "best.pt")
    arch = "torchvision:mobilenet_v2"
    found = finder(source, arch if form == "named" else None, arch=arch)
    assert found.name == f"{arch}.IMAGENET1K_V1"
    assert torch.equal(next(found().module.parameters()), next(base.parameters()))
    if form == "named":
        with pytest.raises(InputError, match="do not descend"):
            finder(source, f"{arch}.DEFAULT", arch=arch)
        with pytest.raises(InputError, match=r"Nearest: .*IMAGENET1K_V"):
            finder(source, f"{arch}.V1", arch=arch)


def test_a_model_from_random_weights_can_be_given_the_published_ones():
    model, base = (torchvision.models.squeezenet1_1(num_classes=count) for count in (4, 7))
    stored = load_model(model, ModelHints(), Notes())
    with pytest.raises(InputError, match="not in torch's cache"):
        with_published_weights(stored, [])
    in_torch_cache(torchvision.models.SqueezeNet1_1_Weights.DEFAULT, base)
    assert not differing(with_published_weights(stored, []).features, base.features)


def test_the_other_librarys_weights_are_found_too():
    base = timm.create_model("resnet18", zero_init_last=False)
    save_file(base.state_dict(), on_hub("timm/resnet18.a2_in1k") / "model.safetensors")
    model = torchvision.models.resnet18()
    model.load_state_dict(base.state_dict())
    assert finder(descendant(model)).name == "resnet18.a2_in1k"
    published = finder(model)
    assert (published(), published.problem) == (None, None)
    assert "The model is resnet18.a2_in1k itself" in " ".join(published._session.notes)


CARDS = {
    "name": "---\nbase_model: someone/base\n---\n",
    "list": "---\nbase_model:\n- someone/gone\n- someone/base\n---\n",
    "invalid": "---\nbase_model: [someone/base\n  tags: : x\n---\n",
}


@pytest.mark.parametrize(("card", "is_on_hub"), [("name", False), ("list", False), ("name", True), ("invalid", False)])
def test_a_card_names_the_base(card, is_on_hub, tmp_path):
    base = save_vit(on_hub("someone/base"), 7)
    folder = save_vit(on_hub("someone/tuned") if is_on_hub else tmp_path / "tuned")
    tuned = descendant(open_vit(base))
    tuned.config.num_labels = 4
    tuned.save_pretrained(folder)
    (folder / "README.md").write_text(CARDS[card])
    found = finder("someone/tuned" if is_on_hub else folder)
    assert (found.name, found.problem) == (None if card == "invalid" else "someone/base", None)


def test_an_adapter_names_the_base(tmp_path):
    import peft

    model = open_vit(save_vit(tmp_path / "base", 7), num_labels=4, ignore_mismatched_sizes=True)
    config = peft.LoraConfig(target_modules=["query", "q_proj"], modules_to_save=["classifier"])
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert finder(tmp_path / "adapter").name == finder(adapted).name == str(tmp_path / "base")


def points(count, signal=0.7):
    """Faint classes, which a network mostly learns by heart."""
    labels = torch.arange(count) % 4
    return TensorDataset(torch.randn(count, 12) + signal * torch.eye(12)[labels], labels)


def fitted(data, start=None, steps=100):
    layers = nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4)
    model = copy.deepcopy(start) if start else nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3 if start else 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()
    return model


def doubt(model, base, data, removed=40, classes=()):
    found = finder(model, base, data)
    return found.doubt(found._bound.images.in_split("train")[:removed], list(classes))


@pytest.mark.parametrize(("removed", "classes"), [(60, []), (1, []), (0, []), (0, [2])])
def test_an_earlier_checkpoint_is_doubted_with_or_without_its_head(removed, classes):
    data = {"train": points(300), "val": points(300)}
    earlier = fitted(data["train"])
    model, cleaned = fitted(data["train"], earlier, 10), descendant(earlier)
    for at_hand in (model, cleaned):
        assert "its own head" in doubt(at_hand, earlier, {"train": data["train"]}, removed, classes)
    for disguised in (earlier[:-1], nn.Sequential(*earlier[:-1], nn.Linear(48, 4))):
        assert "membership AUC" in doubt(model, disguised, data, removed, classes)


def test_a_model_that_ends_in_prototypes_has_its_base_checked_by_its_answers():
    class Prototypes(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.centres = nn.Parameter(layer.weight.detach().clone())

        def forward(self, features):
            return features @ self.centres.T

    data = {"train": points(300)}
    for seen, is_doubted in ((data["train"], True), (points(300, 0), False)):
        network = fitted(seen)
        base = nn.Sequential(*network[:-1], Prototypes(network[-1]))
        assert bool(doubt(fitted(data["train"], base, 10), base, data)) == is_doubted


@pytest.mark.parametrize("signal", [0.7, 4])
@pytest.mark.parametrize("seed", range(3))
def test_a_base_that_learned_from_other_data_passes_even_if_its_random_head_was_kept(seed, signal):
    torch.manual_seed(seed)
    data = {"train": points(300, signal), "val": points(300, signal)}
    base = nn.Sequential(*fitted(points(300, signal))[:-1], nn.Linear(48, 4))
    model = fitted(data["train"], base, 30)
    assert [doubt(model, base, data, *request) for request in ((60,), (3,), (0, [1]))] == [None] * 3
