from typing import Any

from jinja2 import Environment

_PAGE = """<!doctype html><meta charset="utf-8"><title>Audit</title>
<h1>{{ audit.verdict or "Audit" }}</h1><p>{{ audit.reason or "" }}</p><pre>{{ audit.models | tojson(2) }}</pre>"""


def render(audit: dict[str, Any]) -> str:
    return Environment(autoescape=True).from_string(_PAGE).render(audit=audit)
