"""What every kind of cue can do, and the list of them. One contract test runs over that list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol, TypeVar

from torch import Tensor

from unshortcut.datasets.cues import Batch, Change
from unshortcut.datasets.images import Images
from unshortcut.discovery.scene import Scene

Kind = Literal[
    "mark", "colour", "style", "surround", "framing", "source", "property", "slice", "concept", "edit", "suspicion"
]

# In points of predictions that follow the cue, beyond the control.
MIN_EFFECT = 10.0
# A border or a framing must be this much more common in its class than elsewhere.
MIN_SHARE = 0.4
COMPARED_IMAGES = 192


class VisualCue(Change, Protocol):
    """It says which images have it, puts it on, takes it off, and has a control."""

    @property
    def words(self) -> str:
        """Completes "The images ..."."""

    @property
    def least_effect(self) -> float:
        """What an experiment must show to confirm it."""

    def shown_by(self, batch: Batch) -> Tensor: ...

    def control(self, batch: Batch) -> Tensor:
        """A change as large as `add` makes, without the cue."""


@dataclass(frozen=True, eq=False)
class Sides:
    """Two sets of train images to tell apart, each in random order."""

    scene: Scene
    ours: Images
    theirs: Images
    # A pass through a network is dear, so only so many of `ours` get one. Every class shares those of `theirs`.
    featured: int
    # It is known that `ours` have the cue, which only needs to be learned.
    is_known: bool = False

    @cached_property
    def pictures(self) -> tuple[Tensor, Tensor]:
        return self.scene.pictures(self.ours[:COMPARED_IMAGES]), self.scene.pictures(self.theirs[:COMPARED_IMAGES])


Find = Callable[[Sides], VisualCue | None]
Finder = TypeVar("Finder", bound=Find)


@dataclass(frozen=True)
class CueKind:
    # One word, for its column.
    name: str
    kind: Kind
    # Completes "The control is ...".
    control: str
    # An exact overlay or tint. It is sought before the others, and is the better account of the images that have it.
    is_exact: bool
    # Narrower kinds come first.
    order: int
    find: Find
    # It is a concept or an edit that the user named, and no search looks for it.
    is_required: bool = False


CUE_KINDS: dict[str, CueKind] = {}


def cue_kind(name: str, kind: Kind, *, control: str, is_exact: bool, order: int) -> Callable[[Finder], Finder]:
    """Register `find(sides)`, which returns the cue of this kind that sets `sides.ours` apart, or None."""

    def register(find: Finder) -> Finder:
        if name in CUE_KINDS:
            raise ValueError(f"Two kinds of cue are named {name!r}.")
        CUE_KINDS[name] = CueKind(name, kind, control, is_exact, order, find)
        return find

    return register
