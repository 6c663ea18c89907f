"""A folder that `discover` wrote, by this release or an earlier one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from unshortcut import records
from unshortcut.discovery.cues.registry import CUE_KINDS
from unshortcut.errors import InputError

DISCOVERY_FILE, MANIFEST_FILE, REPORT_FILE = "discovery.json", "manifest.csv", "report.html"


@dataclass(frozen=True)
class Found:
    folder: Path
    findings: list[dict[str, Any]]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        folder = Path(path).expanduser().absolute()
        folder = folder.parent if folder.name == DISCOVERY_FILE else folder
        for name in (DISCOVERY_FILE, MANIFEST_FILE):
            if not (folder / name).is_file():
                raise InputError(f"{path} has no {name}. Name a folder that `unshortcut discover` wrote.")
        findings, keys = (
            records.read(folder / DISCOVERY_FILE).get("findings"),
            {"kind", "label", "status", "column", "description"},
        )
        if not isinstance(findings, list) or not all(
            isinstance(each, dict) and keys <= each.keys() for each in findings
        ):
            raise InputError(f"{folder / DISCOVERY_FILE} holds no list of findings. Run `unshortcut discover` again.")
        return cls(folder, findings)

    @classmethod
    def behind(cls, data: object) -> Self | None:
        """The discovery whose manifest DATA is, if it is one."""
        path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        folder = path and (path.parent if path.name == MANIFEST_FILE else path)
        return (
            cls.read(folder)
            if folder and (folder / DISCOVERY_FILE).is_file() and (folder / MANIFEST_FILE).is_file()
            else None
        )

    @property
    def files(self) -> list[Path]:
        return [self.folder / DISCOVERY_FILE, self.folder / MANIFEST_FILE]

    @property
    def confirmed(self) -> list[dict[str, Any]]:
        return [each for each in self.findings if each["status"] == "confirmed"]


def cue_names(finding: dict[str, Any]) -> list[str]:
    """The kinds of cue that were confirmed for a stored finding."""
    if "cue" not in finding:
        # The last release began a column with its cue's name, and had eight names for what is now a style.
        name = finding["column"].partition("_")[0]
        return [name if name in CUE_KINDS else "style"] if finding["status"] == "confirmed" else []
    names = (each["cue"] for each in (finding, *finding["parts"]) if each["status"] == "confirmed")
    return [name for name in dict.fromkeys(names) if name in CUE_KINDS]
