"""Knowing the files of version 0.1.0, which kept no list of them, by the record that it wrote beside them.

This describes that version alone, so it never changes with what the verbs write today.
"""

import json
import re
from pathlib import Path
from typing import Any

_IMAGES = r"images/(\d-\d{3}|\d{5,}(-patched)?)\.png"
_DATA_COLUMNS = {
    "file_name",
    "label",
    "split",
    "pair",
    "place",
    "context",
    "pose",
    "distant",
    "patch",
    "gender",
    "colour",
}
_NAME = r"[a-z0-9_-]+"


def written_by_first_release(folder: Path, names: list[str]) -> set[str]:
    """Those of `names`, which are paths inside `folder`, that a verb of that version wrote there."""
    for kind in (_model, _audit, _data, _bench):
        if patterns := kind(folder):
            ours = re.compile("|".join(patterns))
            return {name for name in names if ours.fullmatch(name) and not (folder / name).is_symlink()}
    return set()


def _model(folder: Path) -> list[str]:
    record = _record(folder / "unshortcut.json", "job", "versions")
    if not record:
        return []
    if isinstance(checkpoint := record.get("checkpoint"), dict):
        return _named("unshortcut.json", str(checkpoint.get("file")))
    patterns, config = _named("unshortcut.json", "model.safetensors"), _json(folder / "config.json")
    if "model_type" in config:
        patterns += _named("config.json", "preprocessor_config.json", "model.safetensors.index.json")
        return [*patterns, r"model-\d{5}-of-\d{5}\.safetensors"]
    return patterns + (_named("config.json") if "architecture" in config else [])


def _audit(folder: Path) -> list[str]:
    audit = _record(folder / "audit.json", "models", "commands")
    if not audit:
        return []
    patterns = _named("audit.json")
    if b"<title>Audit: " in _start(folder / "report.html"):
        patterns += _named("report.html")
    if re.search(r"unshortcut audit forgotten data/manifest\.csv .* --out audit\b", str(audit["commands"])):
        patterns += _under("data", [_IMAGES, *_manifest(folder / "data")])
        for name in ("original", "forgotten", "retrained"):
            patterns += _under(name, _model(folder / name))
    return patterns


def _data(folder: Path) -> list[str]:
    summary = _record(folder / "data.json", "name", "groups")
    images = [_IMAGES] if summary.get("name") in ("fashion", "cifar10-patch") else []
    return [*_named("data.json"), *_manifest(folder), *images] if summary else []


def _bench(folder: Path) -> list[str]:
    options, results = _record(folder / "options.json", "suite"), _record(folder / "results.json", "tables", "cells")
    patterns = []
    if results:
        patterns += [r"results\.(json|csv|md|tex)", rf"plots/(table|shortcut|partition|grad-cam)-{_NAME}\.png"]
    if options:
        patterns += [*_named("options.json"), r"(.*/)?\.[^/]+\.(json|csv|md|tex|npz|png)\.\d+"]
        patterns += _under("data", [rf"{_NAME}/(data\.json|manifest\.csv|{_IMAGES})"])
        for cell in folder.glob("cells/*/seed-*/*.json"):
            if "status" in _json(cell):
                patterns.append(re.escape(cell.relative_to(folder).with_suffix("").as_posix()) + r"\.(json|npz)")
        for model in folder.glob("models/*/seed-*"):
            patterns += _under(model.relative_to(folder).as_posix(), _model(model))
    return patterns


def _manifest(folder: Path) -> list[str]:
    """A column of the user's makes it the user's file."""
    header = _start(folder / "manifest.csv").decode(errors="replace").partition("\n")[0].strip()
    return _named("manifest.csv") if set(header.split(",")) <= _DATA_COLUMNS else []


def _named(*names: str) -> list[str]:
    return list(map(re.escape, names))


def _under(folder: str, patterns: list[str]) -> list[str]:
    return [f"{re.escape(folder)}/({pattern})" for pattern in patterns]


def _record(file: Path, *keys: str) -> dict[str, Any]:
    content = _json(file)
    return content if content.get("format_version") == 1 and content.keys() >= set(keys) else {}


def _json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _start(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as raw:
        return raw.read(1000)
