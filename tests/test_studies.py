"""The studies of `bench`, on the embedded images."""

import unshortcut
from unshortcut.benchmark.experiments.timing import isolated


def lines(results, table):
    return [(cell["row"], cell["values"]) for cell in results["cells"] if cell["table"] == table]


def test_the_audit_passes_honest_retrainings_and_no_disguise(tmp_path):
    results = unshortcut.bench("classes", out=tmp_path / "run", only="fashion/sneaker", seeds=3)
    honest, disguised = lines(results, "honest"), lines(results, "disguises")
    assert len(honest) == 3 and not any("hidden" in values.values() for _, values in honest)
    assert sum(values["weights"] == "forgotten" for _, values in honest) >= 2
    assert len(disguised) >= 10 and [row for row, values in disguised if values["weights"] == "forgotten"] == []
    assert unshortcut.read(tmp_path / "run")["tables"] == results["tables"]


def test_peak_memory_is_the_works_own_and_not_its_callers():
    idle, busy = (isolated(b"x".__mul__, size * 2**20)["mib"] for size in (0, 100))
    assert 90 < busy - idle < 110
