"""Finding a small visual cue that some images carry, such as a patch or a stamp, to paste it on others."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.filters import format_filter, matching
from unshortcut.datasets.images import Images

SAMPLED_IMAGES = 128
MIN_IMAGES = 8
# A larger region is the subject or the scene, and pasting it would change the label.
MAX_AREA = 0.25
VARIANCE_RATIO = 0.2


@dataclass(frozen=True, eq=False)
class Cue:
    """Images that carry the cue, each with a mask of its pixels."""

    conditions: dict[str, str]
    donors: Tensor
    masks: Tensor
    fixed_place: bool

    def __str__(self) -> str:
        return format_filter(self.conditions)

    @property
    def area(self) -> float:
        return self.masks.float().mean().item()

    def carried_by(self, images: Images) -> Tensor:
        return torch.tensor(matching(images.table, self.conditions))

    def paste(self, inputs: Tensor, draws: Tensor) -> Tensor:
        """Paste from the donors that the whole numbers in `draws` pick."""
        picks = draws % len(self.donors)
        return torch.where(self.masks[picks], self.donors[picks], inputs)


def find_cue(train: Images, conditions: dict[str, str], generator: torch.Generator) -> Cue | None:
    """Look for pixels that the rows matching `conditions` share and the others lack."""
    carries = matching(train.table, conditions)
    sides = [train[side].sample(SAMPLED_IMAGES, generator) for side in (carries, ~carries)]
    if min(map(len, sides)) < MIN_IMAGES:
        return None
    marked, plain = (side.inputs() for side in sides)
    if marked.ndim != 4:
        return None
    steady = marked.var(0).sum(0) < VARIANCE_RATIO * plain.var(0).sum(0) - 1e-3 * plain.var()
    if 0 < steady.float().mean() <= MAX_AREA:
        return Cue(conditions, marked, steady.expand(len(marked), 1, -1, -1), fixed_place=True)
    for window in (3, 1):
        masks = _recurring_windows(marked, plain, window)
        areas = masks.flatten(1).float().mean(1)
        # The larger masks are those that also caught look-alike parts of the scene.
        usable = (areas > 0) & (areas <= areas.quantile(0.75).clamp(max=MAX_AREA))
        if usable.float().mean() >= 0.5:
            return Cue(conditions, marked[usable], masks[usable], fixed_place=False)
    return None


def _recurring_windows(marked: Tensor, plain: Tensor, window: int) -> Tensor:
    """Mask the windows whose coarse colours occur somewhere in most marked images and in few plain ones."""
    step = plain.std() / 4
    marked_codes, plain_codes = (_window_codes(inputs / step, window) for inputs in (marked, plain))
    codes, counts = torch.cat([image.unique() for image in marked_codes]).unique(return_counts=True)
    common = codes[counts >= 0.8 * len(marked)]
    elsewhere = torch.stack([torch.isin(common, image) for image in plain_codes]).float().mean(0)
    hits = torch.isin(marked_codes, common[elsewhere <= 0.2]).float()[:, None]
    return F.max_pool2d(F.pad(hits, [window - 1] * 4), window, stride=1) > 0


def _window_codes(levels: Tensor, window: int) -> Tensor:
    """A hash of every window's rounded values. Overflow is harmless here."""
    count, _, height, width = levels.shape
    tall, wide = height - window + 1, width - window + 1
    codes = torch.zeros(count, tall, wide, dtype=torch.long, device=levels.device)
    for channel in levels.unbind(1):
        rounded = channel.round().long()
        for top in range(window):
            for left in range(window):
                codes.mul_(1_000_003).add_(rounded[:, top : top + tall, left : left + wide])
    return codes
