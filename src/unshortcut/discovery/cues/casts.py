"""A colour cast: a tint over the whole picture."""

import colorsys
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unshortcut.datasets.cues import Batch, sent
from unshortcut.discovery.cues.registry import Sides, cue_kind
from unshortcut.discovery.pixels import OPPONENTS, centre_and_rim, has_background, mix, thumbnails
from unshortcut.discovery.probes import Probe
from unshortcut.discovery.separation import Split, best_split

MIN_SHARE = 0.6
STRONG_CAST_GAP = 0.78
# Sky colours only the rim and plumage only the centre. A cast shifts both alike, by at least this share.
MIN_EVERYWHERE = 0.55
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
        tints = (sent(each.tint, pictures)[..., None, None] for each in (self, target))
        ours, theirs = (tint[0] + tint[1] * tone for tint in tints)
        colour = theirs + (values[:, 1:] - ours) * (target.spread / self.spread).clamp(max=1.5)
        return mix(OPPONENTS.T, torch.cat([target.darkest + target.span * tone, colour], dim=1))


@dataclass(frozen=True, eq=False)
class Cast:
    plain: Palette
    tinted: Palette
    probe: Probe
    split: Split

    @property
    def least_effect(self) -> float:
        """Classes differ in colour by nature too, though less sharply, and a model is right to use some of that."""
        return 15.0 if self.split.is_wider_than(STRONG_CAST_GAP) else 30.0

    @property
    def words(self) -> str:
        colour = (self.tinted.tint[0] + self.tinted.tint[1] / 2) @ OPPONENTS[1:] + 1
        hue = 360 * colorsys.rgb_to_hsv(*colour.tolist())[0]
        return f"are tinted {next((name for end, name in HUES.items() if hue < end), 'red')}"

    def shown_by(self, batch: Batch) -> Tensor:
        return self.probe(_statistics(batch.pictures), batch.images.rows)[:, 0] > self.split.threshold

    def add(self, batch: Batch) -> Tensor:
        return self.plain.repaint(batch.pictures, self.tinted)

    def remove(self, batch: Batch) -> Tensor:
        return self.tinted.repaint(batch.pictures, self.plain)

    def control(self, batch: Batch) -> Tensor:
        return self.plain.repaint(batch.pictures, self.tinted._replace(tint=2 * self.plain.tint - self.tinted.tint))


@cue_kind("cast", "colour", control="the opposite change of colour", is_exact=True, order=3)
def find_cast(sides: Sides) -> Cast | None:
    marked, plain = (thumbnails(each).cpu() for each in sides.pictures)
    if marked.shape[1] != 3:
        return None
    statistics = _statistics(torch.cat([marked, plain]))
    rows = torch.cat([sides.ours.rows[: len(marked)], sides.theirs.rows[: len(plain)]])
    probe = Probe(statistics, rows, (torch.arange(len(rows)) < len(marked))[:, None])
    ours, theirs = probe(statistics, rows)[:, 0].split([len(marked), len(plain)])
    split = best_split(ours, theirs)
    if not split.is_wider_than(MIN_SHARE):
        return None
    shift = mix(OPPONENTS[1:], (marked.mean(0) - plain.mean(0))[None])[0]
    centre, rim = (shift[:, part].mean(1) for part in centre_and_rim((32, 32)))
    is_everywhere = centre @ rim >= MIN_EVERYWHERE * max(centre @ centre, rim @ rim)
    # Before one plain backdrop, the subject is all that a light or a dye can colour.
    if not (sides.is_known or is_everywhere or not (has_background(plain) or has_background(marked))):
        return None
    sets = plain[theirs <= split.threshold], marked[ours > split.threshold]
    usual, chroma = (mix(OPPONENTS[1:], each).mean((0, 2, 3)).norm() for each in sets)
    if not sides.is_known and chroma < max(MIN_CHROMA, MIN_CHROMA_RATIO * usual.item()):
        return None
    return Cast(Palette.of(sets[0]), Palette.of(sets[1]), probe, split)


def _statistics(pictures: Tensor) -> Tensor:
    """How the channels differ from each other in the shadows, the mid-tones and the lights."""
    values = thumbnails(pictures).cpu().flatten(2)
    tones, means = values.quantile(TONES, dim=2).permute(1, 2, 0), values.mean(2)
    return torch.cat([(tones - tones.mean(1, keepdim=True)).flatten(1), means / (means.sum(1, keepdim=True) + 0.05)], 1)
