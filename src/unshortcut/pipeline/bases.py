"""The one route to a model's base, for every verb."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.base_check import knowledge_of
from unshortcut.engine.removable import is_still_frozen
from unshortcut.errors import InputError
from unshortcut.models import computed
from unshortcut.models.bases.descent import Weights
from unshortcut.models.bases.published import is_published
from unshortcut.models.bases.search import Base, Search, is_from_scratch, likely_bases, name_of, stated_bases
from unshortcut.models.classifier import Classifier
from unshortcut.models.loading import ModelSource
from unshortcut.models.pruning import is_pruned
from unshortcut.records.provenance import NO_BASE, BasePin
from unshortcut.session import BoundModel, Session

BASE_FOUND = caveat("base-found")
BASE_NOT_FOUND = caveat("base-not-found")
BASE_HALF_CHECKED = caveat("base-half-checked")

_FIX = "Name the weights that MODEL was fine-tuned from with --base, or pass --base none if it began from random ones."


class BaseFinder:
    """Call it for the base, or None. One that the user names is checked at once, and any other when first wanted.

    The base has the model's architecture and none of its values. Its head is random, and the same on every call.
    """

    def __init__(self, session: Session, bound: BoundModel, given: ModelSource | None) -> None:
        self._session, self._bound, self._given = session, bound, given
        self._search = Search(bound.stored, bound.model.output_layers)
        self._problem: str | None = None
        # Whether what was found has other weights than the record's digest says.
        self.has_changed = False
        self._doubts: dict[tuple[tuple[int, ...], tuple[int, ...]], str | None] = {}
        # A method may have changed the model by the time that the base is doubted.
        layers = bound.model.output_layers
        self._head = computed.read(layers[-1]).detach().cpu().flatten(1).clone() if layers else None
        self._pin, self.is_from_scratch = bound.record.provenance.base, is_from_scratch(bound.stored)
        if isinstance(given, str) and given == NO_BASE:
            self._given, self._pin, self.is_from_scratch = None, BasePin(NO_BASE), True
        self._stated = [] if given is not None or self.is_from_scratch else stated_bases(bound.stored)
        if self._given is not None:
            self()
        elif len(self._stated) == 1 and not self._pin.name:
            # The output will have no card.
            self._pin = replace(self._pin, name=name_of(self._stated[0]))

    def __call__(self) -> Classifier | None:
        return self._model

    @property
    def pin(self) -> BasePin:
        """What the result's record says of the base, so that a later request finds it. This starts no search."""
        return self._pin

    @property
    def name(self) -> str | None:
        """What finds the base again. None for a module, and if there is no base."""
        return self._base.name if self._base else None

    @property
    def digest(self) -> str | None:
        """SHA-256 of the tensors that the base gives, the same in any form that it comes in."""
        return self._base.descent.digest if self._base else None

    def weights(self) -> Weights | None:
        """The base's own tensors, its head's too. There are none if the model began from random ones."""
        model = self._bound.model
        if self._base or not self.is_from_scratch:
            return self._base.descent.theirs if self._base else None
        # Without core rows, a removable model's backbone is as it was drawn.
        heads = {each for layer in model.output_layers for each in layer.parameters()}
        record = self._bound.record
        is_drawn = is_still_frozen(model, record) and not (record.recipe or {}).get("core_rows")
        return {name: each for name, each in model.module.named_parameters() if is_drawn and each not in heads}

    @property
    def problem(self) -> str | None:
        """Why a base that the model names cannot be had. Training must then not start from random weights."""
        return None if self._base else self._problem

    @property
    def new_parameters(self) -> list[str]:
        """The parameters that the base does not supply, such as the head's. There are none without a base."""
        names = [name for name, _ in self._bound.model.module.named_parameters()]
        return (
            [name for name in names if computed.plain_key(name) not in self._base.descent.inherited]
            if self._base
            else []
        )

    @property
    def consulted(self) -> list[str]:
        """The settings that a re-initialised copy or the base takes from the original model."""
        was_pruned = is_pruned(self._bound.model.module)
        return ["Each layer was pruned anew, to the original's share of zeros."] if was_pruned else []

    def doubt(self, removed: Images, classes: list[int]) -> str | None:
        """Why the base may have seen `removed`, or the images of `classes`, as a sentence. None if nothing shows that.

        `removed` may be empty: a base that saw them is known by the other training images too.
        """
        base, key = self(), (tuple(removed.rows.tolist()), tuple(classes))
        if base is None or self._base is None:
            return None
        if key not in self._doubts:
            images = self._bound.images
            removed = replace(images, rows=removed.rows)
            removed += images.in_split("train").of_classes(classes) - removed
            rest = images - removed - self._bound.removed
            unseen = rest.in_split("val") if len(rest.in_split("val")) else rest.in_split("test")
            if not len(unseen) and not is_published(self.name or ""):
                text = "DATA has no val rows, so the base was checked by its head alone, and not by its features."
                self._session.notes.add(BASE_HALF_CHECKED, text)
            heads = self._base.descent.spare_matrices
            sign = self._says_it_saw(self._base, removed, classes)
            sign = sign or knowledge_of(base, heads, self._head, rest.in_split("train"), removed, unseen)
            self._doubts[key] = sign and (
                f"The base {self.name or 'given'} seems to have seen the data to remove: {sign}. "
                "Name weights from before any training on DATA with --base, or pass --base none."
            )
        return self._doubts[key]

    @cached_property
    def _model(self) -> Classifier | None:
        model = self._bound.model
        return Classifier(self._base.descent.fill(model.module), model.example) if self._base else None

    @cached_property
    def _base(self) -> Base | None:
        base = self._find()
        if base is None:
            return None
        if self._pin.digest == base.descent.digest:
            self._pin = replace(base.pin if base.name else self._pin, saw=base.pin.saw | self._pin.saw)
        elif self._pin.digest is None or self._is_chosen(base):
            self._pin = base.pin
        else:
            self.has_changed = True
            self._problem = (
                f"The base {base.name or 'given'} is not the one that the model's record names: its weights have "
                "changed. Name the earlier ones with --base, or pass --base none to train from random weights."
            )
            return None
        return base

    def _is_chosen(self, base: Base) -> bool:
        """Whether the user named another base on purpose. A checkpoint may have overwritten the recorded one."""
        recorded = Path(self._pin.name) if self._pin.name and self._pin.name != base.name else None
        is_still_there = recorded is not None and (recorded.exists() or not recorded.is_absolute())
        is_public = base.name is not None and not Path(base.name).is_absolute()
        return self._given is not None and (is_public or is_still_there or not self._bound.record.exact)

    def _says_it_saw(self, base: Base, removed: Images, classes: list[int]) -> str | None:
        """What the base's own record and class names tell. The files in its store are compared in `claims`."""
        record, ours = base.record, self._bound.classes
        learned = {*base.names} - ({*record.forgotten_classes} if record.exact else set())
        # A published base shares a few names with any model, by chance.
        if not (record.job or 2 * len(learned & {*ours.names}) > len(learned)):
            return None
        if names := sorted(learned & {ours.names[index] for index in classes}):
            return f"it was trained with the class {names[0]!r}"
        if record.job and not record.provenance.rows and learned & {ours.names[index] for index in removed.present}:
            return "it was trained on the same classes, and no private store beside it says on which images"
        return None

    def _find(self) -> Base | None:
        stored, search, notes = self._bound.stored, self._search, self._session.notes
        if self._given is not None:
            if base := search.among([self._given]):
                return base
            raise InputError(f"{search.failure} {_FIX}")
        if self.is_from_scratch or not self._bound.model.has_weights:
            return None
        if base := search.among(self._stated):
            return base
        if base := search.among(likely_bases(stored)):
            notes.add(BASE_FOUND, f"The model descends from {base.name}, so that is taken as its base.")
            return base
        if search.itself:
            notes.add(BASE_NOT_FOUND, f"The model is {search.itself} itself, unchanged, so it has no base.")
            return None
        if self._stated:
            self._problem = f"{search.failure} {_FIX}"
        if search.failures:
            tried = f" Nor can {', '.join(list(search.failures)[1:])}." if len(search.failures) > 1 else ""
            notes.add(BASE_NOT_FOUND, f"{search.failure}{tried} {_FIX}")
        return None
