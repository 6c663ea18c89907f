"""What `discover` found, as one HTML file."""

from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unshortcut.discovery.findings import Exhibit
from unshortcut.report.pictures import data_uri

TITLES = {
    "mark": "A mark stands for {}",
    "colour": "Colour stands for {}",
    "surround": "The surroundings stand for {}",
    "property": "A property of the images gives {} away",
    "slice": "The model fails on one kind of {}",
}
CONTROLS = {
    "mark": "the same spot covered with a piece of another image",
    "colour": "the opposite change of colour",
    "surround": "surroundings from the other classes",
    "property": "a change of the same size that lacks the property",
}
# Pictures for every finding of a thousand classes would make the page too large to open.
PICTURED_FINDINGS = 20


def render(discovery: dict[str, Any], exhibits: Sequence[Sequence[Exhibit]], class_name: Callable[[int], str]) -> str:
    findings = [
        finding
        | {"title": TITLES[finding["kind"]].format(finding["label"]), "control": CONTROLS.get(finding["kind"])}
        | {"exhibits": [_row(each, class_name) for each in shown if position < PICTURED_FINDINGS]}
        for position, (finding, shown) in enumerate(zip(discovery["findings"], exhibits, strict=True))
    ]
    environment = Environment(loader=PackageLoader("unshortcut.report"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("discovery.html").render(discovery=discovery, findings=findings)


def _row(exhibit: Exhibit, class_name: Callable[[int], str]) -> dict[str, Any]:
    pictures = map(data_uri, exhibit.pictures.clamp(0, 1).expand(-1, 3, -1, -1))
    names = map(class_name, exhibit.predictions.tolist())
    return {"title": exhibit.title, "pictures": list(zip(pictures, names, strict=True))}
