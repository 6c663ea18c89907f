"""Qualities of a whole picture that one dial sets: blur, grain, brightness and the like."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unshortcut.discovery.cues.traits import Kind
from unshortcut.discovery.pixels import blur, distance_from_centre, roughness, size_of, thumbnails
from unshortcut.discovery.separation import best_split

MIN_SHARE = 0.6
CALIBRATION_IMAGES = 32
BISECTIONS = 7


@dataclass(frozen=True)
class Dial:
    """`turn(pictures, amount, draws)` raises `measure` for an amount from 0 to 1. A negative amount is the control."""

    name: str
    words: str
    measure: Callable[[Tensor], Tensor]
    turn: Callable[[Tensor, float, Tensor], Tensor]
    # Below this, the measure is that of any photograph, and it is the other images that are odd.
    unusual_from: float
    kind: Kind = "property"
    is_reversible: bool = False


def _tone(pictures: Tensor, share: float) -> Tensor:
    return thumbnails(pictures).flatten(1).quantile(share, dim=1)


def _softness(pictures: Tensor) -> Tensor:
    """How far fine structure falls short of coarser structure."""
    grey = pictures.mean(1, keepdim=True)
    fine, coarse = ((blur(grey, low) - blur(grey, high)).abs().mean((1, 2, 3)) for low, high in ((0, 0.7), (1.5, 3)))
    return ((coarse + 1e-5) / (fine + 1e-5)).log()


def _blurred(pictures: Tensor, amount: float, _: Tensor) -> Tensor:
    soft = blur(pictures, abs(amount) * min(size_of(pictures)) / 12)
    return soft if amount > 0 else 2 * pictures - soft


def _graininess(pictures: Tensor) -> Tensor:
    """The fine structure in a picture's calmest parts."""
    return _tone(blur(roughness(pictures) / pictures.shape[1], 2.0), 0.1).sqrt()


def _grainy(pictures: Tensor, amount: float, draws: Tensor) -> Tensor:
    """Noise that is fine or coarse, and grey or coloured. The control is as strong, but in broad blotches."""
    noises = []
    for draw in draws.tolist():
        noise = torch.randn(pictures[:1].shape, generator=torch.Generator().manual_seed(draw))
        noise = blur(noise[:, :1].expand_as(noise) if draw % 4 == 0 else noise, (0.0, 0.6, 0.8)[draw % 3])
        noise = noise / (roughness(noise).mean() / noise.shape[1]).sqrt()
        blotches = blur(noise, 4.0)
        noises.append(noise if amount > 0 else blotches * noise.std() / blotches.std())
    return pictures + 0.25 * amount * torch.cat(noises)


def _greyness(pictures: Tensor) -> Tensor:
    # The floor keeps rounding errors from telling grey pictures apart.
    return -(pictures - pictures.mean(1, keepdim=True)).abs().mean((1, 2, 3)).clamp(min=1e-3)


def _corner_shade(pictures: Tensor) -> Tensor:
    grey, distance = pictures.mean(1), distance_from_centre(size_of(pictures))
    return 1 - (grey[:, distance > 1.1].mean(1) + 0.02) / (grey[:, distance < 0.7].mean(1) + 0.02)


def _towards(target: Callable[[Tensor], Tensor | float]) -> Callable[[Tensor, float, Tensor], Tensor]:
    return lambda pictures, amount, _: pictures + amount * (target(pictures) - pictures)


def _shaded(pictures: Tensor) -> Tensor:
    return pictures * (1 - distance_from_centre(size_of(pictures)).square() / 1.5)


DIALS = (
    Dial("grain", "are grainy", _graininess, _grainy, 0.012),
    Dial("blur", "are blurred", _softness, _blurred, 0.3),
    Dial("grey", "have little or no colour", _greyness, _towards(lambda p: p.mean(1, keepdim=True)), -0.025, "colour"),
    Dial("dark", "are dark", lambda p: -_tone(p, 0.98), _towards(lambda _: 0.0), -0.7, is_reversible=True),
    Dial("pale", "are pale", lambda p: _tone(p, 0.02), _towards(lambda _: 1.0), 0.2, is_reversible=True),
    Dial("bright", "are bright", lambda p: _tone(p, 0.75), _towards(lambda p: 3 * p), 0.8),
    Dial("faded", "have little contrast", lambda p: _tone(p, 0.02) - _tone(p, 0.98), _towards(lambda _: 0.5), -0.55),
    Dial("vignette", "have dark corners", _corner_shade, _towards(_shaded), 0.3),
)


@dataclass(frozen=True)
class Look:
    dial: Dial
    amount: float
    threshold: float

    least_effect: ClassVar[float] = 15.0

    @property
    def kind(self) -> Kind:
        return self.dial.kind

    @property
    def name(self) -> str:
        return self.dial.name

    @property
    def words(self) -> str:
        return self.dial.words

    def shown_by(self, pictures: Tensor) -> Tensor:
        return self.dial.measure(pictures) > self.threshold

    def add(self, pictures: Tensor, draws: Tensor) -> Tensor:
        return self.dial.turn(pictures, self.amount, draws)

    def remove(self, pictures: Tensor) -> Tensor | None:
        if not self.dial.is_reversible:
            return None
        return self.dial.turn(pictures, -self.amount / (1 - self.amount), torch.arange(len(pictures)))

    def control(self, pictures: Tensor, draws: Tensor) -> Tensor:
        return self.dial.turn(pictures, -self.amount, draws)


def find_looks(marked: Tensor, plain: Tensor) -> Iterator[Look]:
    for dial in DIALS:
        ours, theirs = dial.measure(marked), dial.measure(plain)
        split = best_split(ours, theirs)
        if split.is_wider_than(MIN_SHARE) and (aim := ours[ours > split.threshold].median()) > dial.unusual_from:
            amount = _amount(dial, plain[theirs <= split.threshold][:CALIBRATION_IMAGES], aim.item())
            yield Look(dial, amount, split.threshold)


def _amount(dial: Dial, plain: Tensor, aim: float) -> float:
    """The turn after which plain pictures measure as the marked ones do."""
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        turned = dial.turn(plain, middle, torch.arange(len(plain))).clamp(0, 1)
        low, high = (middle, high) if dial.measure(turned).median() < aim else (low, middle)
    return (low + high) / 2
