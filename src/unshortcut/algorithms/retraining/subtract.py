from dataclasses import dataclass

import torch

from unshortcut.algorithms.registry import method
from unshortcut.datasets.copies import hashes_of
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.removable import assign_head, features_of
from unshortcut.errors import InputError


@dataclass(frozen=True)
class SubtractOptions:
    """The result is retraining's, so there is nothing to choose."""


@method("subtract", "forget", needs=("ledger",), images=True, fresh=True)
def subtract(job: Job, options: SubtractOptions) -> Outcome:
    """The default for a model from train --removable: take images or classes out of its sums, exactly."""
    assert job.ledger is not None
    # A class's images may have been held out for validation here, and still be in the sums.
    images = job.to_forget + job.val.of_classes(job.classes)
    places, contents = {content: place for place, content in enumerate(hashes_of(images))}, job.ledger.contents
    is_given = torch.tensor([content in places for content in contents], dtype=torch.bool)
    entries = torch.isin(job.ledger.labels, torch.tensor(job.classes)) if job.classes else is_given
    if lacking := int((entries & ~is_given).sum()):
        raise InputError(
            f"DATA lacks {lacking:,} of the class's {int(entries.sum()):,} training images, and exact removal needs "
            "them all, unchanged. Add them, or name another --method."
        )
    if not entries.any():
        raise InputError(
            "None of these images is in the model's sums: they were removed already, it was not trained on them, "
            "or the files have changed since."
        )
    missed = []
    if not job.classes and (strangers := len(places.keys() - set(contents))):
        missed.append(
            f"{strangers:,} of the images are not in the model's sums as these files. If it was trained on them before "
            "they changed, it still holds them: use --method retrain."
        )
    chosen = images[[places[contents[entry]] for entry in entries.nonzero()[:, 0].tolist()]]
    job.ledger = job.ledger.without(entries, features_of(job.model, chosen))
    assign_head(job.model, job.ledger.sums)
    details = {"subtracted": len(chosen), "remaining": len(job.ledger.labels)}
    return Outcome(Check(0, {}, missed), details=details, exact=not missed)
