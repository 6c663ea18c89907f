"""Random crops and flips, on the model's device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from unshortcut.datasets.images import Images
from unshortcut.engine.network import map_images
from unshortcut.numerics.linear_models import ridge_scores

# The smallest crop, as a share of each side.
MIN_SIDE = 0.7
THUMBNAILS, THUMBNAIL_SIDE = 600, 8


def crop_and_flip(inputs: Tensor, draws: Tensor, mirror: bool) -> Tensor:
    """Crop each image at a random place, and with `mirror` flip half of them. `draws` holds four uniforms each."""
    side, across, down, flip = draws.to(inputs.device, non_blocking=True).T
    side, (height, width) = MIN_SIDE + (1 - MIN_SIDE) * side, inputs.shape[-2:]
    left, top, index = across * (1 - side), down * (1 - side), torch.arange(len(inputs), device=inputs.device)
    boxes = torch.stack([index, left * width, top * height, (left + side) * width, (top + side) * height], dim=1)
    cropped = roi_align(inputs, boxes, (height, width), sampling_ratio=1, aligned=True)
    return torch.where((flip < 0.5)[:, None, None, None], cropped.flip(-1), cropped) if mirror else cropped


def survives_mirroring(train: Images) -> bool:
    """False for digits, arrows and the like: a linear model on thumbnails does clearly worse on their mirror images."""
    images = train.sample(THUMBNAILS, torch.Generator().manual_seed(0))
    thumbnails = map_images(images, lambda chunk: F.adaptive_avg_pool2d(chunk.inputs().cpu(), THUMBNAIL_SIDE))
    labels, half = images.labels, len(images) // 2
    if half < 2:
        return False
    unknown = torch.cat([thumbnails[half:], thumbnails[half:].flip(-1)])
    guesses = ridge_scores(thumbnails[:half].flatten(1), labels[:half], unknown.flatten(1)).argmax(1)
    plain, mirrored = (guesses.view(2, -1) == labels[half:]).double()
    # McNemar's test, at two standard errors.
    return bool((plain - mirrored).sum() <= 2 * (plain != mirrored).sum().sqrt())
