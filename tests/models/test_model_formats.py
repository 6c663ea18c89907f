"""One set of weights, saved in every way that people save them, is one model, and goes back as it came."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from shared import CLASSES
from torch import nn

import unshortcut
from unshortcut import InputError
from unshortcut.caveats import Notes
from unshortcut.datasets.fashion import write_fashion
from unshortcut.models.loading import ModelHints, load_model

INPUTS = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_fashion(tmp_path_factory.mktemp("few"), CLASSES, share=0.05)


@pytest.fixture(scope="module")
def few(data):
    """Too few images to show that an untrained model is at chance."""
    pd.read_csv(data).groupby(["split", "label"]).head(1).to_csv(data.with_name("few.csv"), index=False)
    return data.with_name("few.csv")


def open_timm(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.fixture(scope="module")
def network(original):
    return open_timm(original)


@pytest.fixture(scope="module")
def hints(network):
    preprocess = timm.data.resolve_data_config(model=network)
    return {"arch": "test_resnet", "labels": network.pretrained_cfg["label_names"], "preprocess": preprocess}


def figures(model, data, **hints):
    return unshortcut.audit(model, data, attributes="colour", **hints)["models"]["model"]


@pytest.fixture(scope="module")
def expected(original, data):
    return figures(original, data)


def mask(model, data, out=None, label="coat", **hints):
    return unshortcut.forget(model, data, label, method="mask-logit", out=out, **hints)


def masked(logits, index):
    return logits - 100 * (torch.arange(logits.shape[1]) == index)


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, data=Path("data")),
    "best": np.float64(0.9),
    "epoch": np.int64(3),
    "losses": np.zeros(2, np.float32),
    "saved": datetime(2024, 1, 2),
    "config": SimpleNamespace(epochs=3),
    "version": torch.__version__,
    "optimizer": {"state": {0: {"exp_avg": torch.zeros(4)}}},
}
# The entry that holds the weights, their prefix, and what lies beside them.
CHECKPOINTS = {
    "bare.pt": (None, "", {}),
    "bare.safetensors": (None, "", {}),
    "parallel.pth": (None, "module.", {}),
    "compiled.safetensors": (None, "_orig_mod.", {}),
    "both.pt": ("model", "module._orig_mod.", {}),
    "cifar.pth": ("net", "_orig_mod.module.", {"acc": 91.0}),
    "best.pth.tar": ("state_dict", "", EXTRAS),
    "lightning.ckpt": ("state_dict", "model.", {"pytorch-lightning_version": "2.4.0", "hyper_parameters": {"lr": 1}}),
    "own-name.pt": ("weights", "", {"epoch": 3}),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_is_the_same_model_and_goes_back_alike(network, hints, data, expected, tmp_path, name):
    entry, prefix, extras = CHECKPOINTS[name]
    weights, is_pickle = prefixed(prefix, network.state_dict()), not name.endswith(".safetensors")
    (torch.save if is_pickle else save_file)({entry: weights, **extras} if entry else weights, tmp_path / name)
    assert torch.equal(load_model(tmp_path / name, ModelHints(**hints), Notes()).module.eval()(INPUTS), network(INPUTS))
    assert figures(tmp_path / name, data, **hints) == expected

    file = mask(tmp_path / name, data, tmp_path / "out", **hints).out / name
    written = torch.load(file, weights_only=False) if is_pickle else load_file(file)
    if entry:
        assert written.keys() == {entry, *extras} - {"optimizer", "losses", "saved"}
        assert written.get("hyper_parameters") == extras.get("hyper_parameters")
    assert (written[entry] if entry else written).keys() == weights.keys()
    for source in (file, file.parent):
        reopened = load_model(source, ModelHints(), Notes())
        assert (reopened.names, reopened.record.forgotten_classes) == (hints["labels"], ["coat"])
        target = hints["labels"].index("coat")
        torch.testing.assert_close(reopened.module.eval()(INPUTS), masked(network(INPUTS), target))


def test_every_copy_of_the_weights_forgets(network, hints, data, tmp_path):
    stale = {key: torch.zeros_like(value) for key, value in network.state_dict().items()}
    torch.save({"state_dict": stale, "state_dict_ema": network.state_dict()}, tmp_path / "ema.pt")
    result = mask(tmp_path / "ema.pt", data, tmp_path / "out", **hints)
    assert any("'state_dict_ema'" in note for note in result.record["notes"])
    for weights in torch.load(result.out / "ema.pt").values():
        assert weights["fc.bias"].min() < -90


def test_what_was_assumed_is_said(network, tmp_path):
    torch.save(network.state_dict(), tmp_path / "bare.pt")
    notes = Notes()
    load_model(tmp_path / "bare.pt", ModelHints("test_resnet", size=32), notes)
    (note,) = notes
    assert "Assumed mean=" in note and "crop_pct=" in note and "input_size" not in note


def test_a_timm_folder_goes_back_for_timm_alone(original, network, data, tmp_path):
    written = open_timm(mask(original, data, tmp_path / "out").out)
    names = written.pretrained_cfg["label_names"]
    assert timm.data.resolve_data_config(model=written) == timm.data.resolve_data_config(model=network)
    torch.testing.assert_close(written(INPUTS), masked(network(INPUTS), names.index("coat")))


def test_a_timm_folder_may_hold_a_pickle_and_names_by_index(original, network, data, expected, tmp_path):
    config = json.loads((original / "config.json").read_text())
    config["label_names"] = dict(enumerate(config["label_names"]))
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    assert figures(tmp_path, data) == expected


def test_a_torchvision_checkpoint_goes_back_for_torchvision_alone(few, tmp_path):
    theirs = torchvision.models.shufflenet_v2_x0_5(num_classes=4).eval()
    torch.save(theirs.state_dict(), tmp_path / "net.pth")
    before = theirs(INPUTS)
    hints = {"arch": "torchvision:shufflenet_v2_x0_5", "labels": CLASSES, "size": 32}
    theirs.load_state_dict(torch.load(mask(tmp_path / "net.pth", few, tmp_path / "out", **hints).out / "net.pth"))
    torch.testing.assert_close(theirs(INPUTS), masked(before, 3))


def test_a_grey_half_precision_checkpoint(few, tmp_path):
    torch.save(timm.create_model("test_resnet", in_chans=1, num_classes=4).half().state_dict(), tmp_path / "grey.pt")
    preprocess = {"input_size": [1, 28, 28], "mean": 0.3, "std": 0.3}
    result = mask(tmp_path / "grey.pt", few, arch="test_resnet", labels=CLASSES, preprocess=preprocess)
    assert result.model(INPUTS[:, :1])[:, 3].max() < -90


def save_transformers(folder, processor):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label=dict(enumerate(CLASSES))
    )
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(folder)
    kind, settings = processor
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained(folder)
    return model


PROCESSORS = [
    ("ViT", {"size": {"height": 32, "width": 40}}),
    ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
    ("ConvNext", {"size": {"shortest_edge": 384}}),
    ("Bit", {"size": {"shortest_edge": 37}, "crop_size": {"height": 33, "width": 33}}),
    ("DeiT", {"size": {"height": 36, "width": 36}, "crop_size": {"height": 32, "width": 32}}),
]


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: processor[0])
def test_preprocessing_equals_the_image_processors(tmp_path, processor):
    save_transformers(tmp_path, processor)
    notes = Notes()
    stored = load_model(tmp_path, ModelHints(), notes)
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8))
    ours = stored.preprocessing.to_pixels(picture) / 255
    theirs = stored.format.processor(picture, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(ours, stored.preprocessing.to_unit(theirs), atol=0.02, rtol=0)
    assert not notes


def test_a_processor_that_we_cannot_follow_is_refused(tmp_path):
    save_transformers(tmp_path, ("MobileViT", {"do_flip_channel_order": True}))
    with pytest.raises(InputError, match="does more than resize"):
        load_model(tmp_path, ModelHints(), Notes())


def test_a_transformers_folder_goes_back_for_the_pipeline(few, tmp_path):
    import transformers

    before = save_transformers(tmp_path / "in", PROCESSORS[1])
    out = mask(tmp_path / "in", few, tmp_path / "out").out
    pipeline = transformers.pipeline("image-classification", model=str(out), device="cpu")
    torch.testing.assert_close(pipeline.model(INPUTS).logits, masked(before(INPUTS).logits, 3))
    assert pipeline(Image.new("RGB", (50, 40)))[-1]["label"] == "coat"


def test_transformers_gives_the_figures_of_timm(original, network, data, expected, tmp_path):
    import transformers

    wrapped = transformers.AutoModelForImageClassification.from_pretrained(original)
    wrapped.save_pretrained(tmp_path)
    transformers.AutoImageProcessor.from_pretrained(original).save_pretrained(tmp_path)
    assert "model_type" in json.loads((tmp_path / "config.json").read_text())
    assert figures(tmp_path, data) == expected


def datasets(manifest, network, transform):
    names, table = network.pretrained_cfg["label_names"], pd.read_csv(manifest)
    return {
        split: [
            (transform(Image.open(manifest.parent / row.file_name)), names.index(row.label), {"colour": row.colour})
            for row in rows.itertuples()
        ]
        for split, rows in table.groupby("split")
    }


@pytest.mark.parametrize("items", ["tensors", "pictures"])
def test_a_module_with_datasets_gives_the_same_figures(network, hints, data, expected, items):
    transform = timm.data.create_transform(**hints["preprocess"]) if items == "tensors" else Image.Image.copy
    described = {"preprocess": hints["preprocess"]} if items == "pictures" else {}
    found = figures(nn.Sequential(network), datasets(data, network, transform), labels=hints["labels"], **described)
    # A Dataset's items have positions where rows have files.
    errors = [[each["predicted"] for each in side["confident_errors"]] for side in (found, expected)]
    assert found | {"confident_errors": errors[0]} == expected | {"confident_errors": errors[1]}


@pytest.mark.parametrize(
    "prepare",
    [nn.Module.train, lambda model: model.requires_grad_(False), nn.DataParallel, nn.Module.double],
    ids=["train mode", "frozen", "DataParallel", "float64"],
)
def test_the_callers_module_never_changes(original, data, prepare):
    model = prepare(open_timm(original))

    def state():
        flags = [part.training for part in model.modules()], [each.requires_grad for each in model.parameters()]
        return flags, {key: value.tolist() for key, value in model.state_dict().items()}

    before, start = state(), open_timm(original).state_dict()
    result = unshortcut.forget(model, data, "coat", method="neggrad", options={"lr": 1e-4, "steps": 2})
    assert state() == before
    after = result.model.state_dict()
    assert not torch.equal(after["fc.weight"], start["fc.weight"])
    assert all(torch.equal(after[key], start[key]) for key in start if "running" in key)


def test_a_datasets_own_labels_are_believed(tmp_path):
    for label in ("a", "b"):
        (tmp_path / label).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / label / "0.png")

    class Relabelled(torchvision.datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], 1

    model, to_tensor = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torchvision.transforms.ToTensor()
    for dataset, checked in (
        (torchvision.datasets.ImageFolder(tmp_path, to_tensor), ["a", "b"]),
        (torchvision.datasets.ImageFolder(tmp_path, to_tensor, target_transform=lambda _: 1), ["1"]),
        (Relabelled(tmp_path, to_tensor), ["b"]),
    ):
        assert unshortcut.audit(model, dataset)["checked_classes"] == checked


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "empty"),
        ([torch.zeros(4)], r"\(image, label\)"),
        ([(torch.zeros(4), torch.tensor([0.3, 0.7]))], "name or its index"),
        ([(torch.zeros(4), -1)], "name or its index"),
        ([(torch.zeros(4), 2)], "no output #2"),
        ([(torch.zeros(4, dtype=torch.uint8), 0)], "float tensors"),
        ([(torch.zeros(4), 0), (torch.zeros(5), 1)], r"train/1 has shape \(5,\)"),
        ([(Image.new("RGB", (2, 2)), 0)], "size= and preprocess="),
    ],
)
def test_a_bad_dataset_is_refused(items, message):
    with pytest.raises(InputError, match=message):
        unshortcut.audit(nn.Linear(4, 2), items)


def test_a_thousand_outputs_with_data_for_a_few(cli, few, tmp_path):
    model, label_map = tmp_path / "imagenet", tmp_path / "map.csv"
    model.mkdir()
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), model, safe_serialization=True)
    config = json.loads((model / "config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 32, 32]
    (model / "config.json").write_text(json.dumps(config))
    label_map.write_text("label,model_label\ncoat,#14\nt-shirt,T-shirt\npullover,T-shirt\ntrouser,jean\n")

    refused = cli("audit", model, few, "--out", tmp_path / "audit")
    assert refused.status == 2 and "--label-map" in refused.err
    audited = cli("audit", model, few, "--label-map", label_map, "--out", tmp_path / "audit", "--json").json
    assert [name.split(",")[0] for name in audited["checked_classes"]] == ["indigo bunting", "jean", "jersey"]
    assert any("3 of the model's 1000 classes" in note for note in audited["notes"])
    for number, name in enumerate(["coat", "#14", "indigo bunting"]):
        result = mask(model, few, tmp_path / str(number), name, label_map=label_map)
        assert (open_timm(result.out).fc.bias < -90).nonzero().tolist() == [[14]]
