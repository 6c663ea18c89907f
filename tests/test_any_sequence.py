"""Whatever is done to a model and its data, in any order, a removed image stays out of everything."""

import base64
import io
import re
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from photos import TINY, everything_in, sha256, write_photos
from PIL import Image
from safetensors.torch import load_file

import unshortcut
from unshortcut.datasets.images import Images

_INPUTS = Images.inputs


def thumbnail(source):
    return np.asarray(Image.open(source).convert("RGB").resize((8, 8), Image.Resampling.BOX), dtype=float)


class Lifetime(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.steps = Path(tempfile.mkdtemp()), 0
        self.rows = write_photos(self.folder / "data", 10).assign(site=["a"] * 15 + ["b"] * 15)
        self.hashes = list(map(sha256, self.rows.file_name))
        self.removed = {}
        self.step(unshortcut.train, self.rows, removable=True, **TINY)

    def teardown(self):
        shutil.rmtree(self.folder)

    def step(self, verb, *arguments, **options):
        """Run a verb, and check that no image that was removed before it went through the model."""
        self.steps += 1
        read = set()

        def inputs(images):
            read.update(images.table["file_name"])
            return _INPUTS(images)

        with patch.object(Images, "inputs", inputs):
            result = verb(*arguments, out=self.folder / str(self.steps), **options)
        assert read and read.isdisjoint(self.rows.file_name[list(self.removed)])
        self.model = getattr(result, "out", None) or self.model
        return result

    def staying(self):
        return [row for row in self.rows.query("split == 'train'").index if row not in self.removed]

    @precondition(lambda self: len(self.staying()) > 15)
    @rule(place=st.integers(0, 14), by_filter=st.booleans(), deletes=st.booleans())
    def forget(self, place, by_filter, deletes):
        file = self.rows.file_name[row := self.staying()[place]]
        self.rows.loc[row, "owner"] = f"customer{row}"
        request = {"forget": f"owner=customer{row}"} if by_filter else {"images": [file]}
        has_sums = Path(f"{self.model}.private/removable.sums").exists()
        is_summed = has_sums and self.hashes[row] in self.summed()
        result = self.step(unshortcut.forget, self.model, self.rows, method=None if is_summed else "retrain", **request)
        assert result.record["exact"]
        self.removed[row] = thumbnail(file)
        if deletes:
            Path(file).unlink()

    @rule()
    def train(self):
        self.step(unshortcut.train, self.rows, like=self.model)

    @rule()
    def debias(self):
        self.step(unshortcut.debias, self.model, self.rows, "site", method="dfr")

    @rule(seed=st.integers(0, 9))
    def split_anew(self, seed):
        splits = np.random.default_rng(seed).permutation(["train"] * 8 + ["val", "test"])
        self.rows["split"] = splits.repeat(3)

    @rule()
    def rename(self):
        self.steps += 1
        for row, file in self.rows.file_name.items():
            if Path(file).exists():
                self.rows.loc[row, "file_name"] = str(Path(file).rename(self.folder / f"{self.steps}-{row}.png"))
        self.rows["owner"] = "unknown"

    @precondition(lambda self: self.removed)
    @rule()
    def audit(self):
        unshortcut.audit(self.model, self.rows, out=(out := self.folder / "audit"), overwrite=True)
        for encoded in re.findall(rb"data:image/(?:png|jpeg|webp);base64,([\w+/=]+)", everything_in(out)):
            shown = thumbnail(io.BytesIO(base64.b64decode(encoded)))
            assert all(np.abs(shown - each).mean() > 15 for each in self.removed.values())

    def summed(self):
        sums = Path(f"{self.model}.private/removable.sums")
        return {bytes(row.tolist()).hex() for row in load_file(sums)["hashes"]} if sums.exists() else set()

    @invariant()
    def nothing_removed_is_in_the_sums_or_in_what_ships(self):
        removed, shipped = {self.hashes[row] for row in self.removed}, everything_in(self.model)
        assert removed.isdisjoint(self.summed())
        assert b"customer" not in shipped and not any(each.encode() in shipped for each in removed)
        assert removed == {each for entry in unshortcut.read(self.model)["history"] for each in entry["images"]}


TestLifetime = Lifetime.TestCase
# Shrinking a failure would take many minutes.
TestLifetime.settings = settings(
    max_examples=6, stateful_step_count=10, phases=[Phase.generate], report_multiple_bugs=False
)
