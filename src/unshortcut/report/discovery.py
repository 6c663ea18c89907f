"""What `discover` found, as one HTML file."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import torch

from unshortcut.discovery.concepts import Tested
from unshortcut.discovery.cues.registry import CUE_KINDS
from unshortcut.discovery.findings import Exhibit
from unshortcut.discovery.pixels import dilate
from unshortcut.report.cure import Cure
from unshortcut.report.page import template
from unshortcut.report.pictures import SIDE, data_uri

TITLES = {
    "mark": "A mark stands for {}",
    "colour": "Colour stands for {}",
    "surround": "The surroundings stand for {}",
    "style": "A style stands for {}",
    "source": "The images of {} came from another source",
    "property": "A property of the images gives {} away",
    "slice": "The model fails on one kind of {}",
    "framing": "Close framing stands for {}",
    "edit": "Your edit",
    "suspicion": "Your suspicion, and its tie to {}",
}
# Pictures for every finding of a thousand classes would make the page too large to open.
PICTURED_FINDINGS = 20
LIT_IMAGES = 15
OUTLINE = torch.tensor([1.0, 0.85, 0.1]).view(3, 1, 1)

# The page's policy allows this script alone, by its hash.
SCRIPT = (files(__package__) / "templates/discovery.js").read_text(encoding="utf-8")


def lit_pictures(tested: Tested) -> list[str]:
    """A random draw of its classes' images that have the concept. It is outlined, and everything else is dimmed."""
    concept = tested.concept
    images = concept.donors.of_classes(tested.outputs)[:LIT_IMAGES]
    pictures = concept.scene.enlarged(images, SIDE).clamp(0, 1).expand(-1, 3, -1, -1)
    is_lit = concept.masks(images, pictures) > 0.6
    lit = pictures.where(is_lit, 0.15 + 0.4 * pictures.mean(1, keepdim=True))
    return [data_uri(each) for each in lit.where(is_lit | ~dilate(is_lit, 2), OUTLINE)]


def render(
    discovery: dict[str, Any],
    exhibits: Sequence[Sequence[Exhibit]],
    lit: Sequence[Sequence[str]],
    cure: Cure,
    class_name: Callable[[int], str],
) -> str:
    findings = [
        finding
        | {"title": TITLES[finding["kind"]].format(finding["label"]), "control": _control(finding)}
        | {"name": finding["column"] or finding["evidence"]["edit"]}
        | {"exhibits": [_row(each, class_name) for each in shown if _is_pictured(finding, position)]}
        for position, (finding, shown) in enumerate(zip(discovery["findings"], exhibits, strict=True))
    ]
    concepts = [each | {"pictures": pictures} for each, pictures in zip(discovery["concepts"], lit, strict=True)]
    names = [*(each["name"] for each in findings if not each["weak"]), *(each["column"] for each in concepts)]
    pieces = cure.pieces(names) if cure.has_columns else []
    return template("discovery.html").render(
        discovery=discovery,
        findings=findings,
        concepts=concepts,
        pieces=pieces,
        removable={name for name, _ in pieces if name},
        script=SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode(),
    )


def _is_pictured(finding: dict[str, Any], position: int) -> bool:
    return position < PICTURED_FINDINGS or finding["kind"] in ("edit", "suspicion")


def _control(finding: dict[str, Any]) -> str | None:
    names = (each["cue"] for each in (finding, *finding["parts"]))
    return next((CUE_KINDS[name].control for name in names if name in CUE_KINDS), None)


def _row(exhibit: Exhibit, class_name: Callable[[int], str]) -> dict[str, Any]:
    pictures = map(data_uri, exhibit.pictures.clamp(0, 1).expand(-1, 3, -1, -1))
    names = (
        [""] * len(exhibit.pictures) if exhibit.predictions is None else map(class_name, exhibit.predictions.tolist())
    )
    return {"title": exhibit.title, "pictures": list(zip(pictures, names, strict=True))}
