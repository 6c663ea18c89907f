"""The studies of `bench`. Each runs at a tiny size, and the audit is checked on images that never calibrated it."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from shared import CLASSES
from sklearn.datasets import load_digits

import unshortcut
from unshortcut.benchmark import digests, study
from unshortcut.benchmark.experiments import timing
from unshortcut.benchmark.experiments.timing import isolated
from unshortcut.benchmark.output.columns import Column
from unshortcut.benchmark.studies import speed
from unshortcut.datasets.fashion import write_fashion
from unshortcut.outputs import inventory
from unshortcut.pipeline.recipes import TINY_RECIPE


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


@pytest.fixture
def small_batches(monkeypatch):
    """So few images make too few steps otherwise."""
    monkeypatch.setitem(TINY_RECIPE, "batch_size", 12)


def lines(results, table):
    return [(cell["row"], cell["values"]) for cell in results["cells"] if cell["table"] == table]


def studied(name, data, only, out):
    """Run a study, and check that --overwrite would take the whole folder for its own."""
    results = unshortcut.bench(name, out=out, data={"fashion": data}, only=[f"fashion/{part}" for part in only])
    assert inventory.foreign(out) == []
    return results


def test_a_study_is_averaged_over_seeds_and_measured_once(tiny, tmp_path, monkeypatch):
    measured = []

    def program(run):
        for seed in run.seeds:
            yield study.Line("t", "row", seed, run.kept(f"{seed}", lambda s=seed: measured.append(s) or {"x": 10 * s}))

    monkeypatch.setitem(study.STUDIES, "toy", None)
    del study.STUDIES["toy"]
    study.study("toy", datasets=["fashion", "other"], tables={"t": ("T", {"x": Column("X", "higher")})}, seeds=2)(
        program
    )
    unshortcut.bench("toy", out=tmp_path / "run", data={"fashion": tiny})
    results = unshortcut.bench("toy", out=tmp_path / "run", data={"fashion": tiny}, seeds=3)
    assert measured == [0, 1, 2] and results["skipped"] == ["other"] and results == unshortcut.read(tmp_path / "run")
    assert results.table("t").iloc[0].tolist() == ["fashion", "row", 3, 10, 10]
    monkeypatch.setattr(digests, "of_package", lambda methods: "edited")
    unshortcut.bench("toy", out=tmp_path / "run", data={"fashion": tiny})
    assert measured == [0, 1, 2, 0, 1]
    assert unshortcut.bench("toy", out=tmp_path / "embedded")["counts"]["done"] == 2


def test_the_audit_passes_honest_retrainings_and_no_disguise(digits, tmp_path):
    results = unshortcut.bench("classes", out=tmp_path / "run", data={"fashion": digits}, only="fashion/2", seeds=3)
    honest, disguised = lines(results, "honest"), lines(results, "disguises")
    assert len(honest) == 6 and not any("hidden" in values.values() for _, values in honest)
    assert sum(values["weights"] == "forgotten" for _, values in honest) >= 4
    assert len(disguised) >= 10 and [row for row, values in disguised if values["weights"] == "forgotten"] == []
    assert [row for row, values in lines(results, "replays") if values["verdict"] == "forgotten"] == ["2: exact"]


def test_the_shortcuts_study_finds_a_planted_mark_and_scores_its_cure(tiny, tmp_path, small_batches):
    results = studied("shortcuts", tiny, ["watermark"], tmp_path / "run")
    found, ((_, cured),) = dict(lines(results, "found")), lines(results, "cured")
    assert found["clean"]["confirmed"] == 0 and found["watermark"]["confirmed"] >= 1
    assert cured["marked_debiased"] > cured["marked_biased"] + 10


def test_the_images_study_scores_removals_beside_retraining(tiny, tmp_path):
    results = studied("images", tiny, ["removal", "exact"], tmp_path / "run")
    removal, ((_, exact),) = results.table("removal").set_index("method"), lines(results, "exact")
    assert len(removal) == 7 and removal["accuracy"].notna().all() and removal["accuracy"]["5%: default"] > 45
    assert removal.drop("retrained")["auc"].between(0, 1).all()
    assert "forgotten" not in set(removal.filter(like=": original", axis=0)["verdict"])
    assert exact["gap"] < 1000


def test_the_removable_study_compares_each_model_with_fine_tuning(tiny, tmp_path, small_batches):
    scores = dict(lines(studied("removable", tiny, [""], tmp_path / "run"), "accuracy"))
    assert len(scores) == 3 and all(each["accuracy"] > 45 for each in scores.values())
    assert scores["removable"]["lead"] == scores["removable"]["accuracy"] - scores["fine-tuned"]["accuracy"] != 0


def test_the_speed_study_times_forgetting_and_auditing(tmp_path, monkeypatch, cli, small_batches):
    """Fresh processes would take most of the time, so the work runs in this one."""

    def in_this_process(work, *arguments, **options):
        return timing._measured(work, arguments, options)

    def command(words, **_):
        assert cli(*words[3:]).status == 0

    monkeypatch.setattr(speed, "isolated", in_this_process)
    monkeypatch.setattr(speed, "subprocess", SimpleNamespace(run=command))
    monkeypatch.setattr(speed, "STEPS", 2)
    data = write_fashion(tmp_path / "data", CLASSES[:3], conflicting=0.5, share=0.1)
    results = studied("speed", data, ["trouser"], tmp_path / "run")
    cost, plain = (results.table(name).set_index("method") for name in ("cost", "plain"))
    assert cost["share"]["retrain"] == 1 and (cost["share"] > 0).all() and cost["tenfold"].notna().sum() == 2
    assert (plain["speed"] > 0).all() and plain["spearman"]["sharpness"] > 0.9


def test_peak_memory_is_the_works_own_and_not_its_callers():
    idle, busy = (isolated(b"x".__mul__, size * 2**20)["mib"] for size in (0, 100))
    assert 90 < busy - idle < 110
