"""What the verbs need before they start: the rows that they may use, and the base."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from unshortcut.api.session import BoundModel, Session
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.models.base import find_base
from unshortcut.models.classifier import Classifier
from unshortcut.models.loading import ModelSource


def usable_images(bound: BoundModel, verb: str) -> Images:
    """The rows outside the test split, less whatever was removed from the model earlier."""
    images = bound.images - bound.removed - bound.images.in_split("test")
    images -= images.of_classes(bound.forgotten_earlier)
    if len(images.in_split("train").labels.unique()) < 2:
        raise InputError(f"{verb} needs train images of two classes or more. Add the other classes to DATA.")
    return images


def base_finder(session: Session, bound: BoundModel, given: ModelSource | None) -> Callable[[], Classifier | None]:
    """A base that the user names is checked at once. Any other is fetched when it is first wanted."""

    @cache
    def base() -> Classifier | None:
        module = find_base(bound.stored, given, session.notes)
        return None if module is None else Classifier(module, bound.model.example)

    if given is not None:
        base()
        if isinstance(given, str | os.PathLike):
            bound.stored.record["base"] = str(Path(given).absolute() if Path(given).exists() else given)
    return base
