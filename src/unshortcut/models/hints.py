"""What the flags say about a model that cannot describe itself: its class names and its preprocessing."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from unshortcut import records
from unshortcut.caveats import Notes
from unshortcut.errors import InputError, first_line, unknown
from unshortcut.preprocessing import Preprocessing

PathLike = str | os.PathLike[str]
Labels = PathLike | Sequence[str] | None
Preprocess = PathLike | Mapping[str, Any] | None


@dataclass(frozen=True)
class ModelHints:
    """What a bare checkpoint or module cannot say about itself."""

    arch: str | None = None
    labels: Labels = None
    size: int | None = None
    preprocess: Preprocess = None

    def names(self) -> list[str] | None:
        source = self.labels
        if not isinstance(source, str | os.PathLike):
            return None if source is None else list(map(str, source))
        try:
            text = Path(source).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read --labels {source} as UTF-8 text: {first_line(error)}.") from error
        if not text.strip():
            raise InputError(f"--labels {source} is empty. Give one class name a line, in output order.")
        if Path(source).suffix.lower() == ".json":
            return _json_names(text, source)
        return [line.strip() for line in text.splitlines() if line.strip()]

    def preprocessing(self, defaults: Mapping[str, Any], notes: Notes | None) -> Preprocessing:
        source = self.preprocess or {}
        given = dict(source) if isinstance(source, Mapping) else records.read_json(Path(source))
        is_timm_config = "pretrained_cfg" in given
        given = given["pretrained_cfg"] or {} if is_timm_config else given
        if not isinstance(given, Mapping):
            raise InputError("pretrained_cfg in --preprocess must hold keys such as mean and std.")
        given, keys = dict(given), asdict(Preprocessing())
        if "tag" not in given and "classifier" not in given:
            # A whole timm config has many other keys. In a hand-written file, a stray one is a typo.
            for key in given.keys() - keys:
                raise unknown("--preprocess key", key, keys)
        if self.size is not None:
            channels = Preprocessing.from_config({**defaults, **given}, "--preprocess").input_size[0]
            given["input_size"] = (channels, self.size, self.size)
        preprocessing = Preprocessing.from_config({**defaults, **given}, "--size or --preprocess")
        assumed = [f"{key}={getattr(preprocessing, key)}" for key in keys if key not in {*given, "crop_mode"}]
        if assumed and notes is not None:
            notes.add(f"Assumed {', '.join(assumed)}. Set them with --size and --preprocess.")
        return preprocessing


def _json_names(text: str, source: PathLike) -> list[str]:
    """A list, `id2label`, `class_to_idx`, or Keras's ImageNet index, whose entries are [synset, name]."""
    try:
        content = json.loads(text)
        if isinstance(content, dict):
            if all(isinstance(value, int) for value in content.values()):
                content = {str(index): name for name, index in content.items()}
            content = [content[str(index)] for index in range(len(content))]
        if not isinstance(content, list) or not content:
            raise ValueError
        return [str(name[-1] if isinstance(name, list) else name) for name in content]
    except (ValueError, LookupError, RecursionError) as error:
        raise InputError(
            f"--labels {source} must hold a list of class names in output order, or names by index from 0."
        ) from error
