"""Which figures the page lists, what it calls them, and which direction is better."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Figures = dict[str, Any]

HIGHER, LOWER, AS_RETRAINED = "higher is better", "lower is better", "closer to retrained is better"
NEAR_HALF = "closer to 0.5 is better"
MAX_GROUPS = 300


class Cell(NamedTuple):
    value: float | None
    interval: list[float] | None


class Metric(NamedTuple):
    path: str
    title: str
    better: str
    digits: int = 1


class Row(NamedTuple):
    title: str
    note: str
    digits: int
    cells: dict[str, Cell]


TABLES = {
    "accuracy": (
        Metric("accuracy", "All images", HIGHER),
        Metric("retain_accuracy", "Other classes", HIGHER),
        Metric("forget_accuracy", "Class to forget", LOWER),
        Metric("aligned_accuracy", "Aligned images", HIGHER),
        Metric("conflicting_accuracy", "Conflicting images", HIGHER),
        Metric("worst_group_accuracy", "Worst group", HIGHER),
    ),
    "sides": (
        Metric("forget_aligned_accuracy", "Aligned", LOWER),
        Metric("forget_conflicting_accuracy", "Conflicting", LOWER),
        Metric("forget_gap", "Gap between them", LOWER),
        Metric("forget_max_group_accuracy", "Higher of the two (CUPID's WGA)", LOWER),
    ),
    "attacks": (
        Metric("recovery.rebias", "Rebias", "Raises the class's logit again."),
        Metric("recovery.prototype", "Prototype", "Looks for features like those of a few examples."),
        Metric("recovery.probe", "Probe", "Fits a new linear head on frozen features."),
        Metric("recovery.relearn", "Relearn", "Fine-tunes briefly on a few images per class."),
    ),
    "ranking": (Metric("recovery.rebias_auc", "Rebias AUC", AS_RETRAINED, 2),),
    "training": (
        Metric("train.retain_accuracy", "Accuracy on the rows to keep, %", HIGHER),
        Metric("train.forget_accuracy", "Accuracy on the rows to forget, %", AS_RETRAINED),
        Metric("train.mia_auc", "Membership AUC, by loss", NEAR_HALF, 2),
        Metric("train.mia_attacker_auc", "Membership AUC, trained attacker", NEAR_HALF, 2),
        Metric("train.mia_member_rate", "Taken for members, %", AS_RETRAINED),
    ),
    "fairness": (
        Metric("demographic_parity", "Demographic parity gap", LOWER),
        Metric("drops.demographic_parity", "Its drop from the original, %", HIGHER),
        Metric("equalized_odds", "Equalized odds gap", LOWER),
        Metric("drops.equalized_odds", "Its drop from the original, %", HIGHER),
    ),
    "co_bum": (
        Metric("co_bum.score", "Co-BUM", HIGHER, 2),
        *(
            Metric(f"co_bum.components.{name}", name.capitalize(), HIGHER, 2)
            for name in ("utility", "fairness", "privacy", "quality", "efficiency")
        ),
    ),
}
DIAGNOSIS = (
    Metric("attribute_probe", "Probe reads the attribute, %", "lower is better for debiasing"),
    Metric("class_attribute_probe", "The same, on the class to forget", AS_RETRAINED),
    Metric("sensitivity.attribute", "Response to the attribute", LOWER, 2),
    Metric("sensitivity.class", "Response to the class", HIGHER, 2),
    Metric("sensitivity.ratio", "Attribute over class", LOWER, 2),
)


def rows(metrics: Sequence[Metric], models: dict[str, Figures]) -> list[Row]:
    """A row for each metric that this audit measured, even where it came out undefined."""
    listed = []
    for path, title, better, digits in metrics:
        cells = {role: cell for role, figures in models.items() if (cell := _cell(figures, path))}
        if "model" in cells:
            listed.append(Row(title, better, digits, cells))
    return listed


def glance_rows(models: dict[str, Figures]) -> list[Row]:
    """The few figures that the headline rests on."""
    if "recovery" not in models["model"]:
        metrics = Metric("accuracy", "Accuracy", HIGHER), Metric("worst_group_accuracy", "Worst group", HIGHER)
        return rows(metrics, models)
    metrics = (
        Metric("forget_accuracy", "Accuracy on the class to forget", LOWER),
        Metric("retain_accuracy", "Accuracy on the other classes", HIGHER),
    )

    def lead(row: Row) -> float:
        return (row.cells["model"].value or 0) - (row.cells.get("retrained", Cell(0, None)).value or 0)

    # The attacks that speak most against the model, so that the top of the page never flatters it.
    strongest = sorted(rows(TABLES["attacks"], models), key=lead, reverse=True)[:2]
    return rows(metrics, models) + [
        row._replace(title=f"Recovered by the {row.title.lower()} attack", note=AS_RETRAINED) for row in strongest
    ]


def attribute_rows(models: dict[str, Figures]) -> list[Row]:
    """The gaps for each attribute alone, when several were named."""
    return [
        row._replace(title=f"{row.title}, by {column}")
        for column in models["model"].get("by_attribute", {})
        for row in rows(TABLES["fairness"], {role: each["by_attribute"][column] for role, each in models.items()})
    ]


def group_rows(models: dict[str, Figures], forgotten_labels: list[str]) -> tuple[list[Row], list[Row]]:
    """The groups of the class to forget, and the others. Each list starts with its worst and ends with empty ones."""
    forgotten: list[Row] = []
    others: list[Row] = []
    for groups in zip(*(figures.get("groups", []) for figures in models.values()), strict=True):
        label, attribute, count = (groups[0][key] for key in ("label", "attribute", "count"))
        cells = {
            role: Cell(group["accuracy"], group["intervals"]["accuracy"])
            for role, group in zip(models, groups, strict=True)
        }
        row = Row(f"{label}, {attribute}", f"{count} image{'' if count == 1 else 's'}", 1, cells)
        (forgotten if label in forgotten_labels else others).append(row)

    def worst_first(listed: list[Row], sign: int) -> list[Row]:
        return sorted(listed, key=lambda row: ((value := row.cells["model"].value) is None, sign * (value or 0)))

    return worst_first(forgotten, -1), worst_first(others, 1)


def _cell(figures: Figures, path: str) -> Cell | None:
    *sections, key = path.split(".")
    for section in sections:
        figures = figures.get(section) or {}
    return Cell(figures[key], figures.get("intervals", {}).get(key)) if key in figures else None
