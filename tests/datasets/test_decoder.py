"""Images reach the model the same from workers, from the spill and from the file, and each is decoded once."""

import os
import random
import shutil
import struct
import tempfile
import time
import zlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from tiny import as_images

from unshortcut import InputError, progress
from unshortcut.caveats import Notes
from unshortcut.datasets import cache, decoder, pictures
from unshortcut.datasets.decoder import Decoder, Decoding
from unshortcut.datasets.images import Images, Prefetched
from unshortcut.datasets.labels import ClassNames
from unshortcut.datasets.sources import read_listing
from unshortcut.datasets.workers import in_workers, worker_count
from unshortcut.preprocessing import Preprocessing
from unshortcut.records import Record
from unshortcut.records.upgrade import upgraded

CPU, RELEASED = torch.device("cpu"), Record.from_json(upgraded({"job": "train"})).decoding
AS_STORED = Preprocessing((3, 16, 16), (0.0,) * 3, (1.0,) * 3, 1.0)
forks = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Workers are forked on Linux alone.")


@pytest.fixture
def workers(monkeypatch):
    """Two workers take over after the first batch."""
    monkeypatch.setattr(decoder, "worker_count", lambda _: 2)
    monkeypatch.setattr("unshortcut.datasets.readers.items.worker_count", lambda _: 0)
    monkeypatch.setattr("unshortcut.datasets.workers.START_SECONDS", 0)


def smooth(seed, size=(24, 20)):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def in_folder(root, given, suffix=".png", decoding=None, notes=None):
    (root / "a").mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(given):
        picture.save(root / "a" / f"{number:03}{suffix}")
    return Images.bind(Decoder(read_listing(root), AS_STORED, CPU, decoding or Decoding(), notes), ClassNames(["a"]))


def one_pass(images):
    return torch.cat([chunk.inputs() for chunk in images.chunks(4)])


class Logged:
    """A Dataset with a random transform, which writes down which process loads which item."""

    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 16

    def __getitem__(self, index):
        with self.log.open("a") as log:
            print(index, os.getpid(), file=log)
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()]), 0

    def images(self):
        images = as_images(self)
        self.log.write_text("")
        return images

    def loads(self):
        return [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()]


@forks
def test_workers_decode_each_image_once_and_to_the_same_values(tmp_path, workers):
    dataset = Logged(tmp_path / "log")
    expected, images = dataset.images().inputs(), dataset.images()
    state = torch.get_rng_state()
    assert torch.equal(one_pass(images), expected) and torch.equal(one_pass(images), expected)
    assert sorted(index for index, _ in dataset.loads()) == list(range(16))
    by_process = Counter(process for _, process in dataset.loads())
    assert by_process[os.getpid()] == 4 and len(by_process) == 3
    assert len(expected[:, 1:].unique()) == 48 and torch.equal(state, torch.get_rng_state())


@forks
def test_workers_read_the_labels_of_a_slow_dataset(workers, monkeypatch):
    class Numbered(list):
        def __getitem__(self, index):
            label, _ = super().__getitem__(index)
            return None, torch.tensor(label), {"process": os.getpid()}

    monkeypatch.setattr("unshortcut.datasets.readers.items.worker_count", lambda _: 2)
    items = [(number, None) for number in range(100)]
    table = read_listing(Numbered(items)).table
    assert list(table["label"]) == [f"#{number}" for number in range(100)] and table["process"].nunique() == 3
    with pytest.raises(InputError, match=r"^A Dataset's items must be"):
        read_listing([*((None, 0),) * 99, "no pair"])


def test_small_data_starts_no_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "worker_count", lambda _: 2)
    monkeypatch.setattr("unshortcut.datasets.workers.START_SECONDS", 60)
    dataset = Logged(tmp_path / "log")
    one_pass(dataset.images())
    assert {process for _, process in dataset.loads()} == {os.getpid()}


@forks
def test_a_rank_decodes_only_its_part(tmp_path, workers):
    dataset = Logged(tmp_path / "log")
    for batch in Prefetched(dataset.images().chunks(4)[:], lambda batch: batch[:2]):
        batch[:2].inputs()
    assert sorted(index for index, _ in dataset.loads()) == [0, 1, 4, 5, 8, 9, 12, 13]


