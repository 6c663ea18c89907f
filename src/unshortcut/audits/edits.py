"""`audit`'s edits: the built-in ones and the user's, put on test images for the model and the original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unshortcut.auditing.edits import (
    BUILT_IN,
    FAIR_CONTEXT,
    HIDDEN,
    UNEDITED,
    Edit,
    SoundModel,
    versions,
)
from unshortcut.datasets.cues import PixelScale
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.edits import Lens
from unshortcut.discovery.experiment import Answers
from unshortcut.discovery.pixels import resized, size_of
from unshortcut.discovery.scene import Scene
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.session import BoundModel
from unshortcut.user.code import UserCode

EDITED_IMAGES, SOUND_IMAGES, SHOWN_IMAGES = 400, 300, 4
LEAST_SOUND_IMAGES = 20

# A title, pictures, and each model's answers for them by its role.
Row = tuple[str, Tensor, dict[str, list[str]]]


@dataclass(frozen=True)
class Edited:
    """One entry of audit.json's `edits`, and its pictures."""

    described: dict[str, Any]
    row: Row


def held_to_original(effect: float, worsening: float, original_effect: float) -> float:
    """A control that got worse lowers the effect and mends nothing, so that part of the gain is taken back."""
    return max(effect, min(effect + worsening, original_effect))


@torch.no_grad()
def logits_of(bound: BoundModel, pictures: Tensor) -> Tensor:
    scale, example = PixelScale.of(bound.images), bound.model.example
    assert scale is not None
    pictures = resized(pictures, size_of(example))
    if pictures.shape[1] != example.shape[1]:
        pictures = pictures.mean(1, keepdim=True).expand(-1, example.shape[1], -1, -1)
    return torch.cat([bound.model(scale.inputs(chunk), fast=True).logits.cpu() for chunk in pictures.split(CHUNK_SIZE)])


def try_edits(scene: Scene, models: Mapping[str, BoundModel], own: Sequence[UserCode]) -> list[Edited]:
    """`scene` is that of the first model, with the test rows as its `val`. The user's edits come first."""
    images = scene.val.sample_evenly(scene.val.labels, EDITED_IMAGES, scene.generator)
    classes = _Classes(models, images)
    edits = {code.name: partial(code.picture_from, generator=scene.generator) for code in own}
    tried = []
    if edits:
        seen = _Seen(scene, models, images, edits, is_own=True)
        for name in edits:
            answers = classes.answers(seen, name)
            effects = {role: each.drive.maximum(each.loss) for role, each in answers.items()}
            tried.append(_edited(name, answers, effects, seen, classes))
    seen = _Seen(scene, models, images, BUILT_IN, is_own=False)
    sound = _sound_model(scene, seen, classes)
    for name in BUILT_IN:
        answers = classes.answers(seen, name)
        effects = {role: each.drive - (sound.allowed_drive(name) if sound else 0) for role, each in answers.items()}
        tried.append(_edited(name, answers, effects, seen, classes))
    # Any model has to guess once the subject is gone. What counts is how well it still knows the class.
    answers, has_masks = classes.answers(seen, HIDDEN), scene.subjects.given(images).float().mean() > 0.5
    share = sound.allowed_context if sound and not has_masks else FAIR_CONTEXT
    effects = {
        role: torch.tensor(each.informedness(each.after) - share * max(each.informedness(each.before), 0))
        for role, each in answers.items()
    }
    return [*tried, _edited(HIDDEN, answers, effects, seen, classes)]


