"""Joining DATA's labels to a model's outputs, by name and never by position."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from unshortcut.datasets.readers.cells import whole_number
from unshortcut.datasets.readers.csv_table import clean_name, read_csv
from unshortcut.errors import InputError, unknown

LabelMap = str | os.PathLike[str] | Mapping[str, str | int] | None
# Stanford Dogs and others add the words to the folder's name.
_SYNSET = re.compile(r"(n\d{8})(?:[-_ ].*)?")
# Libraries word a few of the thousand names differently.
_AGREEING = 0.8


def read_label_map(source: LabelMap) -> dict[str, str]:
    if source is None or isinstance(source, Mapping):
        return {
            clean_name(str(label)): output if isinstance(output, str) else f"#{output}"
            for label, output in (source or {}).items()
        }
    table = read_csv(Path(source), required=("label", "model_label"))
    joined: dict[str, str] = {}
    for row, label, output in zip(table.index, table["label"], table["model_label"], strict=True):
        if joined.setdefault(clean_name(label), output) != output:
            raise InputError(f"{source}, row {row}: {label!r} is mapped to two outputs. Keep one row.")
    return joined


class Synsets:
    """Maps between ImageNet's WordNet ids, such as n01440764, and its class names, such as tench."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._synsets = list(map(_synset, names))

    def outputs(self, name: str) -> list[int]:
        if not (synset := _synset(name)):
            return [index for index, own in enumerate(self._synsets) if own and _words(name) <= _words_of(own)]
        if any(self._synsets):
            return [index for index, own in enumerate(self._synsets) if own == synset]
        if self._is_imagenet:
            return [index for index, own in enumerate(_imagenet().label_names()) if own == synset]
        words = _words_of(synset)
        return [index for index, own in enumerate(self._names) if _words(own) <= words]

    @cached_property
    def _is_imagenet(self) -> bool:
        """The outputs are ImageNet's thousand in their usual order, or a thousand without names."""
        if len(self._names) != _imagenet().num_classes():
            return False
        agreeing = (
            name in (str(index), f"LABEL_{index}") or bool(_words(name) & _words_of(synset))
            for index, (name, synset) in enumerate(zip(self._names, _imagenet().label_names(), strict=True))
        )
        return sum(agreeing) >= _AGREEING * len(self._names)


def _synset(name: str) -> str | None:
    found = _SYNSET.fullmatch(name)
    return found[1] if found else None


def _words(name: str) -> set[str]:
    return {word.strip() for word in name.casefold().replace("_", " ").split(",")}


def _words_of(synset: str) -> set[str]:
    try:
        return _words(_imagenet().label_name_to_description(synset))
    except KeyError:
        return set()


@cache
def _imagenet() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo()


class ClassNames:
    """A model's output names, and the ways that a user may refer to them."""

    def __init__(self, names: Sequence[str], label_map: Mapping[str, str] | None = None) -> None:
        self.names = [clean_name(name) for name in names]
        self._label_map = label_map or {}
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._synonyms: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            self._exact[name].append(index)
            # ImageNet's names are lists: "goldfinch, Carduelis carduelis".
            for synonym in name.split(", "):
                self._synonyms[synonym].append(index)

    @property
    def are_placeholders(self) -> bool:
        """Whether the outputs are only numbered, as a `Trainer` leaves them unless it is given names."""
        return all(name in (str(index), f"#{index}", f"LABEL_{index}") for index, name in enumerate(self.names))

    def __len__(self) -> int:
        return len(self.names)

    def index(self, label: str, fix: str = "") -> int:
        """The output that a label means: through the label map, by name, by synonym or as `#14`."""
        label = clean_name(label)
        return self.output(self._label_map.get(label, label), fix)

    def output(self, name: str, fix: str = "") -> int:
        """The output with this name, whatever the label map says."""
        name = clean_name(name)
        matches = self._matches(name)
        if len(matches) > 1:
            choices = " or ".join(f"#{index}" for index in matches)
            raise InputError(f"The model has several outputs named {name!r}. Name one as {choices}.")
        if matches:
            return matches[0]
        if name.startswith("#") and name[1:].isdecimal():
            if int(name[1:]) >= len(self):
                raise InputError(f"There is no output {name}: the model has #0 to #{len(self) - 1}.")
            return int(name[1:])
        if self.are_placeholders:
            fix = "The model does not name its classes. Give them with --labels FILE, one a line in output order."
            fix += " Or join DATA's labels to these with --label-map."
        raise unknown("class", name, [*self.names, *self._label_map], fix)

    def _matches(self, name: str) -> list[int]:
        found = self._exact.get(name) or self._synonyms.get(name) or self._exact.get(whole_number(name))
        return found or self._synsets.outputs(name)

    @cached_property
    def _synsets(self) -> Synsets:
        return Synsets(self.names)

    def name(self, index: int) -> str:
        """A name that `output` turns back into this index."""
        return self.names[index] if len(self._exact[self.names[index]]) == 1 else f"#{index}"

    def find(self, label: str) -> int | None:
        """As `index`, or None for a label that means no single output."""
        with suppress(InputError):
            return self.index(label)
        return None
