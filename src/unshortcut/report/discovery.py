"""What `discover` found, as one HTML file."""

from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unshortcut.discovery.cues.registry import CUE_KINDS
from unshortcut.discovery.findings import Exhibit
from unshortcut.report.pictures import data_uri

TITLES = {
    "mark": "A mark stands for {}",
    "colour": "Colour stands for {}",
    "surround": "The surroundings stand for {}",
    "style": "A style stands for {}",
    "source": "The images of {} came from another source",
    "property": "A property of the images gives {} away",
    "slice": "The model fails on one kind of {}",
}
# Pictures for every finding of a thousand classes would make the page too large to open.
PICTURED_FINDINGS = 20


def render(discovery: dict[str, Any], exhibits: Sequence[Sequence[Exhibit]], class_name: Callable[[int], str]) -> str:
    findings = [
        finding
        | {"title": TITLES[finding["kind"]].format(finding["label"]), "control": _control(finding)}
        | {"exhibits": [_row(each, class_name) for each in shown if position < PICTURED_FINDINGS]}
        for position, (finding, shown) in enumerate(zip(discovery["findings"], exhibits, strict=True))
    ]
    environment = Environment(loader=PackageLoader("unshortcut.report"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("discovery.html").render(discovery=discovery, findings=findings)


def _control(finding: dict[str, Any]) -> str | None:
    names = (each["cue"] for each in (finding, *finding["parts"]))
    return next((CUE_KINDS[name].control for name in names if name), None)


def _row(exhibit: Exhibit, class_name: Callable[[int], str]) -> dict[str, Any]:
    pictures = map(data_uri, exhibit.pictures.clamp(0, 1).expand(-1, 3, -1, -1))
    names = (
        [""] * len(exhibit.pictures) if exhibit.predictions is None else map(class_name, exhibit.predictions.tolist())
    )
    return {"title": exhibit.title, "pictures": list(zip(pictures, names, strict=True))}
