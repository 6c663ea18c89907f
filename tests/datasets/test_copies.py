"""Copies are found as people make them, look-alikes are left alone, and a removed picture is known again."""

from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from drawings import at_the_camera, captioned, photo, recompressed
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from tiny import as_images
from torch.utils.data import TensorDataset

from unshortcut.datasets.copies import (
    Fingerprints,
    Gallery,
    find_copies,
    find_duplicates,
    one_way_hashes,
    origin_of,
    recognise,
    same_origin,
    search,
)
from unshortcut.datasets.fashion import write_fashion


def form(person, fields=3):
    page = Image.new("RGB", (300, 400), "white")
    pen, random = ImageDraw.Draw(page), np.random.default_rng(person)
    pen.rectangle((30, 20, 190, 60), fill="#3c3c3c")
    for field, (left, top) in enumerate([(30, 100), (90, 180), (50, 290)]):
        pen.rectangle((left, top, left + 170, top + 28), outline="black", width=2)
        words = "".join(random.choice(list("abcdefgh0123456789"), 12)) if field < fields else "the same"
        pen.text((left + 6, top + 6), words, "black", font_size=14)
    return page


EDITS = {
    "re-encoded": recompressed,
    "halved": lambda picture: picture.reduce(2),
    "enlarged": lambda picture: picture.resize((200, 150)),
    "mirrored": ImageOps.mirror,
    "turned": lambda picture: picture.rotate(90, expand=True),
    "brightened": lambda picture: ImageEnhance.Brightness(picture).enhance(1.4),
    "grey": ImageOps.grayscale,
    "cropped": lambda picture: picture.crop((25, 5, 115, 72)),
    "squared": lambda picture: picture.crop((10, 0, 100, 90)),
    "framed": lambda picture: ImageOps.expand(picture, 10, "white"),
    "tilted": lambda picture: picture.rotate(7, Image.Resampling.BICUBIC),
    "several": lambda picture: recompressed(ImageOps.mirror(picture.crop((6, 9, 110, 88))).resize((80, 60)), 75),
}
SAME_VIEW = list(EDITS)[:7]


@pytest.fixture
def gallery(tmp_path):
    def stored(pictures):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for index, picture in enumerate(pictures):
            picture.save(folder / f"{index:03}.png")
        return Gallery.of_files(sorted(map(str, folder.iterdir())))

    return stored


def verdicts(first, second):
    return [(match.first, match.second, match.sure) for match in find_copies(first, second)]


def test_each_kind_of_copy_is_sure_in_both_directions_and_other_photos_do_not_match(gallery):
    original, others = gallery([photo(0)]), list(map(photo, range(1, 30)))
    data = gallery([*(edit(photo(0)) for edit in EDITS.values()), *others])
    assert verdicts(original, data) == [(0, index, True) for index in range(len(EDITS))]
    assert verdicts(data, original) == [(index, 0, True) for index in range(len(EDITS))]


PADDINGS = {
    "black": lambda picture: ImageOps.pad(picture, (160, 160)),
    "white, below": lambda picture: ImageOps.pad(picture, (128, 128), color="white", centering=(0, 0)),
    "grey, at the sides": lambda picture: ImageOps.pad(picture, (400, 90), color=(60, 60, 60)),
    "a wide frame": lambda picture: ImageOps.expand(picture, 70, "yellow"),
    "reflected": lambda picture: Image.fromarray(np.pad(picture, ((35, 35), (0, 0), (0, 0)), "reflect")),
}


def test_padded_photos_are_sure_copies_of_the_original_and_of_each_other(gallery):
    wide, others = photo(0, (160, 90)), [photo(seed, (160, 90)) for seed in range(1, 4)]
    data = gallery(recompressed(pad(each), 90) for each in (wide, *others) for pad in PADDINGS.values())
    count = len(PADDINGS)
    assert verdicts(gallery([wide]), data) == [(0, index, True) for index in range(count)]
    assert verdicts(data, gallery([wide])) == [(index, 0, True) for index in range(count)]
    assert verdicts(data[[0]], data) == [(0, index, True) for index in range(count)]


