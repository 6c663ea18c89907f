from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

from unshortcut.algorithms.registry import find_method
from unshortcut.api.access import Plan, check_access, plan
from unshortcut.api.bases import BaseFinder
from unshortcut.api.forget_images import forget_images
from unshortcut.api.jobs import class_job
from unshortcut.api.result import Result
from unshortcut.api.session import BoundModel, DataSource, Names, Session, as_names
from unshortcut.api.shared import Shared, takes_shared
from unshortcut.api.unlearning import run_method
from unshortcut.datasets.named_images import ImageNames, name_images
from unshortcut.engine.goals.classes import ForgetGoal
from unshortcut.engine.job import Job, Limits
from unshortcut.engine.removable import is_still_frozen, read_ledger
from unshortcut.errors import InputError
from unshortcut.models.dropped import require_droppable
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.options import build_options


@takes_shared
def forget(
    model: ModelSource,
    data: DataSource,
    classes: Names = None,
    *,
    images: ImageNames = None,
    forget: str | None = None,
    access: str | None = None,
    base: ModelSource | None = None,
    out: PathLike | None = None,
    private: PathLike | None = None,
    drop_output: bool = False,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    **shared: Unpack[Shared],
) -> Result:
    """Return a copy of `model` that has forgotten `classes`, or `images`, or the rows that the filter `forget` names.

    For a class, `data` may hold only its images, and `drop_output` also takes its output and name out of the model.
    `access` names the attacker to protect it from: one who holds the `weights`, or one who sees only `outputs`.
    """
    by_image = _is_by_image(as_names(classes), images, forget, drop_output)
    check_access(access, method, by_image)
    if method is not None:
        named = find_method(method, "forget", for_images=by_image)
        build_options(named.options, options, named.name)
    session = Session(
        data,
        shared,
        out=out,
        private=private,
        other_inputs=[model, images, base],
        multi_label=not by_image,
    )
    with repeatable(session.seed, session.device):
        bound = session.open(model)
        ledger = read_ledger(model, bound.stored.module) if is_still_frozen(bound.model, bound.stored.record) else None
        get_base = BaseFinder(session, bound, base)
        if by_image:
            session.listing.verify()
            rows = name_images(bound.every_row, images, forget, session.notes)
            return forget_images(session, bound, rows, method, options, base=get_base, ledger=ledger, seed=session.seed)
        targets = _targets(session, bound, as_names(classes))
        if drop_output:
            require_droppable(bound.stored, bound.model, {*bound.dropped, *targets})
        if method or ledger:
            planned = Plan(method or "subtract")
        else:
            gone = list({*targets, *bound.forgotten_earlier})
            planned = plan(bound, gone, access, bool(options) and base is None, session.notes)
        chosen = find_method(planned.method, "forget")
        fallback = find_method(planned.fallback, "forget") if planned.fallback else None
        settings: Any = build_options(chosen.options, options, chosen.name)

        def describe_job(job: Job) -> dict[str, Any]:
            assert isinstance(job.goal, ForgetGoal)
            if not job.goal.checks_retain and chosen.name != "subtract":
                session.notes.add("DATA has no images of other classes, so damage to them was not measured.")
            return {
                "classes": [bound.classes.name(index) for index in targets],
                "retain_checked": job.goal.checks_retain,
            }

        make_job = partial(class_job, session, bound, targets, session.seed, get_base, ledger, Limits())
        drop = targets if drop_output else ()
        return run_method(session, bound, make_job, chosen, settings, describe_job, drop=drop, fallback=fallback)


def _is_by_image(classes: list[str], images: ImageNames, forget: str | None, drop_output: bool) -> bool:
    if bool(classes) + (images is not None) + (forget is not None) != 1:
        raise InputError("Name what to forget with one of --class, --images and --forget.")
    if drop_output and not classes:
        raise InputError("--drop-output takes out a class's output, so it needs --class.")
    return not classes


def _targets(session: Session, bound: BoundModel, names: list[str]) -> list[int]:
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
        session.notes.add("Only one class remains, so forgetting is trivial: always predicting it meets the goal.")
    return targets
