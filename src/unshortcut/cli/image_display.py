"""The audit by image as terminal text."""

from typing import Any

from unshortcut.cli.display import line, number, table

MAX_EXPOSED = 5


def show_images(found: dict[str, Any]) -> None:
    if found["auc"] is None:
        return
    attacked = {"original": found["original"], "model": found, "model, healed": found["healed"]}
    rows = (
        [name, number(each["auc"], 2), number(each["tpr_at_1"]), number(each["tpr_at_1_below"])]
        for name, each in attacked.items()
        if each
    )
    table([f"On {found['count']} removed images", "AUC", "Too sure, %", "Too unsure, %"], rows)
    for each in found["exposed"][:MAX_EXPOSED]:
        line(f"Stands out, by {each['score']:+.1f}: {each['file']}")
    if found["exposed"]:
        line(f"{len(found['exposed'])} stand out in all. By chance, about {found['count'] / 100:.1f} would.")