def test_writing_in_the_padding_is_not_cut_off_unseen(gallery):
    cards = [ImageOps.expand(photo(0, (300, 300)), 100, "white") for _ in range(2)]
    for card, name in zip(cards, ("A. Smith", "Jo Brown"), strict=True):
        ImageDraw.Draw(card).text((120, 401), name, "black", font_size=12)
    assert (0, 0, True) not in verdicts(gallery(cards[:1]), gallery(cards[1:]))


def test_the_index_finds_each_kind_of_copy_in_both_directions_and_reads_few_thumbnails(gallery, monkeypatch):
    edits = [*(EDITS[name] for name in ("turned", "cropped", "tilted", "several")), *PADDINGS.values()]
    edits.append(lambda picture: picture.crop((45, 32, 120, 90)))
    originals = gallery(photo(seed) for seed in range(len(edits)))
    copies = gallery(edit(photo(seed)) for seed, edit in enumerate(edits))
    coarse = torch.rand(1200, 1, 10, 10, generator=torch.Generator().manual_seed(0))
    others = (255 * F.interpolate(coarse, 32, mode="bilinear")).byte().numpy().tobytes()
    unrelated, read = [f"{number:064x}" for number in range(1200)], []
    monkeypatch.setattr(search, "_LEAST_LISTED", 0)
    for named, data in ((originals, copies), (copies, originals)):
        data.fingerprints.add(unrelated, [others])
        rows, thumbnails = data.fingerprints.rows_of(hashes := [*data.hashes, *unrelated]), data.fingerprints.thumbnails
        monkeypatch.setattr(data.fingerprints, "thumbnails", lambda at, f=thumbnails: read.append(len(at)) or f(at))
        large = replace(data, names=[*data.names, *unrelated], hashes=hashes, rows=rows)
        large = replace(large, original=lambda name, data=data: data.original(name) if name in data.names else None)
        assert verdicts(named, large) == [(index, index, True) for index in range(len(edits))]
        read.clear()
        assert verdicts(named[[1]], large) == [(0, 1, True)] and sum(read) < len(large) / 3


def exported(gallery, versions):
    """Pictures under Roboflow's names, from pairs of a stem and a picture."""
    stems, pictures = zip(*versions, strict=True)
    files, names = gallery(pictures), [f"{stem}_jpg.rf.{index:032x}.jpg" for index, stem in enumerate(stems)]
    return replace(files, names=names, original=lambda name: files.original(files.names[names.index(name)]))


def tilted(picture):
    return [picture.rotate(angle, Image.Resampling.BILINEAR).filter(ImageFilter.BoxBlur(1)) for angle in (-14, 12, 25)]


def test_versions_of_one_photo_are_sure_copies_and_only_by_their_names(gallery):
    versions = [(f"p{seed}", each) for seed in range(3) for each in tilted(photo(seed, (96, 96)))]
    data, unnamed = exported(gallery, versions), gallery(each for _, each in versions)
    assert [(each.second, each.sure, each.by_origin) for each in find_copies(data[[0]], data)] == [
        (0, True, False),
        (1, True, True),
        (2, True, True),
    ]
    assert [each.second for each in find_duplicates(data[[0]], data[list(range(1, 9))])] == [0, 1]
    assert verdicts(unnamed[[0]], unnamed) == [(0, 0, True)]


