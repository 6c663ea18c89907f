"""Copies are found through renaming, re-encoding and resizing, and look-alikes are left alone."""

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import as_images
from torch.utils.data import TensorDataset

from unshortcut.datasets.copies import find_copies, match, prints_of_files
from unshortcut.datasets.fashion import write_fashion


def pairs(first, second):
    return [tuple(copy) for copy in match(prints_of_files(first), prints_of_files(second))]


@pytest.fixture(scope="module")
def clothes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clothes")
    write_fashion(folder, ("trouser", "ankle boot"))
    return sorted((folder / "images").iterdir())


def test_look_alike_trousers_are_not_copies(clothes):
    assert pairs(clothes, clothes) == [(index, index, True) for index in range(800)]


@pytest.mark.parametrize(("side", "suffix"), [(28, "jpg"), (28, "bmp"), (64, "jpg"), (21, "png")])
def test_re_encoded_and_resized_copies_are_found(clothes, tmp_path, side, suffix):
    chosen = range(400, 800, 20)
    copies = [tmp_path / f"{index}.{suffix}" for index in chosen]
    for index, copy in zip(chosen, copies, strict=True):
        Image.open(clothes[index]).resize((side, side)).save(copy, quality=80)
    assert pairs(copies, clothes) == [(place, index, False) for place, index in enumerate(chosen)]


@pytest.mark.parametrize("noise", [0, 25])
def test_flat_colours_match_only_themselves(tmp_path, noise):
    files, random = [tmp_path / f"{index}.png" for index in range(20)], np.random.default_rng(0)
    for index, file in enumerate(files):
        colour = random.normal((40, 40, 180 + index), noise, (32, 32, 3))
        Image.fromarray(colour.clip(0, 255).astype("uint8")).save(file)
    assert pairs(files[:3], files) == [(index, index, True) for index in range(3)]


@pytest.mark.parametrize(("shape", "expected"), [((12,), [(0, 3, True)]), ((3, 16, 16), [(0, 3, True), (1, 5, False)])])
def test_tensors_are_compared_too(shape, expected):
    inputs = torch.randn(40, *shape, generator=torch.Generator().manual_seed(0))
    inputs[30], inputs[31] = inputs[3], inputs[5] + 0.01 * inputs[6]
    images = as_images(TensorDataset(inputs, torch.zeros(40, dtype=torch.long)))
    assert [tuple(copy) for copy in find_copies(images[30:], images[:30])] == expected
    assert find_copies(images[:30], images[:30]) == []
