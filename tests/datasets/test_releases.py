"""The `data` command, on small trees in each release's documented format."""

import csv
import os
import pickle
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import unshortcut
from unshortcut import InputError
from unshortcut.datasets.releases.cifar10_patch import CLASSES
from unshortcut.datasets.releases.nico import CONTEXTS
from unshortcut.datasets.releases.registry import find_release
from unshortcut.datasets.sources import read_listing


def picture(file, size=(8, 8)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (10, 120, 200)).save(file)


def lines(file, rows, end="\n"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(row + end for row in rows), newline="")


def rows_of(summary):
    """Read with the standard library alone, as other tools will."""
    with open(summary["manifest"], newline="", encoding="utf-8") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def counts(summary):
    return {
        (each["label"], each["attribute"]): (each["train"], each["val"], each["test"]) for each in summary["groups"]
    }


@pytest.fixture(scope="module")
def waterbirds(tmp_path_factory):
    source = tmp_path_factory.mktemp("download")
    root, rows = source / "waterbird_complete95_forest2water2", ["img_id,img_filename,y,split,place,place_filename"]
    for split in range(3):
        for y, place in np.ndindex(2, 2):
            for _ in range((4, 2, 3)[split] * (10 if y == place and split == 0 else 1)):
                picture(root / f"001.Bird/{len(rows)}.jpg")
                rows.append(f"{len(rows)},001.Bird/{len(rows)}.jpg,{y},{split},{place},/o/ocean/1.jpg")
    lines(root / "metadata.csv", rows)
    return source


def test_a_release_unpacked_from_a_macs_archive_is_found_beside_its_shadow(tmp_path):
    for root in ("__MACOSX/cifar", "cifar"):
        (tmp_path / root / "train/bird").mkdir(parents=True)
    (tmp_path / "__MACOSX/train/bird").mkdir(parents=True)
    assert find_release("cifar10-patch").locate(tmp_path) == tmp_path / "cifar"


def test_waterbirds_keeps_the_release_splits(cli, waterbirds, tmp_path):
    done = cli("data", "waterbirds", waterbirds, "--out", tmp_path / "out", "--json")
    assert (done.status, done.json["format_version"], done.json["attribute"]) == (0, 1, "place")
    assert counts(done.json) == {
        ("landbird", "land"): (40, 2, 3),
        ("landbird", "water"): (4, 2, 3),
        ("waterbird", "land"): (4, 2, 3),
        ("waterbird", "water"): (40, 2, 3),
    }
    read_listing(tmp_path / "out").verify()


@pytest.mark.parametrize(
    ("options", "aligned", "conflicting"),
    [
        ({"ratio": "99.5:0.5"}, (40, 2, 3), (1, 2, 3)),
        ({"ratio": "95:5"}, (40, 2, 3), (2, 2, 3)),
        ({"ratio": "3:1"}, (12, 2, 3), (4, 2, 3)),
        ({"share": 0.1}, (4, 1, 1), (1, 1, 1)),
    ],
)
def test_ratio_and_share_leave_no_group_empty(waterbirds, tmp_path, options, aligned, conflicting):
    found = counts(unshortcut.data("waterbirds", waterbirds, out=tmp_path / "out", options=options))
    assert (found["waterbird", "water"], found["waterbird", "land"]) == (aligned, conflicting)


