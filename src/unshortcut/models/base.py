"""The base as a bare module."""

from torch import nn

from unshortcut.caveats import Notes
from unshortcut.errors import InputError
from unshortcut.models.bases.search import Search, is_from_scratch, likely_bases, stated_bases
from unshortcut.models.loading import ModelSource
from unshortcut.models.stored import StoredModel


def find_base(stored: StoredModel, given: ModelSource | None, notes: Notes) -> nn.Module | None:
    if given is None and is_from_scratch(stored):
        return None
    search = Search(stored, [part for part in stored.module.modules() if isinstance(part, nn.Linear)][-1:])
    base = search.among([given] if given is not None else stated_bases(stored) or likely_bases(stored))
    if base is None and given is not None:
        raise InputError(f"{search.failure} Name the weights that MODEL was fine-tuned from.")
    return base and base.descent.fill(stored.module)
