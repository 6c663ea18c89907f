"""An audit's result as one HTML file. Charts are HTML and SVG, so they reflow, print and keep names as text."""

import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unshortcut.auditing import recovery
from unshortcut.auditing.exhibits import Exhibits
from unshortcut.report import tables
from unshortcut.report.pictures import data_uri, grad_cam_panel
from unshortcut.report.summary import summarise

# In the order of the story: before, after, the aim, and the cheat.
ROLES = {"original": "Original", "model": "Audited", "retrained": "Retrained", "control": "mask-logit"}
MAX_TICKS = 6


def render(audit: dict[str, Any], exhibits: Exhibits) -> str:
    models = {role: audit["models"][role] for role in ROLES if role in audit["models"]}
    attacked = models | ({"control": audit["control"]} if audit["control"] else {})
    sharpness = audit["diagnosis"]["sharpness"]
    listed = {name: tables.rows(metrics, models) for name, metrics in tables.TABLES.items()}
    listed["glance"] = tables.glance_rows(attacked)
    listed["attacks"] = tables.rows(tables.TABLES["attacks"], attacked)
    listed["fairness"] += tables.attribute_rows(models)
    listed["diagnosis"] = tables.rows(tables.DIAGNOSIS, audit["diagnosis"]["models"])
    listed["forgotten_groups"], listed["groups"] = tables.group_rows(models, audit["forgotten_labels"])
    environment = Environment(
        loader=PackageLoader("unshortcut.report"), autoescape=True, undefined=StrictUndefined, lstrip_blocks=True
    )
    environment.globals |= {"ROLES": ROLES, "MAX_GROUPS": tables.MAX_GROUPS, "recovery": recovery}
    return environment.get_template("page.html").render(
        audit=audit,
        summary=summarise(audit),
        tables=listed,
        curves={role: each["recovery"]["relearn_curve"] for role, each in attacked.items() if "recovery" in each},
        grad_cam=grad_cam_panel(exhibits),
        sharpness=sharpness,
        sharpness_ticks=sharpness and _log_ticks(sharpness["histogram"]["log10_edges"]),
        extremes={position: data_uri(pixels) for position, pixels in exhibits.extremes.items()},
    )


def _log_ticks(edges: list[float]) -> list[tuple[float, str]]:
    """Labels for a logarithmic axis, each with its place in percent: powers of ten, or else the two ends."""
    low, high = edges[0], edges[-1]
    powers = range(math.ceil(low), math.floor(high) + 1)
    if len(powers) < 2:
        return [(0, f"{10**low:.3g}"), (100, f"{10**high:.3g}")]
    return [(100 * (power - low) / (high - low), f"{10**power:g}") for power in powers[:: -(-len(powers) // MAX_TICKS)]]
