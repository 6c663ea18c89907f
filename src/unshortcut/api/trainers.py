"""The user's own training function, which then makes every result, reference and replay."""

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from unshortcut.api.user_code import UserCode
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier

if TYPE_CHECKING:
    from unshortcut.api.session import BoundModel


@dataclass(frozen=True)
class Trainer:
    code: UserCode

    def train(self, bound: "BoundModel", rows: Images, seed: int) -> Classifier:
        """A new model from the train rows among `rows`, in their order."""
        rows = rows.in_split("train")
        if not len(rows):
            raise InputError("No train image is left for the trainer. Add the images that stay to DATA.")
        listing, table = rows.decoder.listing, rows.table.reset_index(drop=True)
        if not rows.task.is_multi_label and "target" not in table:
            table = table.assign(target=rows.labels.numpy())
        train = listing.subset(list(table["file_name"])) if listing.fetch_item else table
        states = random.getstate(), np.random.get_state()
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        try:
            return self.code.model_from(train, seed, like=bound.model)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
