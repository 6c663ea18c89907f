"""What discovery returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.registry import CueKind, Kind, VisualCue
from unshortcut.discovery.scene import Detect

SHOWN_IMAGES = 6
# A tested suspicion with less effect than this is folded away.
WEAK_EFFECT = 10.0


class Exhibit(NamedTuple):
    """A row of pictures for the report, each with the class that the model gives it if it was asked."""

    title: str
    pictures: Tensor
    predictions: Tensor | None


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
    detect: Detect
    examples: Images
    # DATA has the column already.
    is_column: bool = False
    cue: VisualCue | None = None
    cue_kind: CueKind | None = None
    # Putting the cue on and taking it off both moved the model.
    is_two_way: bool = False
    # Other findings that part the same images.
    parts: list["Finding"] = field(default_factory=list)
    is_confirmed: bool = False
    effect: float | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)

    @property
    def needs_column(self) -> bool:
        """No image of DATA has an edit."""
        return not self.is_column and self.kind != "edit"

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Higher is stronger."""
        strength = self.shares[0] - self.shares[1] if self.effect is None else self.effect
        return self.is_confirmed, self.effect is not None, strength

    @property
    def confirmed_cues(self) -> list["Finding"]:
        return [each for each in (self, *self.parts) if each.cue and each.is_confirmed]

    @property
    def is_weak(self) -> bool:
        """Not worth a reader's time. Most classes' files differ in size, because their subjects do in detail."""
        if self.is_confirmed or self.kind in ("source", "slice", "edit", "suspicion"):
            return False
        return self.evidence.get("fact") == "file_size" if self.effect is None else self.effect < WEAK_EFFECT

    @property
    def described(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "label": self.label,
            "status": "confirmed" if self.is_confirmed else "suspected",
            "description": self.description,
            "column": None if self.kind == "edit" else self.column,
            "effect": None if self.effect is None else round(self.effect, 1),
            "share_in_class": round(self.shares[0], 1),
            "share_elsewhere": round(self.shares[1], 1),
            "evidence": self.evidence,
            "cue": self.cue_kind and self.cue_kind.name,
            "own_column": self.is_column and self.kind != "suspicion",
            "weak": self.is_weak,
            "parts": [
                {key: value for key, value in part.described.items() if key not in ("column", "own_column", "parts")}
                for part in self.parts
            ],
        }
