"""A style: how a picture was made. Drawn or photographed, one scanner or another, blurred, grainy or dark."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unshortcut.datasets.cues import Batch, sent
from unshortcut.datasets.groups import balancing_weights
from unshortcut.discovery.cues.registry import Sides, cue_kind
from unshortcut.discovery.probes import Probe, SideProbe
from unshortcut.discovery.restyling import QUANTILES, restyled, statistics
from unshortcut.discovery.separation import best_split

MIN_SHARE = 0.67
# A subject changes the centre and a backdrop the rim. A style changes both alike, in this share of the images.
MIN_EVERYWHERE = 0.54
# What nearly all of a class's images have may be its true look, so that must show more plainly to count.
NEARLY_ALL, PLAINLY_EVERYWHERE = 0.97, 0.7
MEASURED_IMAGES = 96
MAX_STRETCH = 1.5
# In standard deviations.
MIN_WORDED = 0.8


@dataclass(frozen=True, eq=False)
class Style:
    probe: SideProbe
    # `restyling.statistics` of pictures in this style, and of others.
    styled: Tensor
    plain: Tensor

    # The statistics hold a class's own colours too, and a model is right to use some of that.
    least_effect: ClassVar[float] = 15.0

    @property
    def words(self) -> str:
        ours, theirs = _qualities(self.styled), _qualities(self.plain)
        leads = {
            words: (
                (ours[words].mean() - theirs[words].mean()) / (ours[words].std() + theirs[words].std() + 1e-6) * 2
            ).item()
            for words in ours
        }
        clearest = sorted(leads, key=lambda words: -abs(leads[words]))[:2]
        named = [words[leads[words] < 0] for words in clearest if abs(leads[words]) >= MIN_WORDED]
        return f"share a style ({' and '.join(named)})" if named else "share a style"

    def shown_by(self, batch: Batch) -> Tensor:
        return self.probe.says_ours(batch.images)

    def add(self, batch: Batch) -> Tensor:
        return _carried(batch, self.plain, self.styled)

    def remove(self, batch: Batch) -> Tensor:
        return _carried(batch, self.styled, self.plain)

    def control(self, batch: Batch) -> Tensor:
        return restyled(batch.pictures, self.plain[sent(batch.draws % len(self.plain), self.plain)], _noise(batch))


@cue_kind("style", "style", control="the statistics of an image in another style", is_exact=False, order=4)
def find_style(sides: Sides) -> Style | None:
    textures = sides.scene.textures
    probe = SideProbe(lambda images: textures(images)[:, 0], sides.ours[: sides.featured], sides.theirs)
    if not probe.tells(0 if sides.is_known else MIN_SHARE):
        return None
    is_on_all = len(probe.typical[0]) >= NEARLY_ALL * len(sides.ours[: sides.featured])
    if not sides.is_known and not _is_everywhere(sides, PLAINLY_EVERYWHERE if is_on_all else MIN_EVERYWHERE):
        return None
    return Style(probe, *(statistics(sides.scene.pictures(each[:MEASURED_IMAGES])) for each in probe.typical))


def _is_everywhere(sides: Sides, share: float) -> bool:
    """Whether a probe that learned on the centres tells the sides apart by their rims, and the reverse."""
    both = sides.ours[: sides.featured] + sides.theirs
    is_ours = torch.arange(len(both)) < len(both) - len(sides.theirs)
    centre, rim = sides.scene.textures(both)[:, 1:].unbind(1)
    for learned, shown in ((centre, rim), (rim, centre)):
        scores = Probe(learned, both.rows, is_ours[:, None], balancing_weights(is_ours.long()))(shown, both.rows)[:, 0]
        if not best_split(scores[is_ours], scores[~is_ours]).is_wider_than(share):
            return False
    return True


def _carried(batch: Batch, source: Tensor, target: Tensor) -> Tensor:
    """Match the mean and spread of `target`, so that the pictures keep their order: the reddest stays the reddest."""
    stretch = (target.std(0, correction=0) / (source.std(0, correction=0) + 1e-3)).clamp(max=MAX_STRETCH)
    moved = target.mean(0) + (statistics(batch.pictures) - source.mean(0)) * stretch
    return restyled(batch.pictures, moved, _noise(batch))


def _noise(batch: Batch) -> Tensor:
    shape = batch.pictures.shape[1:]
    fields = [torch.randn(shape, generator=torch.Generator().manual_seed(draw)) for draw in batch.draws.tolist()]
    return sent(torch.stack(fields), batch.pictures)


def _qualities(measured: Tensor) -> dict[tuple[str, str], Tensor]:
    """What a person would notice, under the words for more and for less of it."""
    tones = measured[..., -len(QUANTILES) :]
    return {
        ("brighter", "darker"): tones[:, 0].mean(1),
        ("more colourful", "less colourful"): tones[:, 1:].abs().sum((1, 2)),
        ("higher in contrast", "lower in contrast"): tones[:, 0, -2] - tones[:, 0, 1],
        ("sharper", "softer"): measured[:, 0, 1] - measured[:, 0, 3],
        ("grainier", "less grainy"): measured[:, 0, 0],
    }
