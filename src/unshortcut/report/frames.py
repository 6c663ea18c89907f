"""An audit's tables, for a notebook. Each row is about one model."""

from typing import Any

import pandas as pd

_COLUMNS = {
    "classes": ["model", "label", "count", "accuracy", "low", "high"],
    "groups": ["model", "label", "attribute", "count", "accuracy", "low", "high"],
    "attacks": ["model", "label", "attack", "access", "found", "low", "high"],
}


def frames(audit: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """`low` and `high` bound the 95% interval. A multi-label model has `recall` in place of `accuracy`."""
    models = audit["models"]
    key = "recall" if "per_label" in models["model"] else "accuracy"
    attacked = models | {role: audit[role] for role in ("control", "base") if audit.get(role)}

    def rows(section: str) -> list[dict[str, Any]]:
        return [
            {"model": role, **row} | _bounds(row, key) for role, of in models.items() for row in of.get(section, [])
        ]

    attacks = [
        {"model": role, "label": label, "attack": each["name"], "access": each["access"], "found": found[each["name"]]}
        | _bounds(found, each["name"])
        for role, figures in attacked.items()
        for label, found in figures.get("recovery", {}).get("by_class", {}).items()
        for each in audit["attacks"]
    ]
    listed = {"classes": rows("per_label") + rows("by_class"), "groups": rows("groups"), "attacks": attacks}
    return {
        name: pd.DataFrame(listed[name], columns=[key if each == "accuracy" else each for each in columns])
        for name, columns in _COLUMNS.items()
    }


def _bounds(figures: dict[str, Any], key: str) -> dict[str, float | None]:
    return dict(zip(("low", "high"), figures["intervals"][key] or (None, None), strict=True))
