"""What we keep inside a weights file, where no loader looks: the mark of its private store, and a description.

A safetensors file has it in its header. A pickled state dict has it as an attribute, as torch keeps the layers'
versions, since one more key would fail a strict `load_state_dict`.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from unshortcut.errors import InputError

_KEY, _VERSION = "unshortcut", 1


@dataclass(frozen=True)
class Tag:
    mark: str | None = None
    # A bare checkpoint's `arch`, `labels` and `preprocess`.
    checkpoint: dict[str, Any] | None = None

    @classmethod
    def among(cls, metadata: Mapping[str, Any], file: Path) -> Self:
        if _KEY not in metadata:
            return cls()
        try:
            content = json.loads(metadata[_KEY])
            if content["format_version"] == _VERSION:
                return cls(content["mark"], content["checkpoint"])
        except (ValueError, TypeError, KeyError):
            pass
        raise InputError(f"The {_KEY!r} entry in {file} is damaged or of a later release. Upgrade unshortcut.")

    def added_to(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """`metadata` with this tag in place of any earlier one."""
        others = {key: value for key, value in metadata.items() if key != _KEY}
        return others if self == Tag() else others | {_KEY: json.dumps({"format_version": _VERSION, **asdict(self)})}


def header_of(file: Path) -> dict[str, str]:
    with safe_open(file, "pt") as opened:
        return opened.metadata() or {}


def mark_in(folder: Path) -> str | None:
    """The mark in the weights of a timm or transformers folder."""
    for file in _weight_files(folder):
        try:
            mark = Tag.among(header_of(file), file).mark
        except (OSError, SafetensorError):
            # The model has loaded, so this file is not one of its own.
            continue
        if mark:
            return mark
    return None


def mark_files(folder: Path, mark: str | None) -> None:
    """Mark every shard that transformers wrote. Its `save_pretrained` takes no metadata."""
    for file in _weight_files(folder) if mark else ():
        marked = file.with_suffix(".marked")
        save_file(load_file(file), marked, Tag(mark).added_to(header_of(file)))
        marked.replace(file)


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))
