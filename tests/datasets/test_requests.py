"""A request means what the user meant: every list, every file, every spelling, and nobody else's photo."""

import hashlib
import shutil
import zipfile

import pandas as pd
import pytest
import torch
from drawings import captioned, photo, recompressed
from PIL import ImageOps
from safetensors.numpy import load, save
from tiny import as_images

from unshortcut import InputError
from unshortcut.caveats import Notes
from unshortcut.datasets.copies import Fingerprints, fingerprints, hashes_of
from unshortcut.datasets.copies.fingerprints import FINGERPRINTS_FILE
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.filters import matching, parse_filter
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames
from unshortcut.datasets.named_images import name_images
from unshortcut.datasets.sources import read_listing
from unshortcut.records.store import StoredFile


def rows_of(data):
    return Images.bind(Decoder(read_listing(data), None, torch.device("cpu")), ClassNames(["a", "b"]))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """data/0.png to data/7.png are different photos. 8 is 7 re-encoded, and 9 is 6 with a caption."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir(), (tmp_path / "request").mkdir()
    for index, picture in enumerate([*map(photo, range(8)), recompressed(photo(7)), captioned(photo(6))]):
        picture.save(f"data/{index}.png")
    table = pd.DataFrame({"file_name": [f"{index}.png" for index in range(10)], "label": ["a", "b"] * 5})
    table.assign(owner=["acme", "Acme", "ACME", *["other"] * 7]).to_csv("data/manifest.csv", index=False)
    return rows_of("data/manifest.csv")


def named(data, names=None, text=None, **options):
    return name_images(data, names, [text] if text else [], Notes(), **options).rows.rows.tolist()


def written(file, text):
    file.write_text(text)
    return file


def test_lists_folders_paths_and_a_filter_add_up(data, tmp_path):
    shutil.copy("data/3.png", "request/theirs.png")
    lists = [written(tmp_path / "a.txt", "0.png\n"), written(tmp_path / "b", "data/1.png\n")]
    assert named(data, [*lists, "request", "data/5.png"]) == [0, 1, 3, 5]
    assert named(data, "request", "owner=acme") == [0, 1, 2, 3]
    with pytest.raises(InputError, match=r"c\.txt does not exist"):
        named(data, [*lists, "c.txt"])


@pytest.mark.parametrize("head", ["filename,why", "Erasure requests\n\nFile Name,why", "sep=,\nfile_name,why"])
def test_a_spreadsheets_list_is_read(data, tmp_path, head):
    assert named(data, written(tmp_path / "list.csv", f"{head}\n1.png,asked\n4.png,asked\n")) == [1, 4]


def test_a_name_that_fits_two_photos_means_the_one_beside_its_list_or_is_refused(data, tmp_path):
    names = written(tmp_path / "request/list.txt", "0.png\n1.png\n")
    assert named(data, names) == [0, 1]
    shutil.copy("data/0.png", "request/0.png")
    assert named(data, names) == [0, 1]
    shutil.copy("data/4.png", "request/0.png")
    with pytest.raises(InputError, match=r"0\.png fits both"):
        named(data, names)
    shutil.copy("data/5.png", "request/1.png")
    assert named(data, names) == [4, 5]


def test_no_file_of_a_folder_is_passed_over_in_silence(data, tmp_path):
    for index, name in enumerate(["a.png", "b", "c.png.download"]):
        shutil.copy(f"data/{index}.png", f"request/{name}")
    written(tmp_path / "request/letter.txt", "Please delete these.")
    assert name_images(data, "request", [], notes := Notes()).rows.rows.tolist() == [0, 1, 2]
    assert any("letter.txt" in note for note in notes)
    (tmp_path / "request/d.raw").write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=r"d\.raw"):
        named(data, "request")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("owner=acme", [0, 1]), ('owner="Acme"', [1]), ("site=1", [0, 2]), ("label=a", [0]), ("label=CAT", [2])],
)
def test_a_filter_takes_other_spellings_of_its_value(text, expected):
    table = pd.DataFrame({"owner": ["acme", "Acme", "acme2"], "site": ["1.0", "10", "1"], "label": ["a", "A", "cat"]})
    assert matching(table, parse_filter(text)).nonzero()[0].tolist() == expected


def test_a_doubtful_copy_stays_doubtful_until_it_is_settled(data):
    def outcome(names, spared=()):
        found = name_images(data, names, [], Notes(), spared=hashes_of(data[list(spared)]))
        return found.rows.rows.tolist(), [match["verdict"] for match in found.matches], bool(found.doubtful)

    assert outcome("data/7.png") == ([7, 8], ["copy"], False)
    assert outcome("data/6.png") == ([6], ["doubtful"], True)
    assert outcome(["data/6.png", "data/9.png"]) == ([6, 9], [], False)
    assert outcome("data/6.png", spared=[9]) == ([6], ["not-a-copy"], False)
    assert outcome("data/7.png", spared=[8]) == ([7], ["not-a-copy"], False)
    captioned(photo(2)).save("request/mine.png")
    with pytest.raises(InputError, match=r"no sure copy.*2\.png"):
        named(data, "request")
    assert named(data, ["request", "data/2.png"]) == [2]


def test_images_that_were_removed_and_then_deleted_may_be_named_again(data, tmp_path):
    removed = {str(tmp_path / f"data/{index}.png"): each for index, each in enumerate(hashes_of(data[:2]))}
    (tmp_path / "data/0.png").unlink(), (tmp_path / "data/1.png").rename("request/kept.png")
    request = [written(tmp_path / "list.txt", "0.png\n2.png\n"), "request"]
    found = name_images(data[2:], request, [], Notes(), removed=removed)
    assert found.rows.rows.tolist() == [2] and set(removed.values()) < set(found.hashes)
    with pytest.raises(InputError, match=r"matches 0\.png"):
        named(data[2:], request)


def test_an_archives_rows_are_named_by_their_paths_in_it_and_keep_their_files_hashes(data, tmp_path):
    with zipfile.ZipFile("pets.zip", "w") as archive:
        for index in range(4):
            archive.write(f"data/{index}.png", f"train/{'ab'[index // 2]}/{index}.png")
    found = name_images(rows_of("pets.zip"), ["train/a/1.png"], [], Notes())
    assert found.hashes == [hashlib.sha256((tmp_path / "data/1.png").read_bytes()).hexdigest()]


def test_stored_fingerprints_spare_decoding_and_lack_the_removed_images(data, monkeypatch):
    first, second, decoded = Fingerprints(), Fingerprints(), []
    expected = first.of(data).thumbnails
    second.load(first.saved(hashes_of(data[1:])))
    thumbnail = fingerprints._thumbnail
    monkeypatch.setattr(fingerprints, "_thumbnail", lambda name, item: decoded.append(name) or thumbnail(name, item))
    assert torch.equal(second.of(data).thumbnails, expected)
    assert decoded == [data.table["file_name"].iloc[0]]


def test_a_removed_image_leaves_nothing_in_the_copy_index_and_a_store_without_one_gets_it():
    pictures = [ImageOps.expand(photo(seed), 20 * (seed % 2), "white") for seed in range(6)]
    images = as_images([(each, 0) for each in pictures])

    def saved(seen, files=None):
        prints = Fingerprints()
        prints.load(files or {})
        prints.of(seen)
        return prints.saved(hashes_of(images[2:]))

    def contents(files):
        return {name: file.read() for name, file in files.items()}

    whole = Fingerprints()
    files, never_seen = whole.saved(whole.of(images).hashes), contents(saved(images[2:]))
    assert whole.is_padded.tolist() == [False, True] * 3 and len(never_seen) == 2 and never_seen != contents(files)
    assert contents(saved(images[:0], files)) == never_seen
    # As the release before wrote it.
    released = {FINGERPRINTS_FILE: StoredFile.of([save(load(files[FINGERPRINTS_FILE].read()))])}
    assert contents(saved(images[:0], released)) == never_seen
