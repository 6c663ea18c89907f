"""`debias`, once the model is open: the job that removes the bias, and what the record says of it."""

from dataclasses import replace
from typing import Any

import torch

from unshortcut.caveats import caveat
from unshortcut.datasets.cues import UNREAD
from unshortcut.datasets.filters import format_filter, matching, split_by_filter
from unshortcut.datasets.images import Images
from unshortcut.datasets.masks import subject_columns
from unshortcut.discovery.scene import Scene
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.goals.groups import GroupCheck, GroupGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import FrozenModel, Network
from unshortcut.engine.teaching import Teacher
from unshortcut.pipeline.bias import Bias, settled
from unshortcut.pipeline.fit import require_fit
from unshortcut.pipeline.inputs import usable_images
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.recipes import retrainer
from unshortcut.pipeline.removable import head_among
from unshortcut.pipeline.unlabelled import MOST_TO_LABEL, TO_LABEL_FILE, worth_labelling
from unshortcut.pipeline.unlearning import Run
from unshortcut.records import Json
from unshortcut.session import BoundModel, Session

UNTAUGHT = caveat("unlabelled-unused")
UNREAD_ROWS = caveat("attribute-unread")

NAMED_GROUPS = 3


def rows_for(session: Session, bound: BoundModel, bias: Bias) -> Images:
    """The rows to work on, once the model and the filter are known to fit them."""
    images = usable_images(bound, "Debiasing")
    is_unread = (images.table[bias.columns] == UNREAD).any(axis=1).to_numpy(dtype=bool)
    if is_unread.any():
        session.notes.add(UNREAD_ROWS, f"Left out {is_unread.sum():,} rows whose attribute is {UNREAD!r}.")
    require_fit(session, bound)
    if bias.conditions:
        split_by_filter(images[~is_unread].in_split("train").table, bias.conditions)
    return images[~is_unread]


def debiased(run: Run, images: Images, bias: Bias, teacher: Teacher | None = None) -> Made:
    session, generator = run.session, torch.Generator().manual_seed(run.session.seed)
    scene = Scene(run.bound.model, images.in_split("train"), images.in_split("val"), run.base, generator)
    bias, scene = settled(scene, bias, session)
    job = _job(run, images, bias, scene)
    job.teacher, record = teacher, run.bound.record
    # Groups that were found in the images would carry a trace of any that is removed later.
    if {*bias.columns} <= {*session.data.listing.table}:
        job.removable_head, job.head_rows = head_among(run.bound, session.data, job.train + job.val)
    outcome, claim = run.outcome(job), {"evidence": "none", "gain": None}
    assert isinstance(job.goal, GroupGoal)
    if outcome.removable_head:
        outcome.plan, outcome.recipe = record.provenance.plan, (record.recipe or {}) | {"balance": bias.columns}
        outcome.consulted = ("Whether to balance the groups.",)
    if isinstance(outcome.check, GroupCheck):
        claim = outcome.check.claim
        _add_figures(job, job.goal, outcome, outcome.check)
    if not outcome.check.met:
        advice = _way_forward(bias, job.goal.wanted, session)
        outcome.check = replace(outcome.check, missed=[*outcome.check.missed, advice])
    report: Json = {"attributes": bias.columns, "forget": bias.conditions and format_filter(bias.conditions)}
    report |= {"findings": bias.findings, "groupings": bias.trials, **claim}
    report |= {"edits": [each.name for each in bias.edits], "suspect": bias.suspicion}
    report |= {"collect": job.goal.wanted, "retain_checked": True}
    if not teacher:
        return run.made(job, outcome, report)
    if outcome.check.met and (name := outcome.details.get("chosen_method", "distil")) != "distil":
        session.notes.add(UNTAUGHT, f"The result is that of {name}, which did not learn from the unlabelled images.")
    lacking = sum(each["want"] - each["have"] for each in job.goal.wanted) or MOST_TO_LABEL * (not outcome.check.met)
    columns = [each for each in bias.columns if each in session.data.listing.table]
    files = {TO_LABEL_FILE: worth_labelling(job, teacher, lacking, columns)} if lacking else {}
    to_label = [name for table in files.values() for name in table["file_name"]]
    report["unlabelled"] = {"count": len(teacher.unlabelled), "teacher": teacher.name, "to_label": to_label}
    made = run.made(job, outcome, report)
    return replace(made, unlabelled=session.data.hashes(teacher.unlabelled), attachments=files)


def _add_figures(job: Job, goal: GroupGoal, outcome: Outcome, check: GroupCheck) -> None:
    """The search saw a sample of val, in bfloat16 where it could. What is reported is measured as the audit would."""
    # Weights that were fitted on val keep their cross-validated figures.
    if not outcome.fitted_on_val:
        exact = goal.measured(*(Network(each, fast=False).predict for each in (job.original.model, job.model)))
        if isinstance(exact, GroupCheck):
            outcome.check = check = replace(check, figures=check.figures | exact.figures, details=exact.details)
    outcome.details |= check.details


def _job(run: Run, images: Images, bias: Bias, scene: Scene) -> Job:
    session, bound, train, val = run.session, run.bound, scene.train, scene.val
    grouped = train + val
    biased = grouped[matching(grouped.table, bias.conditions)] if bias.conditions else grouped[:0]
    original = FrozenModel.copy_of(bound.model)
    return Job(
        kind="debias",
        model=bound.model,
        original=original,
        goal=GroupGoal(original.predict, train, val, bias.columns, bias.cues, scene.generator, session.notes),
        train=train,
        val=val,
        to_forget=train - (train - biased),
        retain=train - biased,
        seed=session.seed,
        notes=session.notes,
        retrain=retrainer(session, bound, images - biased, run.base),
        kept=session.data.in_content_order(images - biased),
        forgotten=bound.forgotten_earlier,
        attributes=bias.columns,
        cues=bias.cues,
        base=run.base,
        frozen_base=lambda: scene.frozen_base,
    )


def _way_forward(bias: Bias, collect: list[dict[str, Any]], session: Session) -> str:
    if bias.edits and not bias.columns:
        return "`discover --edit` shows whether the model follows the edit at all, and whether the class survives it."
    if not bias.columns:
        return "If you suspect a shortcut, describe it with --suspect or --edit, or name a column with --attribute."
    wanted = [
        f"{each['want'] - each['have']} of {each['label']} with {each['column']}={each['attribute']}"
        for each in collect[:NAMED_GROUPS]
    ]
    if len(collect) > NAMED_GROUPS:
        wanted.append("and the rest of the record's `collect`")
    advice = "Add train images that conflict with the bias: the model has too few to learn from."
    if wanted:
        advice = f"Collect images for the val split, and as many for train: {', '.join(wanted)}."
    if session.data.unlabelled:
        advice += f" {TO_LABEL_FILE}, in the private store, lists the unlabelled images that are most worth labelling."
    else:
        advice += " Or give unlabelled images from where the model is used, with --unlabelled."
    if any(cue.name == "surround" for cue in bias.cues) and not subject_columns(session.data.listing):
        advice += " The subjects' masks were estimated. Your own, for 20 images or more, may do better: see --masks."
    return advice
