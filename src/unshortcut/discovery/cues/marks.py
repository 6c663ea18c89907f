"""A mark: something laid over a picture, such as a watermark, a stamp or a frame, at any place and opacity."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from unshortcut.datasets.cues import Batch, sent
from unshortcut.discovery.cues.registry import MIN_EFFECT, Sides, cue_kind
from unshortcut.discovery.cues.templates import Template, find_templates
from unshortcut.discovery.pixels import detail, dilate, has_background, inpaint, placed, roughness, size_of, windows
from unshortcut.discovery.separation import best_split, split_at, spread

MIN_SHARE = 0.3
# How far the marked images' match lies above the others', in standard deviations of those.
EXACT_LEAD = 6.0
# A mark that differs each time, such as a date, leads by less. Parts of objects can too, so it must be on most images.
LOOSE_LEAD, MIN_LOOSE_SHARE = 2.5, 0.5
MAX_LOOSE_ELSEWHERE = 0.08
MIN_MATCH, MIN_MATCH_ON_PLAIN = 0.25, 0.7
# As a share of the side. A part of a centred object moves less.
MIN_MOVE = 0.125
# The variety at a fixed mark's edges, as a multiple of that around it plus a share of the edges' own strength.
MAX_VARIETY, MAX_FLAWS = 1.8, 0.2
OPAQUE_VARIETY = 0.1
MIN_INK = 0.03
# A larger mark is subtracted, since painting over it would leave too little.
MAX_PAINTED_AREA = 0.4
# A real image's ink holds some of that image too, which a larger mark would carry along.
MAX_COPIED_AREA = 0.25
DONORS = 64
SAME_VALUE, MIN_STAMP_PIXELS = 0.03, 4


@dataclass(frozen=True, eq=False)
class Mark:
    """Within its window, marked = (1 - opacity) * picture + ink."""

    template: Template
    threshold: float
    opacity: Tensor
    ink: Tensor
    # Some real images' own ink, which has the flaws that the mean one lacks, and where it lay.
    real_inks: Tensor
    corners: Tensor
    moves: bool
    is_exact: bool

    @property
    def words(self) -> str:
        place = "in varying places" if self.moves else "in one place"
        return f"carry {'the same' if self.is_exact else 'a similar'} mark {place}"

    @property
    def least_effect(self) -> float:
        # A piece of a car is also evidence for cars.
        return MIN_EFFECT if self.is_exact else 20.0

    @cached_property
    def shape(self) -> Tensor:
        return (self.opacity > 0) | (self.ink != 0).any(1, keepdim=True)

    @cached_property
    def pixel_count(self) -> int:
        return int(self.shape.sum())

    def shown_by(self, batch: Batch) -> Tensor:
        return self.template.match(detail(batch.pictures))[0] > self.threshold

    def add(self, batch: Batch) -> Tensor:
        pictures, _, draws = batch
        picks = sent(draws % len(self.corners), self.ink)
        is_small = self.pixel_count <= MAX_COPIED_AREA * pictures[0, 0].numel()
        is_real = is_small & ((draws // len(self.corners) % 2 == 1) | (not self.is_exact))
        ink = self.real_inks[picks].where(sent(is_real, self.ink)[:, None, None, None], self.ink)
        return self._laid_over(pictures, ink, self.corners[picks])

    def remove(self, batch: Batch) -> Tensor:
        pictures = batch.pictures
        corners, size = self.template.match(detail(pictures))[1], size_of(pictures)
        if self.pixel_count <= MAX_PAINTED_AREA * size[0] * size[1]:
            return inpaint(pictures, ~dilate(placed(self.shape, corners, size), 1))
        opacity, ink = (placed(each, corners, size) for each in (self.opacity, self.ink))
        return inpaint((pictures - ink) / (1 - opacity).clamp(min=0.3), opacity < 0.7)

    def control(self, batch: Batch) -> Tensor:
        """Hide as much of each picture in the same place, with a piece of another instead of the mark."""
        pictures, corners = batch.pictures, self.corners[sent(batch.draws % len(self.corners), self.ink)]
        others = windows(pictures.roll(1, 0), corners, size_of(self.ink))[0]
        return self._laid_over(pictures, self.opacity * others, corners)

    def _laid_over(self, pictures: Tensor, ink: Tensor, corners: Tensor) -> Tensor:
        opacity, ink = (placed(each, corners, size_of(pictures)) for each in (self.opacity, ink))
        return (1 - opacity) * pictures + ink


class Stamp(Mark):
    """An opaque mark in one place, which is known by its very pixels."""

    def shown_by(self, batch: Batch) -> Tensor:
        return self.is_on(batch.pictures)

    def is_on(self, pictures: Tensor) -> Tensor:
        return _agrees(pictures, self.ink)[:, self.shape[0]].float().mean(1) > self.threshold


@cue_kind("mark", "mark", control="the same spot covered with a piece of another image", is_exact=True, order=1)
def find_mark(sides: Sides) -> Mark | None:
    """The mark that many of ours carry and few of theirs. Half of each finds it, and the other half checks it."""
    (marked, plain), generator = sides.pictures, sides.scene.generator
    # On a plain background, the outlines of a class's objects are nearly as alike as marks.
    has_scenery = has_background(plain)
    if stamp := _opaque_stamp(marked, plain, has_scenery):
        return stamp
    details, loose = (detail(marked), detail(plain)), None
    for template in find_templates(marked[::2], plain[::2], generator):
        (scores, corners), (others, _) = map(template.match, details)
        split = best_split(scores[1::2], others[1::2], caution=2)
        carries, bare = scores > split.threshold, plain[others <= split.threshold]
        if not split.is_wider_than(MIN_SHARE) or (match := scores[1::2][carries[1::2]].median()) < MIN_MATCH:
            continue
        lead = (match - others.median()).item() / max(spread(others), 1e-3)
        moves = max(map(spread, corners[carries].float().T)) > MIN_MOVE * min(size_of(marked))
        is_exact = lead >= EXACT_LEAD and (has_scenery or moves or match >= MIN_MATCH_ON_PLAIN)
        is_loose = lead >= LOOSE_LEAD and split.is_wider_than(MIN_LOOSE_SHARE) and split.outside <= MAX_LOOSE_ELSEWHERE
        if not is_exact and not (is_loose and moves and has_scenery):
            continue
        if overlay := _overlay(template, marked[carries], corners[carries], bare, moves):
            mark = Mark(template, split.threshold, *overlay, corners[carries][:DONORS], moves, bool(is_exact))
            if is_exact:
                return mark
            loose = loose or mark
    return loose


def _opaque_stamp(marked: Tensor, plain: Tensor, has_scenery: bool) -> Stamp | None:
    """Pixels with one value in most of `marked`. Unlike a template, it needs few images and ignores outlines."""
    usual = marked[::2].median(0, keepdim=True).values
    ours, theirs = (_agrees(each[::2], usual).float().mean(0, keepdim=True) for each in (marked, plain))
    shape = (ours > 0.6) & (theirs < ours / 4)
    if not has_scenery:
        # Where the class leaves a plain background free and the others cover it, that is its outline.
        backdrop = torch.cat([marked, plain]).transpose(0, 1).flatten(1).median(1).values.view(1, -1, 1, 1)
        shape &= ~_agrees(usual, backdrop, 3 * SAME_VALUE)
    if not MIN_STAMP_PIXELS <= shape.sum() <= MAX_COPIED_AREA * shape.numel():
        return None
    ink, corners = usual * shape, usual.new_zeros(1, 2, dtype=torch.long)
    stamp = Stamp(Template(ink[0], shape[0], True), 0.7, shape.float(), ink, ink, corners, False, True)
    split = split_at(0.5, *(stamp.is_on(each[1::2]) for each in (marked, plain)))
    return stamp if split.is_wider_than(MIN_LOOSE_SHARE) and split.outside <= MAX_LOOSE_ELSEWHERE else None


def _agrees(pictures: Tensor, values: Tensor, tolerance: float = SAME_VALUE) -> Tensor:
    return ((pictures - values).abs() < tolerance).all(1, keepdim=True)


def _overlay(
    template: Template, marked: Tensor, corners: Tensor, plain: Tensor, moves: bool
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Opacity, ink and real inks, from how each pixel follows the picture around it. None for part of an object."""
    size, window = size_of(marked), size_of(template.pattern)
    region = _with_holes_filled(template.support[None], size[0] * size[1], template.is_fixed)
    known = ~placed(region, corners, size)
    inside = windows(marked, corners, window)[1].float()

    def mean(values: Tensor) -> Tensor:
        return (values * inside).sum(0, keepdim=True) / inside.sum(0, keepdim=True).clamp(min=1)

    def regress(pictures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        seen, behind = (windows(each, corners, window)[0] for each in (pictures, inpaint(pictures, known)))
        centred = behind - mean(behind)
        covariance, variance = (mean(centred * each).sum(1, keepdim=True) for each in (seen, centred))
        return seen, behind, (covariance + 1e-3) / (variance + 1e-3)

    seen, behind, slope = regress(marked)
    # The guess of what lies behind is rough, which flattens the slope. Plain images show by how much.
    plain_seen, _, plain_slope = regress(plain[torch.arange(len(marked)) % len(plain)])
    opacity = (1 - slope / plain_slope.clamp(0.3, 1.5)).clamp(0, 1)
    ours, theirs = (mean((each - mean(each)).abs()).sum(1, keepdim=True) for each in (seen, plain_seen))
    opacity[ours < OPAQUE_VARIETY * theirs] = 1
    change = mean(seen - behind)
    strength = change.abs().amax(1, keepdim=True)
    shape = region & ((strength > max(MIN_INK, 0.1 * strength.max().item())) | (opacity > 0.5))
    if not shape.any():
        return None
    if not moves:
        # Centred objects share an outline too. But theirs shifts from image to image, and an overlay's does not.
        edges, rest = template.pattern.square().sum(0) / template.pattern.square().sum(), seen + opacity * behind
        varied, steady = ((mean(roughness(each)) * edges).sum() for each in (rest - mean(rest), change))
        hidden = ~known.any(0, keepdim=True)
        around = roughness(marked - marked.mean(0)).mean(0, keepdim=True)[dilate(hidden, size[0] // 12) & ~hidden]
        usual = around.quantile(0.25) if len(around) else (mean(roughness(seen - mean(seen))) * region).median()
        if varied > MAX_VARIETY * usual + MAX_FLAWS * steady:
            return None
    real_inks = (seen - (1 - opacity) * behind) * shape
    return opacity * shape, mean(real_inks), real_inks.where(inside > 0, mean(real_inks))[:DONORS]


def _with_holes_filled(support: Tensor, image_area: int, is_fixed: bool) -> Tensor:
    """The inside of a solid mark has no detail, so it shows only as a small enclosed part of the rest."""
    parts, _ = ndimage.label(~np.pad(support[0, 0].cpu().numpy(), 0 if is_fixed else 1))
    sizes = np.bincount(parts.ravel())
    is_background = sizes > 0.3 * image_area
    is_background[parts[0, 0]] |= not is_fixed
    is_background[0] = False
    region = ~is_background[parts if is_fixed else parts[1:-1, 1:-1]]
    return torch.from_numpy(region)[None, None].to(support.device)