@forks
def test_the_processes_of_torchrun_divide_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert worker_count(CPU) == 0
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert worker_count(CPU) == 3


@forks
def test_workers_may_read_from_one_open_file(tmp_path, workers):
    class Packed:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            packed.seek(index)
            # Another process moves the position meanwhile, if they share it.
            time.sleep(0.003)
            return torch.tensor([float(*packed.read(1))]), 0

    (tmp_path / "packed").write_bytes(bytes(range(24)))
    with (tmp_path / "packed").open("rb", buffering=0) as packed:
        assert one_pass(as_images(Packed())).flatten().tolist() == list(range(24))


@forks
def test_workers_read_one_archive(tmp_path, workers):
    expected = in_folder(tmp_path / "data", map(smooth, range(64))).inputs()
    listing = read_listing(shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "data"))
    parts = in_workers(lambda name: (os.getpid(), np.asarray(listing.open(name))), list(listing.table.file_name), 2, [])
    processes, pixels = zip(*parts, strict=True)
    assert os.getpid() not in processes and len(pixels) == 64
    assert torch.equal(one_pass(Images.bind(Decoder(listing, AS_STORED, CPU), ClassNames(["a"]))), expected)


@forks
@pytest.mark.parametrize("is_cuda", [False, True])
def test_a_dataset_on_a_gpu_is_not_forked(monkeypatch, is_cuda):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    dataset = [(SimpleNamespace(is_cuda=is_cuda), 0)]
    assert ({*in_workers(lambda _: os.getpid(), range(4), 2, [dataset])} == {os.getpid()}) == is_cuda


@forks
def test_what_only_a_forked_process_fails_at_is_done_in_the_main_one():
    main = os.getpid()
    assert list(in_workers(lambda task: {main: task}[os.getpid()], range(3), 2, [])) == [0, 1, 2]


