"""What an audit derives from references: a cell against the original and the retraining of its dataset and seed."""

from typing import Any

from unshortcut.auditing.classes.evidence import Evidence, Panel
from unshortcut.auditing.classes.verdict import verdicts
from unshortcut.auditing.comparison import co_bum_of, drops_of
from unshortcut.benchmark.experiments.cells import Cell
from unshortcut.benchmark.suite import ORIGINAL, RETRAIN, Suite
from unshortcut.metrics.co_bum import undefined

Content = dict[str, Any]


def references_of(suite: Suite, cell: Cell) -> list[Cell]:
    """The original, then every row that retrains."""
    rows = (row for row, variant in suite.variants.items() if variant.method == RETRAIN)
    return [cell.original, *(Cell(cell.dataset, cell.seed, row) for row in rows)]


def compared(suite: Suite, cell: Cell, done: dict[Cell, Content]) -> Content:
    """The cell's figures, with those that its finished references allow."""
    content, dataset = done[cell], suite.datasets[cell.dataset]
    original, *retrainings = (done.get(each, {}) for each in references_of(suite, cell))
    retrained: Content = next(filter(None, retrainings), {})
    record = content["record"]
    goal = None if cell.row == ORIGINAL else "met" if record["goal_met"] else "missed"
    figures = content["figures"] | {"seconds": record.get("seconds"), "goal": goal}
    if suite.is_swept(cell.row):
        return figures
    if original and dataset.attributes:
        figures |= drops_of(figures, original["figures"])
    if dataset.target:
        return figures | (_verdict(content, original, retrained) if "evidence" in content else {})
    if cell.row == ORIGINAL:
        return figures
    if not (original and retrained):
        return figures | {"co_bum": undefined("it needs the original, and a finished row with the method retrain")}
    models = {"original": original["figures"], "retrained": retrained["figures"]}
    times = record["seconds"], retrained["record"]["seconds"]
    return figures | {"co_bum": co_bum_of(figures, models, content["class_count"], *times)}


def _verdict(content: Content, original: Content, retrained: Content) -> Content:
    def evidence(of: Content, key: str = "evidence") -> Evidence | None:
        return Evidence.from_json(of[key]) if of.get(key) else None

    ours = Evidence.from_json(content["evidence"])
    base = evidence(original, "base_evidence")
    panel = Panel(ours, evidence(original), list(filter(None, [evidence(retrained)])), base, base is not None)
    found = verdicts(panel, "weights")
    return {key: found[key] for key in ("verdict", "reason", "access", "traces")}
