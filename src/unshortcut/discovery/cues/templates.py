"""Finding a pattern that one set of images repeats and another lacks, wherever it lies.

Small windows of the first set are tried as matched filters. The best is grown into a template by aligning the
images on it and keeping what they then share. All of it works on `pixels.detail`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cues import sent
from unshortcut.discovery.pixels import blur, detail, dilate, size_of, windows

WINDOW = 9
# Seeds are sought at each of these sides, which suit large and small marks.
SEARCH_SIDES = (48, 112)
SEEDS_BY_ROUND = (192, 64, 24, 8, 4)
IMAGES_PER_ROUND = 32
MIN_SEED_LEAD = 1.0
GROWING_ROUNDS = 3
# Shared detail counts from this multiple of what chance gives, and from this share of the steadiest.
MIN_SIGNIFICANCE = 5.0
MIN_SHARE_OF_PEAK = 0.12
STEADY_ENOUGH, STEADY_AS_A_STAMP = 3.0, 2.5


@dataclass(frozen=True)
class Template:
    """`pattern` is (channels, height, width) and 0 outside `support`. A fixed one spans the whole image."""

    pattern: Tensor
    support: Tensor
    is_fixed: bool

    def match(self, details: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's best correlation with the pattern, and the pattern's top left corner there."""
        pattern, support = self.pattern / self.pattern.norm(), self.support.float()
        energy, floor = details.square().sum(1, keepdim=True), 0.1 * support.sum()
        if self.is_fixed:
            scores = (details * pattern).sum((1, 2, 3)) / ((energy * support).sum((1, 2, 3)) + floor).sqrt()
            return scores, scores.new_zeros(len(details), 2, dtype=torch.long)
        scores = _correlate(details, pattern) / (_correlate(energy, support).clamp(min=0) + floor).sqrt()
        best, where = scores.flatten(1).max(1)
        corners = torch.stack([where // scores.shape[2], where % scores.shape[2]], dim=1)
        return best, corners - sent(torch.tensor(size_of(pattern)), corners) + 1


def find_templates(marked: Tensor, plain: Tensor, generator: torch.Generator) -> Iterator[Template]:
    """Candidates, from pictures: first what stays in one place, then what moves. None is checked yet."""
    details, plain_details = detail(marked), detail(plain)
    for least in (0.0, STEADY_AS_A_STAMP):
        # The second try leaves out the outline that centred objects share.
        if fixed := _fixed(details, plain_details, least):
            yield fixed
    side = min(size_of(marked))
    for searched in sorted({min(each, side) if 1.4 * each < side else side for each in SEARCH_SIDES}):
        ours, theirs = (detail(_shrunk(pictures, searched / side)) for pictures in (marked, plain))
        if min(size_of(ours)) > WINDOW and (seed := _best_seed(ours, theirs, generator)) is not None:
            scores, corners = _best_windows(ours, seed[None])
            centres = ((corners[:, 0] + WINDOW / 2) * side / searched).long()
            if grown := _grown(details, scores[:, 0], centres):
                yield grown


def _shrunk(pictures: Tensor, factor: float) -> Tensor:
    return pictures if factor == 1 else F.interpolate(pictures, scale_factor=factor, mode="bilinear", antialias=True)


def _fixed(marked: Tensor, plain: Tensor, least: float) -> Template | None:
    members, template = marked, None
    for _ in range(2):
        # What the other images show there too, such as a logo on all of them, tells nothing.
        template = _shared(members - plain.mean(0), torch.ones_like(members[:, :1]), is_fixed=True, least=least)
        if template is None:
            return None
        members = marked[_upper_half(template.match(marked)[0])]
    return template


def _upper_half(scores: Tensor) -> Tensor:
    return scores >= scores.median()


def _best_seed(marked: Tensor, plain: Tensor, generator: torch.Generator) -> Tensor | None:
    """Each round keeps the windows that lead, and replaces each by the mean of its matches in new images."""
    count = SEEDS_BY_ROUND[0]
    sources = marked[torch.randint(len(marked), (count,), generator=generator)]
    # Flat regions hold no mark, and on a plain background they are most of the image.
    busy = blur(sources.square().sum(1, keepdim=True), 1.0).flatten(1).square() + 1e-6
    where, width = torch.multinomial(busy.cpu(), 1, generator=generator)[:, 0], marked.shape[3]
    seeds = windows(sources, torch.stack([where // width, where % width], dim=1) - WINDOW // 2, (WINDOW, WINDOW))[0]
    for kept in (*SEEDS_BY_ROUND[1:], 1):
        sides = [each[torch.randperm(len(each), generator=generator)[:IMAGES_PER_ROUND]] for each in (marked, plain)]
        (ours, corners), (theirs, _) = (_best_windows(side, seeds) for side in sides)
        top = ours.topk(max(len(ours) // 2, 1), dim=0)
        # The best match may be the seed's own source.
        lead = top.values[min(1, len(top.values) - 1) :].mean(0) - theirs.topk(max(len(theirs) // 2, 1), 0)[0].mean(0)
        lead = lead / (theirs.std(0) + 0.02)
        # What stays in place has been tried, and the outline of centred objects would crowd out a moving mark.
        movement = corners[top.indices, torch.arange(len(seeds))].float().std(0).amax(1) / min(size_of(marked))
        order = (lead * (5 * movement).clamp(0.5, 1).square()).topk(kept).indices
        images, chosen = top.indices[:, order], order.expand(len(top.indices), -1)
        found = windows(sides[0][images.flatten()], corners[images, chosen].flatten(0, 1), (WINDOW, WINDOW))[0]
        seeds = found.unflatten(0, images.shape).mean(0)
    return seeds[0] if lead[order[0]] >= MIN_SEED_LEAD else None


def _best_windows(details: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """For each image and seed, the best correlation and its corner."""
    seeds, margin = F.normalize(seeds.flatten(1)).view_as(seeds), WINDOW // 3
    found = []
    for chunk in details.split(8):
        chunk = F.pad(chunk, [margin] * 4)
        energy = F.avg_pool2d(chunk.square().sum(1, keepdim=True), WINDOW, 1)
        scores = F.conv2d(chunk, seeds).mul_((energy + 0.1).rsqrt() / WINDOW)
        best, where = F.max_pool2d(scores, size_of(scores), return_indices=True)
        found.append((best.flatten(1), torch.cat([where // scores.shape[3], where % scores.shape[3]], 2)[..., 0]))
    return torch.cat([best for best, _ in found]), torch.cat([corners for _, corners in found]) - margin


def _grown(details: Tensor, scores: Tensor, centres: Tensor) -> Template | None:
    height, width = size_of(details)
    reach, template = torch.tensor([height, width]) * 3 // 4, None
    for _ in range(GROWING_ROUNDS):
        members = _upper_half(scores)
        cut, inside = windows(
            details[members], centres[members] - sent(reach, centres), (2 * int(reach[0]), 2 * int(reach[1]))
        )
        template = _shared(cut, inside.float(), is_fixed=False)
        if template is None:
            return None
        scores, corners = template.match(details)
        centres = corners + sent(torch.tensor(size_of(template.pattern)) // 2, corners)
    return template


def _shared(aligned: Tensor, inside: Tensor, is_fixed: bool, least: float = 0.0) -> Template | None:
    """The detail that aligned images have in common."""
    count = inside.sum(0, keepdim=True).clamp(min=1)
    mean = (aligned * inside).sum(0, keepdim=True) / count
    variance = ((aligned - mean).square() * inside).sum(0, keepdim=True) / count
    signal, noise = (blur(each.sum(1, keepdim=True), 1.0) for each in (mean.square(), variance))
    steadiness = (signal / (noise + 0.01)).clamp(max=STEADY_ENOUGH) * (count >= max(len(aligned) / 4, 4))
    is_shared = (steadiness * count > MIN_SIGNIFICANCE) & (steadiness > least / 3)
    is_strong = steadiness > max(MIN_SHARE_OF_PEAK * steadiness.max().item(), least)
    # Fainter detail counts where it adjoins the strong, as the part of a mark that usually lies on a busy subject.
    support = is_shared & dilate(is_shared & is_strong, min(size_of(aligned)) // (4 if least else 16))
    if support.sum() < WINDOW:
        return None
    pattern = (mean * support)[0]
    if is_fixed:
        return Template(pattern, support[0], is_fixed)
    rows, columns = (dilate(support, 2)[0, 0].any(axis).cpu().nonzero() for axis in (1, 0))
    box = np.s_[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return Template(pattern[box], support[0][box], is_fixed)


def _correlate(maps: Tensor, pattern: Tensor) -> Tensor:
    """At every shift with any overlap, summed over the channels. By FFT, so that a large pattern costs no more."""
    full = [ours + theirs - 1 for ours, theirs in zip(size_of(maps), size_of(pattern), strict=True)]
    padded = [-(-side // 16) * 16 for side in full]
    kernel = torch.fft.rfft2(pattern.flip(1, 2), padded)
    products = [torch.fft.irfft2((torch.fft.rfft2(chunk, padded) * kernel).sum(1), padded) for chunk in maps.split(32)]
    return torch.cat(products)[:, : full[0], : full[1]]
