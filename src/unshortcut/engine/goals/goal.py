"""The interface between a hyperparameter search and a job's goal."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from unshortcut.caveats import Caveat
from unshortcut.engine.network import Predict
from unshortcut.engine.removable import RemovableHead


@dataclass(frozen=True)
class Check:
    """One evaluation of the model on validation images."""

    score: float
    figures: dict[str, float]
    # Sentences on what is wrong. The goal is met when there are none.
    missed: list[str] = field(default_factory=list)
    # More steps are of no use.
    finished: bool = False
    # Nothing else suffered noticeably.
    clean: bool = False
    collapsed: bool = False

    @property
    def met(self) -> bool:
        return not self.missed

    @property
    def rank(self) -> tuple[bool, float]:
        return self.met, self.score


NOT_FINITE = Check(-1e9, {}, ["The model's outputs are not finite. Lower lr."], collapsed=True)


class Goal(Protocol):
    """It is made with the original model's `Predict`, so a check means the same whenever it is asked for."""

    check_every: int

    def is_promising(self, predict: Predict) -> bool:
        """A cheap test of whether a full check is worth running."""

    def check(self, predict: Predict) -> Check: ...


@dataclass
class Outcome:
    """What a method returns. The weights that it chose are in the job's model."""

    check: Check
    # Options that were found on validation data.
    chosen: dict[str, Any] = field(default_factory=dict)
    search: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    # For retrained weights: the settings from which `rebuild` reproduces them, as JSON.
    plan: dict[str, Any] | None = None
    # For a removable model.
    removable_head: RemovableHead | None = None
    # A removable model's recipe, if it has changed: it names the backbone that the head belongs to.
    recipe: dict[str, Any] | None = None
    # Signs that such weights took something from the original, or from other rows, after all.
    doubts: Sequence[Caveat] = ()
    # The choices in `plan` that depended on the original model, in words, such as "when to stop".
    consulted: tuple[str, ...] = ()
    # The weights are from a whole, unchanged run of the user's trainer, or of the recorded recipe on all of its rows.
    full_run: Literal["recipe", "trainer"] | None = None
    # The attacker that the method is built to withstand. An exact result withstands both.
    access: Literal["outputs", "weights"] = "outputs"
    # The weights were fitted on validation images, so those are no longer unseen.
    fitted_on_val: bool = False
    # Validation images chose something that `search` does not list.
    selected_on_val: bool = False
    # The record's keys on what the classes that stay lost. `engine.verdict.judged` fills it.
    accuracy: dict[str, Any] = field(default_factory=dict)

    @property
    def is_retrained(self) -> bool:
        """Whether the weights were made without the original's. `pipeline.claims` decides if that makes them exact."""
        return bool(self.plan or self.removable_head)
