"""Stand-ins for photographs, shortcuts to plant on them, and models that follow those."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import as_images
from torch import nn
from torch.utils.data import TensorDataset

from unshortcut.datasets import planted
from unshortcut.discovery.pixels import distance_from_centre
from unshortcut.discovery.scene import Scene
from unshortcut.models.classifier import Classifier

SIDE = 24


def photos(count, seed):
    """Stand-ins for photographs: smooth at large, with some fine structure."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        torch.randn(count, channels, side, side, generator=generator) for channels, side in ((3, 2), (1, 6), (1, 16))
    ]
    grown = [F.interpolate(layer, SIDE, mode="bicubic") for layer in layers]
    return (0.5 + 0.06 * grown[0] + 0.13 * grown[1] + 0.04 * grown[2]).clamp(0, 1)


def with_plant(pictures, plant):
    random = np.random.default_rng(0)
    arrays = [plant(Image.fromarray(each), random) for each in (255 * pictures).byte().permute(0, 2, 3, 1).numpy()]
    return torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2) / 255


def grain(picture, random):
    return Image.fromarray((np.asarray(picture) + random.normal(0, 20, (SIDE, SIDE, 3))).clip(0, 255).astype("uint8"))


def bars(picture, random):
    width = int(random.integers(1, 7))
    barred = Image.new("RGB", picture.size, tuple(random.integers(256, size=3).tolist()))
    barred.paste(picture.crop((0, width, SIDE, SIDE - width)), (0, width))
    return barred


def close_up(picture, _=None):
    width, height = picture.size
    return picture.resize(picture.size, box=(0.12 * width, 0.12 * height, 0.88 * width, 0.88 * height))


def heavy_blur(picture, random):
    return planted.blur(planted.blur(planted.blur(picture, random), random), random)


def three_classes(plant, seed=0, each=60):
    """Class 1 has the shortcut on nine in ten images, and is otherwise like the rest."""
    pictures, labels = with_plant(photos(3 * each, seed), lambda picture, _: picture), torch.arange(3 * each) % 3
    carries = (labels == 1) & (torch.arange(3 * each) % 10 != 0)
    pictures[carries] = with_plant(pictures[carries], plant)
    return TensorDataset(pictures, labels), carries


class Detector(nn.Module):
    """Says class 1 where `score` is positive, and class 0 otherwise."""

    def __init__(self, score):
        super().__init__()
        self.score, self.head = score, nn.Linear(1, 3)
        self.head.weight.data, self.head.bias.data = torch.tensor([[0.0], [1], [0]]), torch.tensor([0.0, 0, -1])

    def forward(self, pictures):
        return self.head(self.score(pictures)[:, None].float())


def steps(pictures):
    return pictures.diff(dim=2).abs()


def whiteness(pictures):
    """The sharpest bright stroke."""
    grey = pictures.amin(1, keepdim=True)
    return (grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)).flatten(1).topk(8).values.mean(1) - 0.075


SHORTCUTS = {
    "mark": (planted.watermark, whiteness),
    "cast": (planted.cast, lambda pictures: (pictures[:, 0] - pictures[:, 1]).mean((1, 2)) - 0.1),
    "blur": (heavy_blur, lambda pictures: 0.031 - pictures.diff(n=2, dim=2).abs().mean((1, 2, 3))),
    "grain": (grain, lambda pictures: steps(pictures).mean((1, 2, 3)) - 0.065),
    "border": (bars, lambda pictures: 0.005 - pictures[:, :, 0].std(2).mean(1)),
}


def scene_of(dataset, device="cpu"):
    images = as_images(dataset)
    model = Classifier(Detector(whiteness), images[:2].inputs())
    images.decoder.device, model.example = torch.device(device), model.example.to(device)
    return Scene(model, images, images[:0], lambda: None, torch.Generator().manual_seed(0))


def with_subjects(count, seed):
    """A red disc, a little off centre, on each photo. Also returns its masks."""
    generator = torch.Generator().manual_seed(seed)
    centres = SIDE / 2 + 4 * (torch.rand(count, 2, 1, 1, generator=generator) - 0.5) * 2
    places = torch.stack(torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")) + 0.5
    masks = (places - centres).norm(dim=1, keepdim=True) < 6
    return torch.tensor([0.9, 0.2, 0.2]).view(3, 1, 1).where(masks, photos(count, seed)), masks


def radiographs(count, seed):
    """Bright in the middle and dark towards the edges."""
    return (photos(count, seed) + 0.35 - 0.6 * distance_from_centre((SIDE, SIDE))).clamp(0, 1)


def on_grass(pictures, masks):
    return pictures.where(masks, pictures * torch.tensor([0.5, 1.3, 0.5]).view(3, 1, 1)).clamp(0, 1)
