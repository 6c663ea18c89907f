"""The part that `forget` and `debias` share: run the method, and describe what it made."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from unshortcut.algorithms.registry import Method, offered_by
from unshortcut.caveats import caveat
from unshortcut.engine.goals.classes import FORGET_IMAGES, LIMIT
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.verdict import judged
from unshortcut.errors import InputError
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.inputs import sample_of_data
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.requests import Removal
from unshortcut.records import Json, Record
from unshortcut.records.record import Hashes
from unshortcut.session import BoundModel, Session

CLASSES_UNCHECKED = caveat("classes-unchecked")
DEBIASING_UNDONE = caveat("debiasing-undone", "missed")


@dataclass
class Run:
    """One method at work on one model. The record's `seconds` count from when this is made."""

    session: Session
    bound: BoundModel
    removal: Removal
    method: Method
    options: Any
    base: BaseFinder

    def __post_init__(self) -> None:
        self._hashes = Hashes(self.bound.weights, self.session.data.listing.digest)
        self._start = time.perf_counter()

    def outcome(self, job: Job) -> Outcome:
        self._require_enough(job)
        outcome = self.method.run(job, self.options)
        return judged(job, outcome, self.method.strict) if job.kind == "forget" else outcome

    def made(self, job: Job, outcome: Outcome, report: Json) -> Made:
        """`report` has the record's keys that are particular to the verb."""
        bound, missed = self.bound, list(outcome.check.missed)
        if not job.model.is_finite():
            job.reset()
            missed.append("The weights stopped being finite, so they were rolled back to the original's.")
            outcome = replace(outcome, plan=None, removable_head=None)
        missed += [] if outcome.is_retrained else _came_back(bound, job)
        earlier, has_val = bound.record, bool(len(bound.images.in_split("val")))
        # Retrained weights keep nothing of the rows that earlier commands trained on.
        inherited = Record() if outcome.is_retrained else earlier
        is_debiased = job.kind == "debias" or (earlier.debiased and not self.method.retrains)
        is_debiased |= bool(outcome.removable_head and outcome.removable_head.is_balanced)
        if earlier.debiased and not is_debiased:
            job.notes.add(
                DEBIASING_UNDONE, "The model was retrained, which undoes its debiasing. Run debias on the result."
            )
        figures: Json = {"validation": outcome.check.figures, "search": outcome.search, "details": outcome.details}
        figures |= {"accuracy_change": None, **outcome.accuracy}
        record = Record(
            job=job.kind,
            method=self.method.name,
            seed=job.seed,
            seconds=time.perf_counter() - self._start,
            missed=missed,
            access="weights" if outcome.is_retrained else outcome.access if job.kind == "forget" else earlier.access,
            debiased=is_debiased,
            layers=job.changed_share(),
            fitted_on_val=(has_val and outcome.fitted_on_val) or inherited.fitted_on_val,
            selected_on_val=(has_val and bool(outcome.search or outcome.selected_on_val)) or inherited.selected_on_val,
            classes=[bound.classes.name(index) for index in job.classes],
            recipe=outcome.recipe or earlier.recipe,
            hashes=self._hashes,
            report={"options": asdict(self.options) | outcome.chosen, **report, **figures},
        )
        started_from = self.base if outcome.plan and outcome.plan["start"] == "base" and self.base() else None
        return Made(
            model=job.model,
            record=record,
            removal=self.removal,
            rows=job.kept if outcome.is_retrained else job.train + job.val,
            plan=outcome.plan,
            seed=job.seed,
            removable_head=outcome.removable_head,
            base=self.base.pin,
            started_from=started_from,
            consulted=[*outcome.consulted, *self.base.consulted] if outcome.plan else [],
            doubts=outcome.doubts,
        )

    def _require_enough(self, job: Job) -> None:
        if not (method := self.method).retrains:
            self.removal.require_honoured(None)
        if method.retrains and job.limits.max_loss is None and (lacking := sample_of_data(self.bound)):
            raise InputError(
                f"Method {method.name} retrains the model, which needs {lacking}. Name all of DATA, or if this is "
                "all that is left, say with --max-loss how much accuracy may go."
            )
        method.require(job.kind, offered_by(job), for_images=job.kind == "forget" and not job.classes)
        if 0 < (checked := len(set(job.train.present) - set(job.forgotten))) < len(job.remaining):
            job.notes.add(
                CLASSES_UNCHECKED,
                f"DATA has {checked} of the {len(job.remaining)} classes that stay, so only those were checked.",
            )


def _came_back(bound: BoundModel, job: Job) -> list[str]:
    """Whether a class that was forgotten earlier is predicted again. A goal for classes checks that itself."""
    earlier = bound.images.of_classes([] if job.classes else job.forgotten)
    if not len(earlier):
        return []
    images = earlier.sample_evenly(earlier.labels, FORGET_IMAGES, job.generator)
    before, after = (
        100 * images.task.predicts(predict(images))[:, job.forgotten].any(1).double().mean().item()
        for predict in (job.original.predict, job.network().predict)
    )
    if after <= max(before, LIMIT):
        return []
    return [f"A class that was forgotten earlier is back on {after:.0f}% of its images. Forget it again."]
