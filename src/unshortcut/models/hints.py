"""What the flags say about a model, and how that is joined with what the model says of itself."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unshortcut import records
from unshortcut.caveats import Notes, caveat
from unshortcut.errors import InputError, first_line, unknown
from unshortcut.preprocessing import Preprocessing
from unshortcut.records import Record

PathLike = str | os.PathLike[str]
Labels = PathLike | Sequence[str] | None
Preprocess = PathLike | Mapping[str, Any] | None

ASSUMED = caveat("preprocessing-assumed")
OVERRIDDEN = caveat("preprocessing-overridden")
RENAMED = caveat("classes-renamed")
CONFLICT = caveat("labels-conflict", "refused")

_KEYS = tuple(asdict(Preprocessing()))


@dataclass(frozen=True)
class ModelHints:
    """What a bare checkpoint or module cannot say about itself."""

    arch: str | None = None
    labels: Labels = None
    size: int | None = None
    preprocess: Preprocess = None
    # Whether they describe another model, and so serve only where this one says nothing.
    is_borrowed: bool = False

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

    def names_with(self, saved: list[str] | None, record: Record, origin: object, notes: Notes) -> list[str] | None:
        """--labels may give a model's outputs other names. It may not move a name to another output."""
        given = self.names()
        # One name is that of a single logit, which stands for two classes.
        if given is None or not saved or saved[0] == "LABEL_0" or given[1:] == saved:
            return given or saved
        dropped = {each.index for each in record.dropped_outputs}
        if len(given) == len(saved) + len(dropped):
            given = [name for index, name in enumerate(given) if index not in dropped]
        spare = [f"#{index}" for index in range(len(given), len(saved))]
        if self.is_borrowed or saved in (given, given + spare) or (len(given) == 1 and given == saved[1:]):
            return saved
        fix = "Leave --labels out. If DATA calls the classes otherwise, join them with --label-map."
        for index, name in enumerate(given):
            if name in saved and saved[index : index + 1] != [name]:
                notes.add(
                    CONFLICT,
                    f"--labels has {name!r} as output {index}, and {origin} has it as {saved.index(name)}. {fix}",
                )
        if record.forgotten_classes:
            notes.add(CONFLICT, f"--labels differs from the names under which {origin} has forgotten classes. {fix}")
        old, new = next((pair for pair in zip(saved, given, strict=False) if pair[0] != pair[1]), (None, None))
        if new is not None:
            notes.add(RENAMED, f"--labels replaces the class names of {origin}: {old!r} is now {new!r}.")
        return given

    def preprocessing(
        self,
        defaults: Mapping[str, Any],
        notes: Notes | None,
        saved: Mapping[str, Any] | None = None,
        origin: object = "the model",
    ) -> Preprocessing:
        """The flags override the settings `saved` with the model, which override its architecture's `defaults`."""
        saved = {key: value for key, value in (saved or {}).items() if key in (*_KEYS, "size") and value is not None}
        given = self._settings()
        channels = Preprocessing.from_config({**defaults, **saved, **given}, "--preprocess").input_size[0]
        if "size" in saved:
            saved["input_size"] = (channels, *saved.pop("size"))
        if self.size is not None:
            given["input_size"] = (channels, self.size, self.size)
        given = {key: value for key, value in given.items() if not (self.is_borrowed and key in saved)}
        preprocessing = Preprocessing.from_config({**defaults, **saved, **given}, "--size or --preprocess")
        if notes is None:
            return preprocessing
        stated = Preprocessing.from_config({**defaults, **given, **saved}, origin)
        if changed := [key for key in _KEYS if _differ(getattr(preprocessing, key), getattr(stated, key))]:
            used, passed = (
                ", ".join(f"{key}={getattr(each, key)}" for key in changed) for each in (preprocessing, stated)
            )
            notes.add(OVERRIDDEN, f"The flags' {used} is used, where {origin} has {passed}.")
        if assumed := [
            f"{key}={getattr(preprocessing, key)}" for key in _KEYS if key not in {*given, *saved, "crop_mode"}
        ]:
            notes.add(ASSUMED, f"Assumed {', '.join(assumed)}. Set them with --size and --preprocess.")
        return preprocessing

    def _settings(self) -> dict[str, Any]:
        source = self.preprocess or {}
        given = dict(source) if isinstance(source, Mapping) else records.read_json(Path(source))
        given = given["pretrained_cfg"] or {} if "pretrained_cfg" in given else given
        if not isinstance(given, Mapping):
            raise InputError("pretrained_cfg in --preprocess must hold keys such as mean and std.")
        if "tag" not in given and "classifier" not in given:
            # A whole timm config has many other keys. In a hand-written file, a stray one is a typo.
            for key in given.keys() - set(_KEYS):
                raise unknown("--preprocess key", key, _KEYS)
        return {key: given[key] for key in _KEYS if given.get(key) is not None}


def names_by_index(content: Any, by_name: bool) -> list[str]:
    """From a list, an `id2label`, or with `by_name` a `class_to_idx`. Keras's entries are [synset, name]."""
    if isinstance(content, Mapping):
        places = (
            {str(index): name for name, index in content.items()}
            if by_name
            else {str(k): v for k, v in content.items()}
        )
        content = [places[str(index)] for index in range(len(content))]
    if not isinstance(content, list) or not content:
        raise ValueError
    return [str(name[-1] if isinstance(name, list) else name) for name in content]


def _json_names(text: str, source: PathLike) -> list[str]:
    try:
        content = json.loads(text)
        by_name = isinstance(content, dict) and all(isinstance(value, int) for value in content.values())
        return names_by_index(content, by_name)
    except (ValueError, LookupError, RecursionError) as error:
        raise InputError(
            f"--labels {source} must hold a list of class names in output order, or names by index from 0."
        ) from error


def _differ(ours: Any, theirs: Any) -> bool:
    return (
        ours != theirs
        if isinstance(ours, str) or np.shape(ours) != np.shape(theirs)
        else not np.allclose(ours, theirs, rtol=0, atol=1e-4)
    )
