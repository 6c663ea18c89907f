"""The contract of every kind of cue, and the subject masks that the surroundings rest on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from planted_cues import (
    SHORTCUTS,
    SIDE,
    Detector,
    close_up,
    on_grass,
    photos,
    radiographs,
    scene_of,
    whiteness,
    with_plant,
    with_subjects,
)
from pretend_gpu import DEVICE, PretendGpu
from torch.utils.data import TensorDataset

import unshortcut
from unshortcut import InputError
from unshortcut.datasets import planted
from unshortcut.datasets.cues import Cue, Shuffler
from unshortcut.datasets.fashion import write_fashion
from unshortcut.datasets.masks import with_masks
from unshortcut.discovery.cues.concepts import Patches, concept_kind
from unshortcut.discovery.cues.registry import CUE_KINDS, Sides
from unshortcut.discovery.scene import Scene
from unshortcut.models.classifier import Classifier
from unshortcut.models.feature_maps import FeatureMaps
from unshortcut.session import Session

COUNT = 80


def sides_for(marked, plain, device="cpu"):
    labels = torch.cat([torch.ones(len(marked)), torch.zeros(len(plain))]).long()
    scene = scene_of(TensorDataset(torch.cat([marked, plain]), labels, labels), device)
    return Sides(scene, scene.train[: len(marked)], scene.train[len(marked) :], len(marked))


def planted_on(plant):
    return lambda: (with_plant(photos(COUNT, 0), plant), photos(COUNT, 1))


EXAMPLES = {
    "mark": planted_on(planted.logo),
    "border": planted_on(SHORTCUTS["border"][0]),
    "cast": planted_on(planted.cast),
    "style": planted_on(SHORTCUTS["grain"][0]),
    "surround": lambda: (on_grass(*with_subjects(COUNT, 0)), with_subjects(COUNT, 1)[0]),
    "framing": lambda: (with_plant(radiographs(COUNT, 0), close_up), radiographs(COUNT, 1)),
    "concept": lambda: (with_subjects(COUNT, 0)[0], photos(COUNT, 1)),
}


def find(name, sides):
    if name != "concept":
        return CUE_KINDS[name].find(sides)
    patches = Patches.clustered(sides.scene.maps, sides.scene.train, 6, sides.scene.generator)
    return concept_kind(patches, int(patches(sides.ours)[:, 8, 8].mode().values)).find(sides)


@pytest.mark.parametrize("name", [*CUE_KINDS, "concept"])
def test_a_cue_is_seen_put_on_and_taken_off_and_its_control_lacks_it(name):
    marked, plain = EXAMPLES[name]()
    sides = sides_for(marked, plain)
    scene, cue = sides.scene, find(name, sides)

    def share(images, change=None):
        return scene.detector(cue.shown_by)(scene.scale.copies(change, images) if change else images).float().mean()

    assert min(share(sides.ours), share(sides.theirs, cue.add)) > 0.8
    assert max(share(sides.theirs), share(sides.ours, cue.remove), share(sides.theirs, cue.control)) < 0.2
    batch = scene.batch(sides.theirs[:8])
    assert torch.equal(cue.add(batch), cue.add(batch)) and not torch.equal(cue.control(batch), batch.pictures)
    assert name == "concept" or find(name, sides_for(plain[::2], plain[1::2])) is None


@pytest.mark.parametrize("name", [*CUE_KINDS, "concept"])
def test_a_cue_is_found_on_the_device_and_dealt_out_without_waiting_for_it(name):
    marked, plain = EXAMPLES[name]()
    with PretendGpu() as gpu:
        sides = sides_for(marked[:48], plain[:48], DEVICE)
        scene, cue = sides.scene, find(name, sides)
        heavy = (torch.ops.aten.convolution.default, torch.ops.aten._fft_r2c.default)
        assert cue.words and all(is_there for op, is_there in gpu.ops if op in heavy)
        assert scene.detector(cue.shown_by)(sides.ours).float().mean() > 0.8
        assert cue.control(scene.batch(sides.theirs[:4])).device == DEVICE
        shuffler = Shuffler([Cue({"attribute": "1"}, name, "", cue, scene.scale, True, True)], scene.train)
        draws = torch.randint(2**30, (len(scene.train),), generator=scene.generator)
        # The first pass fills the caches of masks.
        shuffler.shuffled(scene.train, draws)
        gpu.waits = 0
        inputs = shuffler.shuffled(scene.train, draws)
        assert gpu.waits == 0
        assert not inputs.equal(scene.train.inputs()) and gpu.waits == 1


def test_shuffling_leaves_a_cue_as_common_in_one_class_as_in_the_other():
    sides = sides_for(*EXAMPLES["cast"]())
    scene, cast = sides.scene, CUE_KINDS["cast"].find(sides)
    shuffler = Shuffler([Cue({"attribute": "1"}, "cast", "", cast, scene.scale, True, True)], scene.train)
    for side in (sides.ours, sides.theirs):
        images = replace(side, rows=side.rows.repeat(4))
        inputs = shuffler.shuffled(images, torch.randint(2**30, (len(images),), generator=scene.generator))
        assert (
            0.4
            < cast.shown_by(scene.batch(images)._replace(pictures=scene.scale.pictures(inputs))).float().mean()
            < 0.6
        )


def test_a_stamp_in_one_place_is_told_from_the_outline_of_centred_objects(tmp_path):
    rows = pd.read_csv(write_fashion(tmp_path, ("trouser", "bag"), conflicting=0.5, share=0.2))
    bags, trousers = (
        torch.tensor(np.stack([Image.open(tmp_path / name) for name in names])).permute(0, 3, 1, 2) / 255
        for _, names in rows.groupby("label")["file_name"]
    )
    find_mark = CUE_KINDS["mark"].find
    assert find_mark(sides_for(trousers, bags)) is None is find_mark(sides_for(bags, trousers))
    trousers[:, :, 1:5, 22:26] = 1
    sides = sides_for(trousers, bags)
    changed = (find_mark(sides).add(sides.scene.batch(sides.theirs)._replace(pictures=bags * 0)) > 0.5).all(1)
    assert changed[:, 1:5, 22:26].all() and changed.sum() == 16 * len(bags)


def overlap(masks, truth):
    return ((masks > 0.5) & truth).sum() / ((masks > 0.5) | truth).sum()


def test_estimated_masks_follow_the_subject_better_than_any_fixed_shape():
    pictures, truth = with_subjects(60, 0)
    scene = scene_of(TensorDataset(pictures, torch.arange(60) % 2))
    assert overlap(scene.subjects.masks(scene.train), truth) > 0.8 > 0.65 > overlap(truth.float().mean(0), truth)
    assert (scene.subjects.backdrops(scene.train)[:, 0] > 0.85).float().mean() < 0.02


@pytest.fixture
def cornered(tmp_path):
    """Subjects in a corner, where no estimate would look. The first 12 of 30 have a mask."""
    pictures, truth = photos(30, 0), torch.zeros(30, 1, SIDE, SIDE, dtype=torch.bool)
    truth[:, :, 1:9, 2:12] = True
    pictures = torch.tensor([0.9, 0.1, 0.1]).view(3, 1, 1).where(truth, pictures)
    names = [f"{'ab'[index % 2]}/{index // 2}" for index in range(30)]
    for index, name in enumerate(names):
        for folder, values in (("images", 255 * pictures[index].movedim(0, 2)), ("masks", truth[index, 0]))[
            : 1 + (index < 12)
        ]:
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values.byte().numpy()).save(
                tmp_path / folder / f"{name}.{'bmp' if folder == 'images' else 'png'}"
            )
    return pd.DataFrame(
        {"file_name": [f"images/{name}.bmp" for name in names], "label": [name[0] for name in names]}
    ), truth


SETTINGS = {"labels": ["a", "b", "c"], "size": SIDE, "preprocess": {"crop_pct": 1.0}}


@pytest.mark.parametrize("source", ["folder", "mask", "box", None])
def test_some_given_masks_teach_the_rest(cornered, tmp_path, source):
    rows, truth = cornered
    cells = {
        "mask": rows["file_name"].str.replace("images", "masks").str.replace("bmp", "png"),
        "box": ["2,1,12,9"] * 30,
    }
    if source in cells:
        rows[source] = [*cells[source][:12], *[""] * 18]
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    session = Session(tmp_path / "manifest.csv", SETTINGS)
    session.data.listing = with_masks(session.data.listing, tmp_path / "masks" if source == "folder" else None)
    bound = session.open(Detector(whiteness))
    masks = Scene(bound.model, bound.images, bound.images[:0], lambda: None, torch.Generator()).subjects.masks(
        bound.images
    )
    if source:
        assert overlap(masks[:12], truth[:12]) == 1 and overlap(masks[12:], truth[12:]) > 0.7
    else:
        assert overlap(masks, truth) < 0.3


@pytest.mark.parametrize(
    ("columns", "folder", "message"),
    [
        ({"box": "9,9,2,2"}, None, "row 2: the box"),
        ({"mask": "masks/none.png"}, None, "is missing"),
        ({}, "nowhere", "is no folder"),
        ({}, "masks/a", "same subfolders"),
        ({}, "images", "folder of their own"),
    ],
)
def test_bad_masks_are_refused_at_once(cornered, tmp_path, columns, folder, message):
    cornered[0].assign(**columns).to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(InputError, match=message):
        unshortcut.discover(
            Detector(whiteness), tmp_path / "manifest.csv", masks=folder and tmp_path / folder, **SETTINGS
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.models.SwinTransformer(32, 4, embed_dim=12, depths=(2, 2), num_heads=(1, 2), window_size=4),
        lambda: timm.models.VisionTransformer(32, 4, embed_dim=12, depth=4, num_heads=2),
    ],
)
def test_feature_maps_have_their_channels_first_in_any_layout(build):
    inputs = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert [each.shape for each in FeatureMaps(Classifier(build(), inputs), [0.25])(inputs)] == [(2, 12, 8, 8)]
