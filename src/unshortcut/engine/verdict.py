"""The last look at a result of `forget`: what it cost the classes that stay."""

from dataclasses import replace
from typing import Any

from unshortcut.caveats import caveat
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.accuracy import AccuracyJudge, Comparison, Rows
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Network

NO_VAL = caveat("accuracy-without-val")
LOSS_UNSURE = caveat("accuracy-loss-unsure")
CONFIDENCE_MOVED = caveat("confidence-moved")
NOTABLE_CONFIDENCE_CHANGE = 0.05
TRAINING_ROWS = 1000


def judged(job: Job, outcome: Outcome, own: bool) -> Outcome:
    """Add the record's figures on accuracy. A method of our `own` is held to --max-loss even where it is not given."""
    if outcome.accuracy:
        return outcome
    judge = last_judge(job, is_fresh=outcome.exact)
    if judge is None or not job.model.is_finite():
        return replace(outcome, accuracy={"accuracy_change": None, "intervals": {"accuracy_change": None}})
    max_loss = job.limits.own_max_loss if own else job.limits.max_loss
    comparison = judge.compare(job.predict_by_head if job.changed_only_head() else Network(job.model).predict, max_loss)
    # A method that already reports a collapse has said it all.
    missed = outcome.check.missed + ([] if outcome.check.collapsed else comparison.missed)
    accuracy = report(job, judge, comparison, max_loss)
    return replace(outcome, check=replace(outcome.check, missed=missed), accuracy=accuracy)


def last_judge(job: Job, *, is_fresh: bool) -> AccuracyJudge | None:
    """The judge of the finished result. A method may ask it first, and so stay within --max-loss."""
    staying = job.val - job.val.of_classes(job.gone)
    # Where DATA has no val rows, both models learned from the job's: an exact result trains on every row that stays.
    val = staying.in_split("val")
    scored = val if len(val) else staying + job.retain.sample(max(TRAINING_ROWS - len(staying), 0), job.generator)
    return judge_of(job, scored, job.retain, "val rows" if len(val) else "training rows", is_fresh=is_fresh)


def judge_of(job: Job, scored: Images, trained: Images, rows: Rows, *, is_fresh: bool = True) -> AccuracyJudge | None:
    """None if there is nothing to judge on. A class whose every training image goes is not held against the result."""
    emptied = set(job.to_forget.present) - set(job.retain.present)
    scored = scored - scored.of_classes(sorted(emptied))
    return (
        AccuracyJudge(job.original.predict, scored, trained, job.gone, rows, job.seed, is_fresh=is_fresh)
        if len(scored)
        else None
    )


def report(
    job: Job, judge: AccuracyJudge, comparison: Comparison, max_loss: float | None, temperature: float = 1.0
) -> dict[str, Any]:
    described = judge.described(comparison, max_loss, temperature)
    before, after = (described["accuracy"][key] for key in ("original_confidence", "confidence"))
    if judge.judged_on != "val rows":
        job.notes.add(
            NO_VAL,
            "DATA has no val rows, so accuracy was compared on rows that trained the original, which show only a "
            "large loss. Add some to measure the change on unseen images.",
        )
    elif max_loss is not None and comparison.change.value < -max_loss and not comparison.missed:
        job.notes.add(
            LOSS_UNSURE,
            f"Accuracy fell by {-comparison.change.value:.1f} points on {len(judge.images):,} val rows, which are too "
            f"few to tell that from sampling error. The loss may be up to {-comparison.change.low:.1f}. "
            "Add val rows to be sure.",
        )
    if abs(after - before) > NOTABLE_CONFIDENCE_CHANGE:
        job.notes.add(
            CONFIDENCE_MOVED,
            f"The mean confidence moved from {before:.2f} to {after:.2f}. Set any serving threshold again.",
        )
    return described
