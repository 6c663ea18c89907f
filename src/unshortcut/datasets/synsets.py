"""ImageNet's classes have two kinds of name: a WordNet id, or synset, such as n01440764, and words such as tench."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

# Stanford Dogs and others add the words to the folder's name.
_SYNSET = re.compile(r"(n\d{8})(?:[-_ ].*)?")
# Libraries word a few of the thousand names differently.
_AGREEING = 0.8


class Synsets:
    """Joins one kind of name to a model whose outputs have the other kind."""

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