@pytest.mark.parametrize("scene", [photo, lambda person: at_the_camera(person).reduce(2)])
@pytest.mark.parametrize("is_tilted", [False, True])
def test_other_photos_under_the_same_stem_are_never_sure(gallery, scene, is_tilted):
    shared = [each for seed in (1, 2) for each in (tilted(scene(seed)) if is_tilted else [scene(seed)])]
    others = [(f"p{seed}", each) for seed in range(3, 6) for each in tilted(photo(seed))]
    data = exported(gallery, [*(("image", each) for each in shared), *others])
    theirs = [each for each in verdicts(data[[0]], data) if each[1] >= len(shared) // 2]
    assert theirs == [(0, index, False) for index in range(len(shared) // 2, len(shared))]


def test_a_stem_that_most_files_share_raises_doubt_only_with_the_picture(gallery):
    pictures = [*tilted(photo(0, (64, 64))), *(photo(seed, (32, 32)) for seed in range(1, 70))]
    data = exported(gallery, [("image", each) for each in pictures])
    assert verdicts(data[[0]], data) == [(0, 0, True), (0, 1, False), (0, 2, False)]


def test_rows_of_one_pair_are_doubtful_copies(gallery):
    data = gallery(map(photo, range(5)))
    data = replace(data, pairs=dict(zip(data.names, ["a", "", "a", "", "b"], strict=True)))
    assert verdicts(data[[0, 1]], data) == [(0, 0, True), (0, 2, False), (1, 1, True)]


@pytest.mark.parametrize(
    ("name", "origin"),
    [
        (f"train/cat/IMG_1_JPG.rf.{'0a' * 16}.jpg", "img_1"),
        (f"IMG_1_jpg.rf.{'0a' * 16}_jpg.rf.{'1b' * 16}.jpg", "img_1"),
        (f"C:\\data\\my-cat-2-_png.rf.{'0a' * 16}.jpg", "my-cat-2"),
        ("cat_original_IMG_1.jpg_123e4567-e89b-42d3-a456-426614174000.jpg", "img_1"),
        ("IMG_1_aug_3.png", "img_1"),
        ("IMG_1.jpg", None),
        ("surf.rf.jpg", None),
        ("12_aug_2021.jpg", None),
        ("cam-2021-aug-12.jpg", None),
    ],
)
def test_a_name_states_an_origin(name, origin):
    assert origin_of(name) == origin


def test_an_original_goes_with_its_versions_and_not_with_its_namesakes():
    names = ["a/my cat (2).png", "b/my cat (2).png", f"my-cat-2-_png.rf.{'0a' * 16}.jpg", "other.png"]
    assert same_origin(names, names) == {0: [2], 1: [2], 2: [0, 1, 2]}


def test_any_number_of_copies_is_found(gallery):
    copies = [photo(0).resize((110 - index, 80)) for index in range(50)]
    assert verdicts(gallery([photo(0)]), gallery([*copies, photo(1)])) == [(0, index, True) for index in range(50)]


def test_a_photo_with_a_caption_is_doubtful_and_one_in_other_colours_is_no_copy(gallery):
    grey = photo(0).convert("L")
    red, blue = (ImageOps.colorize(grey, "black", colour) for colour in ("red", "blue"))
    assert verdicts(gallery([photo(0)]), gallery([captioned(photo(0))])) == [(0, 0, False)]
    assert verdicts(gallery([red]), gallery([blue, recompressed(red, 90)])) == [(0, 1, True)]


@pytest.mark.parametrize("fields", [3, 1])
def test_forms_on_one_template_are_no_copies(gallery, fields):
    mine = form(0, fields)
    data = gallery([recompressed(mine, 60), mine.resize((240, 320)), form(1, fields), form(2, fields)])
    assert verdicts(gallery([mine]), data) == [(0, 0, True), (0, 1, True)]
    assert find_duplicates(gallery([form(3, fields)]), data) == []


@pytest.mark.parametrize("side", [32, 96])
def test_two_shots_of_one_object_are_no_copies(gallery, side):
    scene = np.full((side, side, 3), 50.0)
    scene[side // 4 : side // 2, side // 3 : -side // 4] = 220
    noises = np.random.default_rng(0).normal(0, 10, (4, *scene.shape))
    shots = [Image.fromarray((scene + noise).clip(0, 255).astype("uint8")) for noise in noises]
    assert verdicts(gallery(shots[:1]), gallery([recompressed(shots[0], 85), *shots[1:]])) == [(0, 0, True)]


@pytest.fixture(scope="module")
def clothes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clothes")
    write_fashion(folder, ("trouser", "ankle boot"))
    return Gallery.of_files(sorted(map(str, (folder / "images").iterdir())))


def test_look_alike_clothes_are_no_copies(clothes):
    chosen = list(range(0, 800, 40))
    assert verdicts(clothes[chosen], clothes) == [(place, index, True) for place, index in enumerate(chosen)]
    assert find_duplicates(clothes[list(range(0, 800, 2))], clothes[list(range(1, 800, 2))]) == []


@pytest.mark.parametrize(("side", "quality"), [(28, 80), (28, None), (64, 80), (21, None)])
def test_re_encoded_and_resized_clothes_are_found(clothes, gallery, side, quality):
    chosen = list(range(400, 800, 20))
    resized = (clothes.picture(index, 28).resize((side, side)).convert("RGBA") for index in chosen)
    copies = gallery(recompressed(each.convert("RGB"), quality) if quality else each for each in resized)
    assert verdicts(copies, clothes) == [(place, index, True) for place, index in enumerate(chosen)]
    assert [match.second for match in find_duplicates(copies, clothes)] == chosen


@pytest.mark.parametrize("noise", [0, 25])
def test_flat_colours_match_only_themselves(gallery, noise):
    random = np.random.default_rng(0)
    colours = (random.normal((40, 40, 180 + index), noise, (32, 32, 3)).clip(0, 255) for index in range(20))
    flat = gallery(Image.fromarray(each.astype("uint8")) for each in colours)
    assert verdicts(flat[[0, 1]], flat) == [(0, 0, True), (1, 1, True)]


@pytest.mark.parametrize(("shape", "expected"), [((12,), [(0, 3, True)]), ((3, 16, 16), [(0, 3, True), (1, 5, False)])])
def test_tensors_are_compared_too(shape, expected):
    inputs = torch.randn(40, *shape, generator=torch.Generator().manual_seed(0))
    inputs[30], inputs[31] = inputs[3], inputs[5] + 0.01 * inputs[6]
    images, prints = as_images(TensorDataset(inputs, torch.zeros(40, dtype=torch.long))), Fingerprints()
    assert [match[:3] for match in find_copies(prints.of(images[30:]), prints.of(images[:30]))] == expected


def test_images_known_by_their_fingerprints_alone_are_doubtful_copies(gallery):
    pictures = [*(edit(photo(0)).convert("RGB") for edit in EDITS.values()), photo(0), *map(photo, range(1, 30))]
    images, first, later = as_images([(each, 0) for each in pictures]), Fingerprints(), Fingerprints()
    hashes = first.of(images).hashes
    later.load(first.saved(hashes))
    stored = later.stored([*hashes, "0" * 64])
    assert stored.names == hashes
    expected = [(0, index, False) for index in range(len(EDITS))]
    assert verdicts(first.of(images[[len(EDITS)]]), stored) == [*expected, (0, len(EDITS), True)]


def known(images, hashes):
    return [(match.second, match.sure) for match in recognise(images, hashes)]


def test_a_one_way_hash_knows_re_encoded_copies_and_no_other_photo(gallery):
    others = list(map(photo, range(1, 30)))
    hashes = one_way_hashes([gallery([photo(0)])], gallery(others))
    later = gallery([*(EDITS[name](photo(0)) for name in SAME_VIEW), *others])
    assert known(later, hashes) == [(index, True) for index in range(len(SAME_VIEW))]


@pytest.mark.parametrize(("scene", "is_sure"), [(at_the_camera, True), (lambda person: form(person, 1), False)])
def test_a_one_way_hash_is_not_sure_of_another_person_on_the_same_backdrop(gallery, scene, is_sure):
    mine, later = gallery([scene(1)]), gallery([recompressed(scene(1), 70), scene(2), scene(3)])
    assert known(later, one_way_hashes([mine], gallery([photo(1)]))) == [(0, is_sure), (1, False), (2, False)]
    # Once the backdrop is known to be common, it raises no doubt.
    assert known(later, one_way_hashes([mine], gallery([scene(4)]))) == [(0, is_sure)]
    assert one_way_hashes([mine], later) == []


def test_the_regions_of_a_one_way_hash_show_nothing_without_the_picture(gallery):
    hashes = one_way_hashes([gallery([photo(0), recompressed(photo(0), 95)])], gallery([]))
    first, second = (np.frombuffer(b64decode(each.split(":")[5]), np.int8) for each in hashes)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15 and first.std() > 65


def test_a_released_one_way_hash_still_raises_a_doubt(gallery):
    released = "1:11084486980b7e11027a260030902d1e17a380436008448830:4df2a079ce270e7e:464efc7c8cccce17b300eaececcbf573"
    assert known(gallery([photo(1), ImageOps.mirror(recompressed(photo(0)))]), [released]) == [(1, False)]
