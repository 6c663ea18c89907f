"""The final check of `forget`: the accuracy lost on the retained classes. docs/methods.md gives the rule."""

import math
from dataclasses import replace

from torch import Tensor

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.accuracy import AccuracyJudge
from unshortcut.engine.goals.classes import ForgetGoal
from unshortcut.engine.goals.goal import Check, Outcome
from unshortcut.engine.goals.images import ImageGoal
from unshortcut.engine.job import Job
from unshortcut.engine.network import Network, Predict
from unshortcut.metrics.estimates import with_intervals

NO_VAL = caveat("accuracy-without-val")
FULL_RUN_LOST = caveat("full-run-lost")
CONFIDENCE_MOVED = caveat("confidence-moved")
NOTABLE_CONFIDENCE_CHANGE = 0.05


def check_removal(job: Job) -> Check:
    """The half of the goal that concerns what was removed. `judged` adds the other."""
    assert isinstance(job.goal, ForgetGoal | ImageGoal)
    return job.goal.check_removal(Network(job.model).predict)


def judge_of(job: Job, held_out: Images, *, is_retrained: bool) -> AccuracyJudge:
    """On the val rows, or without any on `held_out`: train rows that the method did not learn from."""
    val = job.val.in_split("val")
    # A class that loses all its training images is left out of the comparison.
    excused = sorted({*job.forgotten, *job.to_forget.present} - set(job.retain.present))
    val, held_out = (each - each.of_classes(excused) for each in (val, held_out))
    unseen = val if len(val) else held_out
    return AccuracyJudge(job.original.predict, unseen, job.retain - unseen, job.seed, is_retrained=is_retrained)


def judged(job: Job, outcome: Outcome, strict: bool) -> Outcome:
    """With `strict`, the default --max-loss applies where none is given."""
    if outcome.accuracy:
        return outcome
    if not job.model.is_finite():
        return replace(outcome, accuracy=with_intervals(accuracy_change=None))
    # An exact result trains on every train row that stays.
    judge = judge_of(job, job.val[:0] if outcome.is_retrained else job.val, is_retrained=outcome.is_retrained)
    predict = job.predict_by_head if job.changed_only_head() else Network(job.model).predict
    return weighed(job, outcome, judge, predict, predict(judge.images), strict=strict)


def weighed(
    job: Job,
    outcome: Outcome,
    judge: AccuracyJudge,
    predict: Predict,
    logits: Tensor,
    *,
    strict: bool = True,
    temperature: float = 1.0,
    fixes: tuple[str, ...] = (),
) -> Outcome:
    """With the record's figures, and a miss unless the loss is within the limit. `logits` are on the judge's images."""
    assert isinstance(job.goal, ForgetGoal | ImageGoal)
    # With only the class's images, retain accuracy cannot be checked, which is a miss only under --max-loss.
    limit = job.limits.own_max_loss if strict and len(job.retain) + len(judge.images) else job.limits.max_loss
    hits, check = judge.hits(logits), outcome.check
    # A collapse is already reported.
    if limit is not None and not check.collapsed:
        is_full = outcome.full_run is not None and not job.lacking_rows
        shown = judge.shown_loss(hits, predict)
        possible = [] if is_full or _spares_other_labels(job) else [judge.possible_loss(hits)]
        losses = [each for each in (shown, *possible) if each.points > limit]
        # Only a record can tell that this was the original's training. Otherwise a loss is a sign that it was not.
        if losses and is_full and outcome.full_run == "recipe" and job.limits.max_loss is None:
            job.notes.add(FULL_RUN_LOST, f"{shown.text} This was a full run of the model's own recipe.")
        elif losses:
            ways = _ways_out(job, outcome, judge, fixes, is_shown=shown.points > limit)
            accept = f"accept it with --max-loss {math.ceil(max(each.points for each in losses))}"
            text = f"{losses[0].text} The limit is {limit:g} points. To go on, {', or '.join([*ways, accept])}."
            check = replace(check, missed=[*check.missed, text])
    described = judge.described(logits, limit, temperature)
    if figures := described.get("accuracy"):
        key, was, now = job.goal.accuracy_key, figures["original_confidence"], figures["confidence"]
        check = replace(check, figures={key: figures["after"], f"original_{key}": figures["before"]} | check.figures)
        if abs(now - was) > NOTABLE_CONFIDENCE_CHANGE:
            job.notes.add(
                CONFIDENCE_MOVED,
                f"The mean confidence moved from {was:.2f} to {now:.2f}. Set any serving threshold again.",
            )
    if judge.judged_on != "val rows" and len(job.retain):
        how = "was compared on held-out rows, which the original learned from" if figures else "was not measured"
        job.notes.add(NO_VAL, f"DATA has no val rows, so accuracy {how}. Add some to see the change on unseen images.")
    return replace(outcome, check=check, accuracy=described)


def _spares_other_labels(job: Job) -> bool:
    """Labels do not compete, so one whose output is computed by the same weights has lost nothing."""
    if not (job.train.task.is_multi_label and job.changed_only_head()):
        return False
    new, old, stay = job.model.linear_head, job.original.model.linear_head, job.remaining
    return new.weight[stay].equal(old.weight[stay]) and new.bias[stay].equal(old.bias[stay])


def _ways_out(job: Job, outcome: Outcome, judge: AccuracyJudge, fixes: tuple[str, ...], *, is_shown: bool) -> list[str]:
    ways = {
        f"add the {job.lacking_rows or 0:,} training rows that DATA lacks": job.lacking_rows,
        "make sure that DATA has every training row": is_shown and outcome.is_retrained and job.lacking_rows is None,
        "add val rows": not is_shown or judge.judged_on != "val rows",
        "pass your training function as --trainer": (outcome.is_retrained or outcome.access == "weights")
        and not outcome.full_run,
    }
    return [*(way for way, applies in ways.items() if applies), *fixes]
