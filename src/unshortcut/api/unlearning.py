"""The part that `forget` and `debias` share: split the data, run the method, record what happened."""

import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import Any

from unshortcut.algorithms.registry import Method, offered_by
from unshortcut.api.access import fell_back
from unshortcut.api.history import Removal
from unshortcut.api.result import Result, finish
from unshortcut.api.session import BoundModel, Session
from unshortcut.engine.goals.classes import FORGET_IMAGES, LIMIT
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.models.stored import weights_hash
from unshortcut.options import build_options


def run_method(
    session: Session,
    bound: BoundModel,
    make_job: Callable[[], Job],
    method: Method,
    options: Any,
    describe_job: Callable[[Job], dict[str, Any]],
    removal: Removal | None = None,
    drop: Collection[int] = (),
    fallback: Method | None = None,
) -> Result:
    hashes = {"weights": bound.stored_hash or weights_hash(bound.model.module), "data": session.listing.verify()}
    start = time.perf_counter()
    job = make_job()
    method.require(job.kind, offered_by(job), for_images=job.kind == "forget" and not job.classes)
    checked = len(set(job.train.present) - set(job.gone))
    if 0 < checked < len(job.remaining) and method.name != "subtract":
        job.notes.add(f"DATA has {checked} of the {len(job.remaining)} classes that stay, so only those were checked.")
    said = dict(job.notes)
    outcome = method.run(job, options)
    if fallback and not outcome.check.met:
        job.notes.clear()
        job.notes |= said
        job.notes.add(fell_back(method.name, fallback.name, outcome.check))
        job.reset()
        method, options = fallback, build_options(fallback.options, None, fallback.name)
        outcome = method.run(job, options)
    missed = list(outcome.check.missed)
    if not job.model.is_finite():
        job.reset()
        missed.append("The weights stopped being finite, so they were rolled back to the original's.")
    missed += [] if outcome.exact else _came_back(bound, job)
    seconds = time.perf_counter() - start
    earlier = bound.stored.record
    fields: dict[str, Any] = {"job": job.kind, "method": method.name, "options": asdict(options) | outcome.chosen}
    fields |= {"seed": job.seed, "seconds": seconds, "goal_met": not missed, "missed": missed, "exact": outcome.exact}
    fields |= _provenance(bound, job, outcome)
    fields |= {"forgotten_classes": [bound.classes.name(index) for index in job.gone], **describe_job(job)}
    fields |= {"validation": outcome.check.figures, "search": outcome.search, "details": outcome.details}
    fields |= {"recipe": earlier.get("recipe"), "hashes": hashes}
    if outcome.exact and job.kind == "forget" and earlier.get("debiased"):
        session.notes.add("The model was learned afresh, so the earlier debiasing is undone. Run debias again.")
    # Any other change to the weights leaves the sums behind.
    ledger = job.ledger if method.name == "subtract" else None
    return finish(session, bound, fields, removal or Removal(fields.get("classes", ())), drop, ledger)


def _provenance(bound: BoundModel, job: Job, outcome: Outcome) -> dict[str, Any]:
    earlier, has_val = bound.stored.record, bool(len(bound.images.in_split("val")))
    # An exact result starts afresh, so nothing of what earlier commands learned from stays in it.
    inherited = {} if outcome.exact else earlier
    access = "weights" if outcome.exact else outcome.access if job.kind == "forget" else earlier.get("access")
    return {
        "access": access,
        "debiased": job.kind == "debias" or inherited.get("debiased", False),
        "layers": job.changed_share(),
        "fitted_on_val": (has_val and outcome.fitted_on_val) or inherited.get("fitted_on_val", False),
        "selected_on_val": (has_val and bool(outcome.search)) or inherited.get("selected_on_val", False),
        **({"base": earlier["base"]} if "base" in earlier else {}),
    }


def _came_back(bound: BoundModel, job: Job) -> list[str]:
    """A goal that watches forgotten classes is not asked twice. For the others, this is the only look."""
    earlier = bound.images.of_classes([] if job.classes else job.gone)
    if not len(earlier):
        return []
    images = earlier.sample_evenly(earlier.labels, FORGET_IMAGES, job.generator)
    before, after = (
        100 * images.task.predicts(predict(images))[:, job.gone].any(1).double().mean().item()
        for predict in (job.original.predict, job.network().predict)
    )
    if after <= max(before, LIMIT):
        return []
    return [f"A class that was forgotten earlier is back on {after:.0f}% of its images. Forget it again."]
