"""A multi-label audit as one HTML file."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unshortcut.report.page import ROLES


def render_labels(audit: dict[str, Any]) -> str:
    environment = Environment(loader=PackageLoader("unshortcut.report"), autoescape=True, undefined=StrictUndefined)
    models = {role: audit["models"][role] for role in ROLES if role in audit["models"]}
    return environment.get_template("labels.html").render(audit=audit, models=models, ROLES=ROLES)
