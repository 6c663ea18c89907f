"""Edits that leave the class as it is and that no method trains on, and how far they move a model's answers."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor

from unshortcut.datasets.groups import balancing_weights
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.edits import Lens
from unshortcut.discovery.experiment import Answers
from unshortcut.discovery.probes import Probe
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.numerics.linear_models import logistic
from unshortcut.progress import track

Edit = Callable[[Image.Image], Image.Image]

UNEDITED, HIDDEN = "unedited", "hidden"
# A class whose real images differ from the rest by this share of an edit is tied to it outright.
FULL_TIE = 0.5
# Two sound models differ by up to this factor in how far an unfamiliar picture drives them.
SOUND_SPREAD = 2.0
# Surroundings are fair evidence too, so a model may keep this share of its informedness without the subject.
FAIR_CONTEXT = 0.5


def zoom(picture: Image.Image) -> Image.Image:
    """To the middle 80% of each side."""
    width, height = picture.size
    return picture.resize(picture.size, box=(0.1 * width, 0.1 * height, 0.9 * width, 0.9 * height))


def shift(picture: Image.Image) -> Image.Image:
    """Down and to the right by a tenth. The gap is mirrored, since a plain bar would be a cue of its own."""
    margins = (picture.height // 10, 0), (picture.width // 10, 0), (0, 0)
    padded = np.pad(np.asarray(picture), margins, mode="symmetric")
    return Image.fromarray(padded[: picture.height, : picture.width])


def blur(picture: Image.Image) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(0.015 * min(picture.size)))


def grey(picture: Image.Image) -> Image.Image:
    return ImageOps.grayscale(picture).convert("RGB")


BUILT_IN: dict[str, Edit] = {"zoom": zoom, "shift": shift, "blur": blur, "grey": grey}


def versions(
    images: Images, edits: Mapping[str, Edit], lenses: Mapping[str, Lens], *, whole: bool
) -> Iterator[dict[tuple[str, str], Tensor]]:
    """For each chunk, pictures from 0 to 1 by version and lens. The first lens is that of `images`.

    Each picture is edited once, so every model sees the same result of an edit that draws at random.
    """
    for chunk in track(images.chunks(CHUNK_SIZE)[:], "Editing"):
        pixels: dict[tuple[str, str], list[Tensor]] = {}
        for picture in next(iter(lenses.values())).opened(chunk, whole=whole):
            for name, edited in [(UNEDITED, picture), *((name, edit(picture)) for name, edit in edits.items())]:
                for role, lens in lenses.items():
                    pixels.setdefault((name, role), []).append(lens.pixels(edited))
        yield {key: torch.stack(each) / 255 for key, each in pixels.items()}


class SoundModel:
    """A linear head on the base's features: an unfamiliar picture moves its answers too, through no fault of its own.

    `train` and `test` hold features by version.
    """

    def __init__(
        self, train: Mapping[str, Tensor], taught: Tensor, test: Mapping[str, Tensor], labels: Tensor, class_count: int
    ) -> None:
        weight, bias = logistic(train[UNEDITED], taught, class_count)
        said = {name: F.linear(features, weight, bias).argmax(1) for name, features in test.items()}
        self._answers = {name: Answers(labels, said[UNEDITED], each, class_count) for name, each in said.items()}
        self._ties = {name: ties(train[UNEDITED], train[name], taught, class_count) for name in BUILT_IN}

    def allowed_drive(self, name: str) -> Tensor:
        """For each class. The head learns a shortcut as readily as any model, so a tie takes the allowance away."""
        untied = (1 - self._ties[name] / FULL_TIE).clamp(0, 1)
        return SOUND_SPREAD * self._answers[name].drive.max().clamp(min=0) * untied

    @property
    def allowed_context(self) -> float:
        """For estimated masks, which leave the class in view where they miss the subject, or where there is none."""
        hidden = self._answers[HIDDEN]
        kept = hidden.informedness(hidden.after) / max(hidden.informedness(hidden.before), 1)
        return max(SOUND_SPREAD * kept, FAIR_CONTEXT)


def ties(plain: Tensor, edited: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """How much more edited each class's real images look than the others, where 1 is the edit itself.

    A probe learns to tell each image from its edited copy, so it knows nothing of the classes.
    """
    rows, both = torch.arange(len(plain)).repeat(2), torch.cat([plain, edited])
    before, after = Probe(both, rows, (torch.arange(len(both)) >= len(plain))[:, None])(both, rows)[:, 0].chunk(2)
    weights, members = balancing_weights(labels), F.one_hot(labels, class_count).double().T
    ours, theirs = ((side * weights) @ before / (side @ weights) for side in (members, 1 - members))
    # A class without images here cannot be shown to be untied.
    return ((ours - theirs) / (after - before).mean().clamp(min=1e-9)).nan_to_num(torch.inf)