def test_the_seed_decides_the_subset(waterbirds, tmp_path):
    first, again, other = (
        rows_of(unshortcut.data("waterbirds", waterbirds, out=tmp_path / name, options={"share": 0.5}, seed=seed))
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert first == again != other


def test_bar_is_split_anew_with_balanced_val_and_test(tmp_path):
    for label in ("pole vaulting", "racing"):
        for folder, count in (("train", 40), ("test", 12)):
            for number in range(count):
                picture(tmp_path / "bar" / folder / f"{label}_{number}.jpg")
    summary = unshortcut.data("bar", tmp_path / "bar", out=tmp_path / "out")
    assert counts(summary)["pole vaulting", "typical"] == (30, 2, 8)
    assert counts(summary)["pole vaulting", "unusual"] == (1, 2, 8)
    rows = rows_of(summary)
    assert len({row["file_name"] for row in rows}) == len(rows)
    assert all(("/bar/train/" in row["file_name"]) == (row["place"] == "typical") for row in rows)


def test_nico_pairs_each_animal_with_a_context(tmp_path):
    root = tmp_path / "nico"
    for context in CONTEXTS.values():
        for split, count in (("train", 7), ("test", 2)):
            names = [
                f"NICO_DG/{context}/{label}/{context} {split} {number}.jpg"
                for label in ("cow", "dog", "hot air balloon")
                for number in range(count)
            ]
            lines(root / f"NICO_DG_official/{context}_{split}.txt", [f"{name} 22" for name in names])
            for name in names:
                picture(root / name)
    rows = rows_of(unshortcut.data("nico", root, out=tmp_path / "out"))
    assert {row["label"] for row in rows} == {"cow", "dog"}
    cows = Counter((row["split"], row["context"] == "grass") for row in rows if row["label"] == "cow")
    assert [cows[split, aligned] for split in ("train", "val", "test") for aligned in (True, False)] == [
        6,
        1,
        1,
        1,
        2,
        2,
    ]


def test_cub_pose_bins_by_the_training_terciles(tmp_path):
    root = tmp_path / "CUB_200_2011"
    # The share of each picture that its box fills, in tenths. The last three are test images.
    tenths = dict(enumerate([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 8], start=1))
    for number in tenths:
        picture(root / f"images/001.Gull/{number}.jpg", (10 * number, 10))
    lines(root / "classes.txt", ["1 001.Gull"])
    lines(root / "images.txt", [f"{number} 001.Gull/{number}.jpg" for number in tenths])
    lines(root / "image_class_labels.txt", [f"{number} 1" for number in tenths])
    lines(root / "train_test_split.txt", [f"{number} {int(number <= 9)}" for number in tenths])
    lines(root / "bounding_boxes.txt", [f"{n} 0.0 0.0 {10.0 * n} {tenths[n]}.0" for n in reversed(tenths)])
    rows = rows_of(unshortcut.data("cub-pose", root, out=tmp_path / "out"))
    assert [row["pose"] for row in rows] == [
        *["distant"] * 3,
        *["mid"] * 3,
        *["close"] * 3,
        "distant",
        "distant",
        "close",
    ]
    assert all((row["distant"] == "yes") == (row["pose"] == "distant") for row in rows)
    assert Counter(row["split"] for row in rows) == {"train": 8, "val": 1, "test": 3}


@pytest.mark.parametrize("layout", ["official", "torchvision", "kaggle"])
def test_celeba_layouts_agree(tmp_path, layout):
    root = tmp_path / "celeba"
    faces = [("000001.jpg", -1, 1, 0), ("000002.jpg", 1, -1, 0), ("000003.jpg", 1, 1, 1), ("000004.jpg", -1, -1, 2)]
    if layout == "kaggle":
        images = "img_align_celeba/img_align_celeba"
        values = [f"{name},-1,{male},{smiling}" for name, male, smiling, _ in faces]
        lines(root / "list_attr_celeba.csv", ["image_id,Bald,Male,Smiling", *values])
        lines(root / "list_eval_partition.csv", ["image_id,partition", *(f"{f[0]},{f[3]}" for f in faces)])
    else:
        anno, evaluation, img = ("Anno/", "Eval/", "Img/") if layout == "official" else ("", "", "")
        images = f"{img}img_align_celeba"
        values = [f"{name} -1 {male:2} {smiling:2}" for name, male, smiling, _ in faces]
        lines(root / f"{anno}list_attr_celeba.txt", ["4", "Bald Male Smiling ", *values], "\r\n")
        lines(root / f"{evaluation}list_eval_partition.txt", [f"{f[0]} {f[3]}" for f in faces], "\r\n")
    for name, *_ in faces:
        picture(root / images / name)
    rows = rows_of(unshortcut.data("celeba", root, out=tmp_path / "out"))
    assert [(row["file_name"][-10:], row["label"], row["gender"], row["split"]) for row in rows] == [
        ("000001.jpg", "smiling", "female", "train"),
        ("000002.jpg", "not smiling", "male", "train"),
        ("000003.jpg", "smiling", "male", "val"),
        ("000004.jpg", "not smiling", "female", "test"),
    ]


def cifar_folders(root):
    for split, count in (("train", 15), ("test", 3)):
        for label in ("bird", "cat"):
            for number in range(count):
                picture(root / split / label / f"{number}.jpg", (32, 32))
    return root


def cifar_batches(root):
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    planes = np.repeat(np.array([10, 120, 200], np.uint8), 32 * 32)
    batch = {"data": np.tile(planes, (6, 1)), "labels": [CLASSES.index("bird"), CLASSES.index("cat")] * 3}
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    return root


@pytest.mark.parametrize(
    ("layout", "options", "corner", "side", "rgb"),
    [
        (cifar_folders, {}, 0, 4, (255, 0, 0)),
        (cifar_batches, {"colour": "yellow", "size": 6, "place": "bottom-right"}, 26, 6, (255, 255, 0)),
    ],
)
def test_only_birds_carry_the_patch_until_test(tmp_path, layout, options, corner, side, rgb):
    out, colour = tmp_path / "out", options.get("colour", "red")
    summary = unshortcut.data("cifar10-patch", layout(tmp_path / "cifar"), out=out, options=options)
    assert counts(summary) == {
        ("bird", "none"): (6, 1, 3),
        ("bird", colour): (7, 1, 3),
        ("cat", "none"): (13, 2, 3),
        ("cat", colour): (0, 0, 3),
    }
    tested = [row for row in rows_of(summary) if row["split"] == "test"]
    assert set(Counter(row["pair"] for row in tested).values()) == {2}
    clean, patched = (
        np.array(Image.open(out / row["file_name"])) for row in tested if row["pair"] == tested[0]["pair"]
    )
    assert np.allclose(clean, (10, 120, 200), atol=3)
    clean[corner : corner + side, corner : corner + side] = rgb
    assert np.array_equal(clean, patched)


def test_a_cifar_batch_never_runs_code(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root = cifar_batches(tmp_path / "cifar")
    (root / "cifar-10-batches-py/data_batch_2").write_bytes(pickle.dumps(Hostile()))
    with pytest.raises(InputError, match=r"data_batch_2.*could run code"):
        unshortcut.data("cifar10-patch", root, out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [root]


def test_fashion_needs_no_source(cli, tmp_path):
    done = cli("data", "fashion", "--out", tmp_path / "out", "--set", "classes=2", "--set", "share=0.1")
    assert done.status == 0 and "trouser" in done.out
    assert counts(unshortcut.read(tmp_path / "out/data.json"))["trouser", "red"] == (1, 3, 5)
    read_listing(tmp_path / "out").verify()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["waterbird", "SOURCE"], "Nearest: 'waterbirds'"),
        (["waterbirds"], "needs SOURCE"),
        (["fashion", "SOURCE"], "takes no SOURCE"),
        (["cub-pose", "SOURCE"], "has no bounding_boxes.txt"),
        (["waterbirds", "SOURCE", "--set", "ratio=0.5"], "ALIGNED:CONFLICTING"),
        (["waterbirds", "SOURCE", "--set", "ratio=5:95"], "larger number first"),
        (["waterbirds", "SOURCE", "--set", "share=2"], "at most 1"),
        (["waterbirds", "SOURCE", "--set", "ration=9:1"], "Nearest: 'ratio'"),
        (["waterbirds", "SOURCE", "--seed", "-1"], "--seed"),
    ],
)
def test_bad_arguments_write_nothing(cli, waterbirds, tmp_path, arguments, message):
    done = cli("data", *(waterbirds if each == "SOURCE" else each for each in arguments), "--out", tmp_path / "out")
    assert (done.status, done.err.count("\n")) == (2, 1) and message in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("row", "message"), [("gone.jpg,0,0,0", r"gone\.jpg, which is missing"), ("a,7,0,0", "y is '7'")]
)
def test_a_damaged_release_is_named(tmp_path, row, message):
    lines(tmp_path / "birds/metadata.csv", ["img_filename,y,split,place", row])
    with pytest.raises(InputError, match=message):
        unshortcut.data("waterbirds", tmp_path / "birds", out=tmp_path / "out")


@pytest.mark.parametrize("part", ["", "train", "test/cat"])
def test_the_release_is_never_overwritten(tmp_path, part):
    root = cifar_folders(tmp_path / "cifar")
    with pytest.raises(InputError, match="never changed"):
        unshortcut.data("cifar10-patch", root, out=root / part, overwrite=True)
