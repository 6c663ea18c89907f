"""A colour cast: a tint over the whole picture."""

import colorsys
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.discovery.cues.traits import Kind
from unshortcut.discovery.pixels import OPPONENTS, mix, thumbnails
from unshortcut.discovery.probes import Probe
from unshortcut.discovery.separation import Split, best_split

MIN_SHARE = 0.6
BEYOND_NATURE = 0.78
# Sky colours only the edges and fur only the middle. A cast shows in both.
MIN_SHARE_IN_PART = 0.5
MIN_CHROMA = 0.02
# Where one set is tinted, the other differs from it too. The one that lies further from grey is the odd one.
MIN_CHROMA_RATIO = 0.7
TONES = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98])
HUES = {15: "red", 45: "orange", 75: "yellow", 160: "green", 200: "cyan", 255: "blue", 285: "violet", 345: "magenta"}


class Palette(NamedTuple):
    """A set of pictures' range of brightness, their colour at its two ends, and the colour's spread around that."""

    darkest: Tensor
    span: Tensor
    tint: Tensor
    spread: Tensor

    @classmethod
    def of(cls, pictures: Tensor) -> "Palette":
        values = mix(OPPONENTS, thumbnails(pictures)).transpose(0, 1).flatten(1)
        darkest, brightest = values[0].quantile(torch.tensor([0.01, 0.99]))
        span = (brightest - darkest).clamp(min=0.05)
        tone = (values[0] - darkest) / span
        centred = tone - tone.mean()
        slope = values[1:] @ centred / (centred @ centred + 1e-6)
        tint = torch.stack([values[1:].mean(1) - slope * tone.mean(), slope])
        return cls(darkest, span, tint, (values[1:] - tint[0, :, None] - tint[1, :, None] * tone).std() + 1e-3)

    def repaint(self, pictures: Tensor, target: "Palette") -> Tensor:
        values = mix(OPPONENTS, pictures)
        tone = (values[:, :1] - self.darkest) / self.span
        ours, theirs = (each.tint[0, :, None, None] + each.tint[1, :, None, None] * tone for each in (self, target))
        colour = theirs + (values[:, 1:] - ours) * (target.spread / self.spread).clamp(max=1.5)
        return mix(OPPONENTS.T, torch.cat([target.darkest + target.span * tone, colour], dim=1))


@dataclass(frozen=True, eq=False)
class Cast:
    plain: Palette
    tinted: Palette
    probe: Probe
    split: Split

    kind: ClassVar[Kind] = "colour"
    name: ClassVar[str] = "cast"

    @property
    def least_effect(self) -> float:
        """Classes differ in colour by nature too, though less sharply, and a model is right to use some of that."""
        return 15.0 if self.split.is_wider_than(BEYOND_NATURE) else 30.0

    @property
    def words(self) -> str:
        colour = (self.tinted.tint[0] + self.tinted.tint[1] / 2) @ OPPONENTS[1:] + 1
        hue = 360 * colorsys.rgb_to_hsv(*colour.tolist())[0]
        return f"are tinted {next((name for end, name in HUES.items() if hue < end), 'red')}"

    def shown_by(self, pictures: Tensor) -> Tensor:
        return (
            self.probe(_statistics(pictures), torch.zeros(len(pictures), dtype=torch.long))[:, 0] > self.split.threshold
        )

    def add(self, pictures: Tensor, draws: Tensor) -> Tensor:
        return self.plain.repaint(pictures, self.tinted)

    def remove(self, pictures: Tensor) -> Tensor:
        return self.tinted.repaint(pictures, self.plain)

    def control(self, pictures: Tensor, draws: Tensor) -> Tensor:
        """The opposite tint."""
        return self.plain.repaint(pictures, self.tinted._replace(tint=2 * self.plain.tint - self.tinted.tint))


def find_cast(marked: Tensor, plain: Tensor) -> Cast | None:
    if marked.shape[1] != 3:
        return None
    pictures, sizes = thumbnails(torch.cat([marked, plain])), [len(marked), len(plain)]
    rows = torch.arange(len(pictures))

    def fitted(part: Tensor | None) -> tuple[Probe, Tensor, Tensor]:
        statistics = _statistics(pictures, part)
        probe = Probe(statistics, rows, (rows < len(marked))[:, None])
        ours, theirs = probe(statistics, rows)[:, 0].split(sizes)
        return probe, ours, theirs

    probe, ours, theirs = fitted(None)
    split = best_split(ours, theirs)
    if not split.is_wider_than(MIN_SHARE):
        return None
    middle = F.pad(torch.ones(16, 16, dtype=torch.bool), [8] * 4)
    if not all(best_split(*fitted(part)[1:]).is_wider_than(MIN_SHARE_IN_PART) for part in (middle, ~middle)):
        return None
    sets = plain[theirs <= split.threshold], marked[ours > split.threshold]
    usual, chroma = (mix(OPPONENTS[1:], each).mean((0, 2, 3)).norm() for each in sets)
    if chroma < max(MIN_CHROMA, MIN_CHROMA_RATIO * usual.item()):
        return None
    return Cast(Palette.of(sets[0]), Palette.of(sets[1]), probe, split)


def _statistics(pictures: Tensor, part: Tensor | None = None) -> Tensor:
    """How the channels differ from each other in the shadows, the mid-tones and the lights."""
    small = thumbnails(pictures)
    values = small.flatten(2) if part is None else small[:, :, part]
    tones, means = values.quantile(TONES, dim=2).permute(1, 2, 0), values.mean(2)
    return torch.cat([(tones - tones.mean(1, keepdim=True)).flatten(1), means / (means.sum(1, keepdim=True) + 0.05)], 1)
