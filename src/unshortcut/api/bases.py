"""The one route to a model's base, for every verb."""

import os
from functools import cached_property
from pathlib import Path

from unshortcut.api.session import BoundModel, Session
from unshortcut.models.base import base_name, find_base
from unshortcut.models.classifier import Classifier
from unshortcut.models.loading import ModelSource


class BaseFinder:
    """Call it for the base, or None. One that the user names is checked at once, and any other when first wanted."""

    def __init__(self, session: Session, bound: BoundModel, given: ModelSource | None) -> None:
        self._session, self._bound, self._given = session, bound, given
        if given is not None:
            self()
            if isinstance(given, str | os.PathLike):
                bound.stored.record["base"] = str(Path(given).absolute() if Path(given).exists() else given)

    def __call__(self) -> Classifier | None:
        return self._model

    @property
    def name(self) -> str | None:
        """What finds the base again. None for a module, and if there is no base."""
        return base_name(self._bound.stored) if self() else None

    @cached_property
    def _model(self) -> Classifier | None:
        module = find_base(self._bound.stored, self._given, self._session.notes)
        return None if module is None else Classifier(module, self._bound.model.example)