class _Seen:
    """Every version of the images: each model's outputs, the onlooker's features, and the first pictures."""

    def __init__(
        self, scene: Scene, models: Mapping[str, BoundModel], images: Images, edits: Mapping[str, Edit], *, is_own: bool
    ) -> None:
        self.images, first = images, next(iter(models))
        lenses = {role: Lens.of(bound.images) for role, bound in models.items()}
        self.lens = lenses[first]
        outputs: dict[tuple[str, str], list[Tensor]] = {}
        features: dict[str, list[Tensor]] = {}
        self.shown: dict[str, Tensor] = {}
        for chunk in versions(images, edits, lenses, whole=is_own):
            for (name, role), pictures in chunk.items():
                outputs.setdefault((name, role), []).append(logits_of(models[role], pictures).argmax(1))
                self.shown.setdefault(name, pictures[:SHOWN_IMAGES].clone())
                if role == first and not is_own:
                    features.setdefault(name, []).append(scene.run(scene.onlooker, pictures).features)
        # Without train rows, the estimate of where subjects lie is fitted on these. It takes no label from them.
        subjects = (scene if len(scene.train) else replace(scene, train=images)).subjects
        for part in [] if is_own else images.chunks(CHUNK_SIZE):
            pictures = subjects.backdrops(part).cpu()
            self.shown.setdefault(HIDDEN, pictures[:SHOWN_IMAGES].clone())
            features.setdefault(HIDDEN, []).append(scene.run(scene.onlooker, pictures).features)
            for role, bound in models.items():
                outputs.setdefault((HIDDEN, role), []).append(logits_of(bound, pictures).argmax(1))
        self.outputs = {key: torch.cat(each) for key, each in outputs.items()}
        self.features = {name: torch.cat(each) for name, each in features.items()}


class _Classes:
    """One numbering for all models, whose outputs may differ in order and number. It extends the first model's."""

    def __init__(self, models: Mapping[str, BoundModel], images: Images) -> None:
        self._labels, self._numbers = images.labels, {}
        self.names: list[str] = []
        for role, bound in models.items():
            spelled = {bound.classes.index(label): label for label in images.table["label"].unique()}
            names = [spelled.get(output) or bound.classes.name(output) for output in range(bound.model.class_count)]
            is_first, known = not self.names, set(self.names)
            self.names += [name for name in names if name not in known]
            places = {name: place for place, name in enumerate(self.names)}
            self._numbers[role] = torch.arange(len(names)) if is_first else torch.tensor([places[n] for n in names])

    def answers(self, seen: _Seen, name: str) -> dict[str, Answers]:
        return {
            role: Answers(
                self._labels, numbers[seen.outputs[UNEDITED, role]], numbers[seen.outputs[name, role]], len(self.names)
            )
            for role, numbers in self._numbers.items()
        }


def _sound_model(scene: Scene, seen: _Seen, classes: _Classes) -> SoundModel | None:
    """Without train rows there is no sound model to compare with, and every answer that turns counts."""
    train = scene.train.sample_evenly(scene.train.labels, SOUND_IMAGES, scene.generator)
    if len(train) < LEAST_SOUND_IMAGES or len(train.present) < 2:
        return None
    parts: dict[str, list[Tensor]] = {}
    for chunk in versions(train, BUILT_IN, {"": seen.lens}, whole=False):
        for (name, _), pictures in chunk.items():
            parts.setdefault(name, []).append(scene.run(scene.onlooker, pictures).features)
    features = {name: torch.cat(each) for name, each in parts.items()}
    return SoundModel(features, train.labels, seen.features, seen.images.labels, len(classes.names))


def _edited(
    name: str, answers: dict[str, Answers], effects: dict[str, Tensor], seen: _Seen, classes: _Classes
) -> Edited:
    """`effects` has a value for each class, or one for all."""
    model, original = answers["model"], answers.get("original")
    effect = effects["model"].max().item()
    if original and effects["model"].ndim:
        worsening = model.false_alarms(model.before) - original.false_alarms(original.before)
        by_class = zip(effects["model"].tolist(), worsening.tolist(), effects["original"].tolist(), strict=True)
        effect = max(held_to_original(*each) for each in by_class)
    described = {
        "name": name,
        "count": len(model.labels),
        "changed": round(model.changed, 1),
        "mostly_to": None if model.mostly_to is None else classes.names[model.mostly_to],
        "accuracy": round(model.accuracy, 1),
        "effect": round(max(effect, 0.0), 1),
        "original_changed": original and round(original.changed, 1),
        "original_effect": original and round(max(effects["original"].max().item(), 0.0), 1),
    }
    said = {role: [classes.names[index] for index in each.after[:SHOWN_IMAGES]] for role, each in answers.items()}
    return Edited(described, (name, seen.shown[name], said))