@forks
def test_a_broken_file_in_a_worker_is_named_in_one_line(tmp_path, workers):
    images = in_folder(tmp_path, map(smooth, range(12)))
    (tmp_path / "a/009.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"^Cannot read the image \S+009\.png: it is empty\. Replace or remove it\.$"):
        one_pass(images)


@forks
def test_a_full_disk_costs_time_alone(tmp_path, workers, monkeypatch):
    expected = torch.stack([AS_STORED.normalise(AS_STORED.to_pixels(smooth(seed))) for seed in range(12)])
    images = in_folder(tmp_path, map(smooth, range(12)))
    images[5:7].inputs()
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert torch.equal(one_pass(images), expected) and torch.equal(images.inputs(), expected)


def test_the_spill_has_no_name_that_could_outlive_the_run(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    images = in_folder(tmp_path / "data", map(smooth, range(3)))
    first = images.inputs()
    shutil.rmtree(tmp_path / "data")
    assert torch.equal(images.inputs(), first) and not list((tmp_path / "temporary").iterdir())


def test_a_large_jpeg_is_drafted_unless_the_record_is_older(tmp_path):
    photos = [smooth(0, (1200, 900)), smooth(1, (600, 400))]
    new, old = (in_folder(tmp_path, photos, ".jpg", decoding).inputs() for decoding in (Decoding(), RELEASED))
    whole = [AS_STORED.normalise(AS_STORED.to_pixels(Image.open(file))) for file in sorted(tmp_path.glob("a/*"))]
    assert torch.equal(old, torch.stack(whole)) and torch.equal(new[1], old[1])
    assert 0 < (new[0] - old[0]).abs().mean() < 1 / 255
    assert Record.from_json(Record(decoding=Decoding(True, 12)).to_json()).decoding == Decoding(True, 12)
    assert Record().decoding == Decoding()


def deep(*values):
    return [Image.new("I;16", (16, 16), value) for value in values]


def shades(images):
    return (255 * images.inputs()[:, 0, 0, 0]).round().tolist()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_all_of_data_is_scaled_by_the_bits_that_it_uses(tmp_path, suffix, bits):
    white, notes = 2**bits - 1, Notes()
    images = in_folder(tmp_path, deep(round(white / 51), round(white * 0.8)), suffix, notes=notes)
    assert shades(images[:1]) == [5] and shades(images) == [5, 204]
    assert images.decoder.decoding.bits == bits and len(notes) == (bits < 16)


def write_deep_colour(file, channels):
    """16 by 16 pixels of one colour. Pillow writes no such file."""
    row = np.array(channels * 16, ">u2").tobytes()
    if file.suffix == ".tif":
        tags = {256: 16, 257: 16, 258: 16, 262: 2, 273: 98, 277: 3, 279: 16 * len(row)}
        entries = b"".join(struct.pack(">HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
        return file.write_bytes(b"MM\0*" + struct.pack(">IH", 8, len(tags)) + entries + bytes(4) + row * 16)
    header = struct.pack(">IIBB3x", 16, 16, 16, {2: 4, 3: 2, 4: 6}[len(channels)])
    with file.open("wb") as png:
        png.write(b"\x89PNG\r\n\x1a\n")
        for kind, content in ((b"IHDR", header), (b"IDAT", zlib.compress((b"\0" + row) * 16)), (b"IEND", b"")):
            PngImagePlugin.putchunk(png, kind, content)


@pytest.mark.parametrize(
    ("name", "channels", "seen"),
    [
        ("1.png", [4095, 803, 16], [255, 50, 1]),
        ("1.png", [4095, 803, 16, 65535], [255, 50, 1]),
        ("1.png", [3276, 65535], [204] * 3),
        ("1.tif", [4095, 803, 16], [255, 50, 1]),
        ("1.png", [65535, 803, 16], [255, 3, 0]),
    ],
)
def test_colour_is_scaled_by_its_bits_except_for_an_earlier_model(tmp_path, name, channels, seen):
    (tmp_path / "a").mkdir()
    write_deep_colour(tmp_path / "a" / name, channels)
    assert (255 * in_folder(tmp_path, []).inputs()[0, :, 0, 0]).round().tolist() == seen
    earlier = Record.from_json(upgraded({"job": "train", "decoding": {"draft": True, "bits": None}})).decoding
    assert shades(in_folder(tmp_path, [], decoding=earlier)) == [channels[0] // 256]


def test_a_recorded_depth_holds_and_clips_nothing(tmp_path):
    assert shades(in_folder(tmp_path, deep(803, 52428), decoding=Decoding(bits=12))) == [50, 204]
    assert shades(in_folder(tmp_path, deep(803, 4095), decoding=RELEASED)) == [3, 16]


@forks
def test_a_depth_that_a_worker_finds_is_recorded(tmp_path, workers):
    images = in_folder(tmp_path, [*map(smooth, range(8)), *deep(4095)])
    assert one_pass(images)[-1].min() == 1 and images.decoder.decoding.bits == 12


@pytest.mark.parametrize("mode", ["I;16", "RGBA", "P"])
def test_a_huge_picture_is_converted_in_strips(tmp_path, monkeypatch, mode):
    picture = smooth(0, (301, 203))
    picture = Image.fromarray(np.asarray(picture)[..., 0] * np.uint16(257)) if mode == "I;16" else picture.convert(mode)
    picture.save(file := str(tmp_path / "a.png"))
    expected, convert, sizes = pictures.open_picture(file), pictures._converted, []
    monkeypatch.setattr(pictures, "_HUGE_PIXELS", 10_000)
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 5_000)
    monkeypatch.setattr(pictures, "_converted", lambda part, *how: sizes.append(part.height) or convert(part, *how))
    assert np.array_equal(pictures.open_picture(file), expected)
    assert np.array_equal(pictures.open_picture(file, None, pictures.Reading(at_least=20)), expected.reduce(5))
    assert max(sizes) <= 16


def test_a_log_gets_the_time_left_now_and_then(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    for seconds, printed in ((0.01, []), (1, ["15 of 300, about 5 min left.", "285 of 300, about 15 s left."])):
        now = 0
        for _ in progress.track(range(300), "Training"):
            now += seconds
        lines = capsys.readouterr().err.replace("Training: ", "").splitlines()
        assert lines[:1] + lines[-1:] == printed
