"""A folder that `discover` wrote, by this release or an earlier one."""

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from unshortcut import records
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.concepts import Patches, concept_kind
from unshortcut.discovery.cues.registry import CUE_KINDS, CueKind
from unshortcut.discovery.scene import Scene
from unshortcut.errors import InputError, first_line

DISCOVERY_FILE, MANIFEST_FILE, REPORT_FILE = "discovery.json", "manifest.csv", "report.html"
CONCEPTS_FILE = "concepts.npz"


@dataclass(frozen=True)
class Found:
    folder: Path
    findings: list[dict[str, Any]]
    # With the keys of findings.
    concepts: list[dict[str, Any]]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        folder = Path(path).expanduser().absolute()
        folder = folder.parent if folder.name == DISCOVERY_FILE else folder
        for name in (DISCOVERY_FILE, MANIFEST_FILE):
            if not (folder / name).is_file():
                raise InputError(f"{path} has no {name}. Name a folder that `unshortcut discover` wrote.")
        content = records.read(folder / DISCOVERY_FILE)
        findings, concepts = content.get("findings"), content.get("concepts", [])
        if not (
            _all_have(findings, "kind", "label", "status", "column", "description")
            and _all_have(concepts, "column", "number", "label", "labels")
        ):
            raise InputError(f"{folder / DISCOVERY_FILE} holds no list of findings. Run `unshortcut discover` again.")
        as_findings = [
            each | {"kind": "concept", "description": f"A kind of patch in the images of {each['label']}."}
            for each in concepts
        ]
        return cls(folder, content["findings"], as_findings)

    @classmethod
    def behind(cls, data: object) -> Self | None:
        """The discovery in whose folder DATA lies, if any. It may be a corrected copy of the manifest."""
        path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        folder = path and (path.parent if path.suffix == ".csv" else path)
        return (
            cls.read(folder)
            if folder and (folder / DISCOVERY_FILE).is_file() and (folder / MANIFEST_FILE).is_file()
            else None
        )

    @property
    def files(self) -> list[Path]:
        return [self.folder / DISCOVERY_FILE, self.folder / MANIFEST_FILE, self.folder / CONCEPTS_FILE]

    @property
    def confirmed(self) -> list[dict[str, Any]]:
        """Without the user's edits: their code is imported only where a command names it."""
        return [each for each in self.findings if each["status"] == "confirmed" and each["kind"] != "edit"]

    def named(self, columns: Container[str]) -> list[dict[str, Any]]:
        """A concept is left out where its own finding is named too."""
        concepts = [each for each in self.concepts if each.get("finding") not in columns]
        return [each for each in (*self.confirmed, *concepts) if each["column"] in columns]

    def kinds(self, findings: Sequence[dict[str, Any]], scene: Scene, images: Images) -> list[list[CueKind]]:
        """For each finding, the kinds of cue that were confirmed for it. `images` are the manifest's rows."""
        patches = cache(partial(self._patches, scene, images))

        def of_concept(concept: dict[str, Any]) -> list[CueKind]:
            return [CUE_KINDS["mark"] if concept.get("finding") else concept_kind(patches(), concept["number"])]

        return [of_concept(each) if each["kind"] == "concept" else _kinds(each) for each in findings]

    def _patches(self, scene: Scene, images: Images) -> Patches:
        try:
            with np.load(self.folder / CONCEPTS_FILE) as stored:
                names, grids = stored["file_names"].tolist(), torch.tensor(stored["grids"])
        except (OSError, ValueError, KeyError, BadZipFile) as error:
            raise InputError(
                f"Cannot read {self.folder / CONCEPTS_FILE}, which says where the concepts are: {first_line(error)}. "
                "Run `unshortcut discover` again."
            ) from error
        known = {os.path.realpath(self.folder / name): place for place, name in enumerate(names)}
        places = torch.tensor([known.get(os.path.realpath(self.folder / n), -1) for n in images.table["file_name"]])
        if (places < 0).all():
            raise InputError(f"{self.folder} holds the concepts of other images. Run `unshortcut discover` again.")
        return Patches.stored(scene.maps, images[places >= 0], grids[places[places >= 0]])


def write_concepts(folder: Path, file_names: Sequence[str], grids: Tensor) -> None:
    """A grid of concept numbers for each file, under its name in the manifest."""
    names = np.array(file_names, dtype=str)
    np.savez_compressed(folder / CONCEPTS_FILE, format_version=records.FORMAT_VERSION, file_names=names, grids=grids)


def _all_have(entries: object, *keys: str) -> bool:
    return isinstance(entries, list) and all(isinstance(each, dict) and {*keys} <= each.keys() for each in entries)


def _kinds(finding: dict[str, Any]) -> list[CueKind]:
    if "cue" not in finding:
        # The first release began a column with its cue's name, and had eight names for what is now a style.
        name = finding["column"].partition("_")[0]
        return [CUE_KINDS.get(name, CUE_KINDS["style"])] if finding.get("status") == "confirmed" else []
    names = (each["cue"] for each in (finding, *finding["parts"]) if each["status"] == "confirmed")
    return [CUE_KINDS[name] for name in dict.fromkeys(names) if name in CUE_KINDS]
