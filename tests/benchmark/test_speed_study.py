"""The parts of `bench speed` that measure loading, training and many rows run, and give a figure in every column."""

import math

import pandas as pd
import pytest
from shared import CLASSES

import unshortcut
from unshortcut.benchmark.experiments import loading, many_rows, timing, training_step
from unshortcut.benchmark.studies import speed
from unshortcut.datasets.fashion import write_fashion


@pytest.mark.parametrize(("part", "count"), [("loading", 3), ("training", 1), ("rows", 4)])
def test_a_part_fills_its_table(tmp_path, monkeypatch, part, count):
    def in_this_process(work, *arguments, **options):
        return timing._measured(work, arguments, options)

    monkeypatch.setattr(speed, "isolated", in_this_process)
    monkeypatch.setitem(speed._PHOTOS, "small", 8)
    monkeypatch.setitem(speed._FEWER_ROWS, "small", 20)
    for experiment in (loading, training_step):
        monkeypatch.setattr(experiment, "ROUNDS", 1)
    data = write_fashion(tmp_path, CLASSES[:2], share=0.05)
    cells = unshortcut.bench("speed", out=tmp_path / "run", data={"fashion": data}, only=f"fashion/{part}")["cells"]
    assert [cell["table"] for cell in cells] == [part] * count
    assert all(math.isfinite(cell["values"][column]) for cell in cells for column in speed.TABLES[part][1])


def test_the_ratios_of_many_rows_follow_from_the_costs():
    def measure(work, *sources, **_):
        rows = len(pd.read_csv(sources[-1]))
        seconds = rows if work is unshortcut.train else 5 + rows / 100
        return {"seconds": seconds, "cpu_seconds": seconds, "process_seconds": 10 + seconds, "mib": 100 + rows / 512}

    found = many_rows.compare(10, "test_resnet", "cpu", measure)["second removal"]
    expected = {"rows": 100, "share": 0.06, "tenfold": 6 / 5.1, "tenfold_process": 16 / 15.1, "row_kib": 2}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
