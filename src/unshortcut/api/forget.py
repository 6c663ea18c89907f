from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from unshortcut.algorithms.registry import find_method
from unshortcut.api.result import Result
from unshortcut.api.session import DataSource, Joined, Names, Session, as_names
from unshortcut.api.unlearning import retrainer, run_method, train_and_val
from unshortcut.datasets.labels import LabelMap
from unshortcut.engine.forget_goal import ForgetGoal
from unshortcut.engine.job import Job
from unshortcut.errors import InputError
from unshortcut.models.dropped import require_droppable
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import Labels, ModelHints, ModelSource, PathLike, Preprocess, load_model
from unshortcut.options import build_options

DEFAULT_METHOD = "anchored"
FALLBACK_METHOD = "delete"


def forget(
    model: ModelSource,
    data: DataSource,
    classes: Names,
    *,
    out: PathLike | None = None,
    drop_output: bool = False,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    arch: str | None = None,
    labels: Labels = None,
    size: int | None = None,
    preprocess: Preprocess = None,
    label_map: LabelMap = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Result:
    """Return a copy of `model` that has forgotten `classes`. `data` may hold only their images.

    `drop_output` also takes their outputs and names out of the model.
    """
    chosen = find_method(method or DEFAULT_METHOD, "forget")
    settings: Any = build_options(chosen.options, options, chosen.name)
    session = Session(
        data,
        out=out,
        overwrite=overwrite,
        other_inputs=[model, labels, preprocess],
        device=device,
        label_map=label_map,
    )
    with repeatable(seed, session.device):
        joined = session.join(load_model(model, ModelHints(arch, labels, size, preprocess), session.notes))
        targets = _targets(session, joined, as_names(classes))
        if drop_output:
            require_droppable(joined.stored, joined.model, {*joined.dropped, *targets})
        head, remaining = joined.model.head, joined.model.class_count - len({*targets, *joined.forgotten_earlier})
        # Without a bias, the mean of one remaining row would tie with it.
        if method is None and (head is None or (remaining == 1 and not head.has_bias)):
            session.notes.add(f"The model's last layer does not suit {DEFAULT_METHOD}, so {FALLBACK_METHOD} was used.")
            chosen = find_method(FALLBACK_METHOD, "forget")
            settings = build_options(chosen.options, options, chosen.name)

        def describe_job(job: Job) -> dict[str, Any]:
            assert isinstance(job.goal, ForgetGoal)
            if not job.goal.checks_retain:
                session.notes.add("DATA has no images of other classes, so damage to them was not measured.")
            return {
                "classes": [joined.classes.name(index) for index in targets],
                "retain_checked": job.goal.checks_retain,
            }

        make_job = partial(_job, session, joined, targets, seed)
        return run_method(
            session, joined, make_job, chosen, settings, describe_job, drop=targets if drop_output else ()
        )


def _targets(session: Session, joined: Joined, names: list[str]) -> list[int]:
    targets = joined.outputs_named(names)
    if not targets:
        raise InputError("Name the class to forget with --class.")
    for index in targets:
        if not len(joined.images.in_split("train").of_classes([index])):
            raise InputError(
                f"DATA has no train images of {joined.classes.name(index)!r}. Add some, or join DATA's name "
                "for it with --label-map."
            )
    remaining = joined.model.class_count - len({*targets, *joined.forgotten_earlier})
    if remaining == 0:
        raise InputError("That would forget every class of the model. Leave at least one.")
    if remaining == 1:
        session.notes.add("Only one class remains, so forgetting is trivial: always predicting it meets the goal.")
    return targets


def _job(session: Session, joined: Joined, targets: list[int], seed: int) -> Job:
    generator = torch.Generator().manual_seed(seed)
    gone = list(dict.fromkeys(joined.forgotten_earlier + targets))
    train, val, held_out = train_and_val(joined.images, [], generator)
    return Job(
        kind="forget",
        model=joined.model,
        goal=ForgetGoal(train, val, gone, held_out, generator),
        train=train,
        val=val,
        forget=train.of_classes(targets),
        retain=train - train.of_classes(gone),
        seed=seed,
        notes=session.notes,
        retrain=retrainer(session, joined, joined.images - joined.images.of_classes(gone), seed),
        classes=targets,
        gone=gone,
    )
