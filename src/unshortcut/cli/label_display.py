"""A multi-label audit's figures as terminal text."""

from typing import Any

from unshortcut.cli.display import line, number, table

MAX_LABELS = 40


def show_labels(audit: dict[str, Any]) -> None:
    for role, figures in audit["models"].items():
        rows = (
            [row["label"], row["count"], *map(number, (row["recall"], row["false_alarms"])), number(row["auc"], 2)]
            for row in figures["per_label"][:MAX_LABELS]
        )
        table([f"Label, {role}", "Images", "Recall, %", "False alarms, %", "AUC"], rows)
        if len(figures["per_label"]) > MAX_LABELS:
            line("The other labels are in the report.")
