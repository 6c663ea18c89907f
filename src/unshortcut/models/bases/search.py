"""Finding a model's base: the one that the user names, that the model names, or that it resembles."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from unshortcut.errors import InputError
from unshortcut.models.bases import published
from unshortcut.models.bases.descent import Descent, trace_descent
from unshortcut.models.bases.sources import named_on_card, read_source
from unshortcut.models.hub import Address
from unshortcut.models.loading import ModelSource
from unshortcut.models.stored import StoredModel
from unshortcut.records import Record
from unshortcut.records.provenance import NO_BASE, BasePin

# An architecture may have dozens of published weights, of hundreds of megabytes each.
MAX_DOWNLOADS = 3


@dataclass(frozen=True)
class Base:
    # What finds it again. None for a module.
    name: str | None
    descent: Descent
    # The hub commit that was read.
    revision: str | None = None
    # Its own record, if it is one of our models: whole if its store is at hand, and else the public part.
    record: Record = field(default_factory=Record)
    # Its classes, if it states any.
    names: list[str] = field(default_factory=list)

    @property
    def pin(self) -> BasePin:
        made, history = self.record.provenance, self.record.history
        saw = made.base.saw | (made.rows.hashes if made.rows else set())
        if not self.record.exact:
            saw |= {each for request in history for each in (*request.images, *request.class_images)}
        return BasePin(self.name, self.descent.digest, self.revision, saw)


@dataclass
class Search:
    """Tries sources for one model, and keeps why each would not do."""

    stored: StoredModel
    head: Collection[nn.Module]
    failures: dict[str, str] = field(default_factory=dict)
    # The source that held the model's very weights, if one did.
    itself: str | None = None

    def among(self, sources: Sequence[ModelSource]) -> Base | None:
        """Of those at hand, the one whose early layers are most like the model's. Else the first download that fits."""
        named = [each for source in sources for each in self._versions(source) if str(each) not in self.failures]
        remote = [each for each in named if _is_published(each) and not published.is_on_disk(str(each))]
        found = [base for each in named if each not in remote and (base := self._try(each))]
        for each in remote[:MAX_DOWNLOADS]:
            if not found and not self.itself and (base := self._try(each)):
                found.append(base)
        return None if self.itself else max(found, key=lambda base: base.descent.likeness, default=None)

    @property
    def failure(self) -> str:
        name, cause = next(iter(self.failures.items()))
        return f"The base {name} cannot be used: {cause}."

    def _versions(self, source: ModelSource) -> Sequence[ModelSource]:
        try:
            found = published.versions(str(source)) if _is_published(source) else [source]
            if not found:
                raise InputError("no weights are published for it")
        except InputError as error:
            self.failures[str(source)] = str(error).rstrip(".")
            return []
        return found

    def _try(self, source: ModelSource) -> Base | None:
        name = name_of(source)
        try:
            read = read_source(source, self.stored)
            descent = trace_descent(self.stored.module, self.head, read.weights)
            if descent.is_same:
                self.itself = name or "given"
                raise InputError("it is the model itself")
            if read.has_config and self.stored.names and set(self.stored.names) <= set(read.names):
                raise InputError("it was trained on the model's own classes, so it knows whatever the model knows")
            if not descent.holds:
                raise InputError("the model's weights do not descend from it")
        except InputError as error:
            self.failures[name or "given"] = str(error).rstrip(".")
            return None
        name = Address.parse(name).name if name and read.revision else name
        return Base(name, descent, read.revision, read.record, read.names)


def with_published_weights(stored: StoredModel, head: Collection[nn.Module]) -> nn.Module:
    """The architecture with its library's default weights, for a model that itself began from random ones."""
    name = next(iter(published.candidates(stored)), None)
    if name is None:
        raise InputError("No pretrained weights are known for the model's architecture. Leave out --pretrained.")
    try:
        descent = trace_descent(stored.module, head, published.fetch(name, stored)[0])
    except InputError as error:
        raise InputError(f"The weights {name} cannot be used: {error}. Check the network.") from error
    if 2 * sum(map(Tensor.numel, descent.inherited.values())) < sum(map(Tensor.numel, stored.module.parameters())):
        raise InputError(f"The weights {name} do not fit the model's layers. Leave out --pretrained.")
    return descent.fill(stored.module)


def name_of(source: ModelSource) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return str(path.absolute() if path.exists() else source)


def is_from_scratch(stored: StoredModel) -> bool:
    if named := stored.record.provenance.base.name:
        return named == NO_BASE
    return not (stored.record.recipe or {}).get("pretrained", True)


def stated_bases(stored: StoredModel) -> list[str]:
    """What the model's record, adapter config or card says that it was fine-tuned from."""
    if (pin := stored.record.provenance.base).name:
        return [f"{pin.name}@{pin.revision}" if pin.revision else pin.name]
    if stored.adapted:
        return [stored.adapted]
    if (stored.record.recipe or {}).get("pretrained") and "." in (stored.format.architecture or ""):
        return [str(stored.format.architecture)]
    folder = getattr(stored.module, "name_or_path", None)
    address = stored.address or (folder if folder and Path(folder).is_dir() else None)
    return named_on_card(address) if address else []


def likely_bases(stored: StoredModel) -> list[str]:
    """transformers remembers where a module was loaded from, and its older configs keep that."""
    remembered = stored.loaded_from or (None if stored.address else getattr(stored.module, "name_or_path", None))
    return [*([remembered] if remembered else []), *published.candidates(stored)]


def _is_published(source: ModelSource) -> bool:
    return isinstance(source, str) and not Path(source).exists() and published.is_published(source)
