"""What every suspected cue in the pixels can do."""

from typing import Literal, Protocol

from torch import Tensor

from unshortcut.datasets.cues import Change

Kind = Literal["property", "mark", "colour", "surround", "slice"]

# In points of predictions that follow the cue, beyond the control.
MIN_EFFECT = 10.0


class Trait(Change, Protocol):
    """A cue that can be carried to other pictures and tested."""

    @property
    def kind(self) -> Kind: ...

    @property
    def name(self) -> str:
        """One word, for its column."""

    @property
    def words(self) -> str:
        """Completes "The images ..."."""

    @property
    def least_effect(self) -> float:
        """What an experiment must show to confirm it."""

    def control(self, pictures: Tensor, draws: Tensor) -> Tensor:
        """A change as large as `add` makes, without the cue."""
