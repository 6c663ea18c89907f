from dataclasses import asdict
from typing import Any

from unshortcut.algorithms.registry import METHODS


def methods() -> list[dict[str, Any]]:
    """Every method, with its jobs, whether it forgets images, what it needs and its options' defaults."""
    return [
        {"name": name, "jobs": list(each.jobs), "images": each.images, "needs": list(each.needs)}
        | {"summary": each.summary, "options": asdict(each.options())}
        for name, each in sorted(METHODS.items())
    ]
