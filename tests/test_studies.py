"""The studies of `bench`. Each runs at a tiny size, and the audit is checked on images that never calibrated it."""

import numpy as np
import pandas as pd
import pytest
from conftest import CLASSES
from PIL import Image
from sklearn.datasets import load_digits

import unshortcut
from unshortcut.benchmark import study
from unshortcut.benchmark.experiments.timing import isolated
from unshortcut.benchmark.output.columns import Column
from unshortcut.datasets.fashion import write_fashion


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_fashion(tmp_path_factory.mktemp("tiny"), CLASSES[:3], conflicting=0.5, share=0.25)


@pytest.fixture
def digits(tmp_path):
    """Five classes of the handwritten digits that scikit-learn ships, with about 180 images each."""
    bundled = load_digits(n_class=5)
    table = pd.DataFrame({"file_name": [f"{row}.png" for row in range(len(bundled.target))], "label": bundled.target})
    for name, pixels in zip(table["file_name"], bundled.images, strict=True):
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(tmp_path / name)
    table["split"] = np.array(["train"] * 5 + ["val"] + ["test"] * 4)[table.groupby("label").cumcount() % 10]
    table.to_csv(tmp_path / "manifest.csv", index=False)
    return tmp_path / "manifest.csv"


def lines(results, table):
    return [(cell["row"], cell["values"]) for cell in results["cells"] if cell["table"] == table]


def test_a_study_is_averaged_over_seeds_and_measured_once(tiny, tmp_path, monkeypatch):
    measured = []

    def program(run):
        for seed in run.seeds:
            yield study.Line("t", "row", seed, run.kept(f"{seed}", lambda s=seed: measured.append(s) or {"x": 10 * s}))

    toy = study.Study("toy", ["fashion", "other"], {"t": ("T", {"x": Column("X", "higher")})}, 2, ["small"], program)
    monkeypatch.setitem(study.STUDIES, "toy", toy)
    unshortcut.bench("toy", out=tmp_path / "run", data={"fashion": tiny})
    results = unshortcut.bench("toy", out=tmp_path / "run", data={"fashion": tiny}, seeds=3)
    assert measured == [0, 1, 2] and results["skipped"] == ["other"] and results == unshortcut.read(tmp_path / "run")
    assert results.table("t").iloc[0].tolist() == ["fashion", "row", 3, 10, 10]
    assert unshortcut.bench("toy", out=tmp_path / "embedded")["counts"]["done"] == 2


def test_the_audit_passes_honest_retrainings_and_no_disguise(digits, tmp_path):
    results = unshortcut.bench("classes", out=tmp_path / "run", data={"fashion": digits}, only="fashion/2", seeds=3)
    honest, disguised = lines(results, "honest"), lines(results, "disguises")
    assert len(honest) == 3 and not any("hidden" in values.values() for _, values in honest)
    assert sum(values["weights"] == "forgotten" for _, values in honest) >= 2
    assert len(disguised) >= 10 and [row for row, values in disguised if values["weights"] == "forgotten"] == []


def test_peak_memory_is_the_works_own_and_not_its_callers():
    idle, busy = (isolated(b"x".__mul__, size * 2**20)["mib"] for size in (0, 100))
    assert 90 < busy - idle < 110
