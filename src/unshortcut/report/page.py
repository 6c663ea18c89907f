"""An audit's result as one HTML file. Charts are HTML and SVG, so they reflow, print and keep names as text."""

import math
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from unshortcut.auditing.exhibits import Exhibits
from unshortcut.metrics.detection import FALSE_ALARM_RATE
from unshortcut.records.record import Request
from unshortcut.report import tables
from unshortcut.report.pictures import answered_rows, data_uri, grad_cam_panel
from unshortcut.report.summary import summarise

# In the order of the story: before, after, the aim, and the cheat.
ROLES = {"original": "Original", "model": "Audited", "retrained": "Retrained", "control": "mask-logit"}
ROLES |= {"base": "Base", "val": "Audited, on val"}
MAX_TICKS = 6


def render(audit: dict[str, Any], exhibits: Exhibits) -> str:
    models = {role: audit["models"][role] for role in ROLES if role in audit["models"]}
    if "per_label" in models["model"]:
        return template("labels.html").render(audit=audit, summary=summarise(audit), models=models)
    attacked = models | {role: audit[role] for role in ("control", "base") if audit.get(role)}
    sharpness = audit["diagnosis"]["sharpness"]
    sources = {"diagnosis": audit["diagnosis"]["models"]}
    sources["training"] = {role: each["train"] for role, each in models.items() if "train" in each}
    listed = {name: tables.rows(keys, sources.get(name, models)) for name, keys in tables.TABLES.items()}
    listed |= {"glance": tables.glance_rows(audit, attacked), "classes": tables.class_rows(models)}
    listed["fairness"] += tables.attribute_rows(models)
    attacks = {
        label: {access: tables.attack_rows(audit, attacked, access, label) for access in audit["access"]}
        for label in models["model"].get("recovery", {}).get("by_class", {})
    }
    listed["forgotten_groups"], listed["groups"] = tables.group_rows(models, audit["forgotten_labels"])
    return template("page.html").render(
        audit=audit,
        summary=summarise(audit),
        tables=listed,
        attacks=attacks,
        grad_cam=grad_cam_panel(exhibits),
        experiments=[answered_rows(rows) for rows in exhibits.shortcuts],
        edited=answered_rows(exhibits.edits),
        sharpness=sharpness,
        sharpness_ticks=sharpness and _log_ticks(sharpness["histogram"]["log10_edges"]),
        pictures={position: data_uri(pixels) for position, pixels in exhibits.pictures.items()},
    )


def render_request(request: Request, claims: dict[str, Any]) -> str:
    """The page for the person who asked. A copy may be another person's file, and a folder may name one."""
    asked = [each for each in (*request.listed, *request.test_files) if each.name not in request.copies]
    files = [(re.split(r"[/\\]", each.name or "(name not recorded)")[-1], each.sha256) for each in asked]
    claims = claims if files else claims | {"copies": None}
    return template("request.html").render(
        request=request,
        files=files,
        classes=[f"the class “{name}”" for name in request.classes],
        claims=claims,
        is_done=bool(claims["files"]) and claims["copies"] != "doubtful",
    )


@cache
def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("unshortcut.report"), autoescape=True, undefined=StrictUndefined, lstrip_blocks=True
    )
    environment.globals |= {"ROLES": ROLES, "MAX_GROUPS": tables.MAX_GROUPS, "FALSE_ALARM_RATE": FALSE_ALARM_RATE}
    return environment.get_template(name)


def _log_ticks(edges: list[float]) -> list[tuple[float, str]]:
    """Labels for a logarithmic axis, each with its place in percent: powers of ten, or else the two ends."""
    low, high = edges[0], edges[-1]
    powers = range(math.ceil(low), math.floor(high) + 1)
    if len(powers) < 2:
        return [(0, f"{10**low:.3g}"), (100, f"{10**high:.3g}")]
    return [(100 * (power - low) / (high - low), f"{10**power:g}") for power in powers[:: -(-len(powers) // MAX_TICKS)]]
