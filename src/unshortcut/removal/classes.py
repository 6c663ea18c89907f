"""The part of `forget` that is particular to whole classes."""

from typing import Any

from unshortcut.algorithms.registry import METHODS, Method
from unshortcut.auditing.without_reference import recovered_from_outputs
from unshortcut.caveats import caveat
from unshortcut.engine.goals.classes import ForgetGoal
from unshortcut.engine.job import Job
from unshortcut.errors import InputError
from unshortcut.options import build_options
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.requests import Removal
from unshortcut.pipeline.unlearning import Run
from unshortcut.records import Json
from unshortcut.removal.access import FOR_OUTPUTS, FOR_WEIGHTS, Access, default_method
from unshortcut.removal.jobs import Settings, class_job
from unshortcut.session import BoundModel, Session

OTHERS_UNMEASURED = caveat("other-classes-unmeasured")
CLASS_RECOVERED = caveat("recovered-from-outputs", "missed")
OUTPUTS_UNATTACKED = caveat("outputs-unattacked")
ONE_CLASS_LEFT = caveat("one-class-left")


def forget_classes(
    session: Session, bound: BoundModel, removal: Removal, access: Access | None, settings: Settings
) -> Made:
    method = settings.method or METHODS[_default(session, bound, removal.classes, access, settings)]
    run = Run(session, bound, removal, method, _options(method, settings), settings.base)
    job = class_job(session, bound, removal, settings)
    made = run.made(job, run.outcome(job), described := report(job))
    if not described["retain_checked"]:
        session.notes.add(OTHERS_UNMEASURED, "DATA has no images of other classes, so damage to them was not measured.")
    if access == "outputs" and not method.retrains:
        _attack_outputs(job)
    return made


def report(job: Job) -> Json:
    assert isinstance(job.goal, ForgetGoal)
    return {"retain_checked": job.goal.checks_retain}


def _attack_outputs(job: Job) -> None:
    """No retrained model exists to compare with, so the result is attacked here."""
    if not len(job.retain):
        job.notes.add(OUTPUTS_UNATTACKED, "Without images of other classes, no attack on the outputs could be run.")
    arguments = job.model, job.original.model, job.to_forget, job.retain, job.classes, job.forgotten, job.seed
    for sentence in recovered_from_outputs(*arguments):
        job.notes.add(CLASS_RECOVERED, sentence)


def _default(session: Session, bound: BoundModel, targets: list[int], access: Access | None, settings: Settings) -> str:
    forgotten = list({*targets, *bound.forgotten_earlier})
    return default_method(bound, forgotten, access, session.notes, any_share=settings.limits.max_loss is not None)


def _options(method: Method, settings: Settings) -> Any:
    try:
        return build_options(method.options, settings.options, method.name)
    except InputError as error:
        if settings.method or method.name != FOR_WEIGHTS:
            raise
        raise InputError(f"{error} For the options of {FOR_OUTPUTS}, add --access outputs.") from error


def outputs_to_forget(session: Session, bound: BoundModel, names: list[str]) -> list[int]:
    targets = bound.outputs_named(names)
    for index in targets:
        if not len(bound.images.in_split("train").of_classes([index])):
            raise InputError(
                f"DATA has no train images of {bound.classes.name(index)!r}. Add some, or join DATA's name "
                "for it with --label-map."
            )
    remaining = bound.model.class_count - len({*targets, *bound.forgotten_earlier})
    if remaining == 0:
        raise InputError("That would forget every class of the model. Leave at least one.")
    if remaining == 1 and not bound.images.task.is_multi_label:
        session.notes.add(ONE_CLASS_LEFT, "Only one class remains, so forgetting is trivial: it is always predicted.")
    return targets
