"""What discovery returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.traits import Kind, Trait
from unshortcut.discovery.scene import Detect

SHOWN_IMAGES = 8


class Exhibit(NamedTuple):
    """A row of pictures for the report, each with the class that the model gives it."""

    title: str
    pictures: Tensor
    predictions: Tensor


@dataclass(eq=False)
class Finding:
    kind: Kind
    # The output that the cue stands for, and its name in DATA.
    output: int
    label: str
    description: str
    column: str
    # The percentages of the class's images and of the others that show it.
    shares: tuple[float, float]
    # None where the column is one of DATA's own.
    detect: Detect | None
    examples: Images | None = None
    trait: Trait | None = None
    is_confirmed: bool = False
    effect: float | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Higher is stronger."""
        strength = self.shares[0] - self.shares[1] if self.effect is None else self.effect
        return self.is_confirmed, self.effect is not None, strength

    @property
    def described(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "label": self.label,
            "status": "confirmed" if self.is_confirmed else "suspected",
            "description": self.description,
            "column": self.column,
            "effect": None if self.effect is None else round(self.effect, 1),
            "share_in_class": round(self.shares[0], 1),
            "share_elsewhere": round(self.shares[1], 1),
            "evidence": self.evidence,
        }
