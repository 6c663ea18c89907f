"""Which attacker `forget` protects a class from, and the method that follows from that."""

from typing import NamedTuple

from unshortcut.algorithms.registry import METHODS, serving
from unshortcut.api.session import BoundModel
from unshortcut.api.tasks import task_default
from unshortcut.caveats import Notes
from unshortcut.engine.goals.goal import Check
from unshortcut.errors import InputError, unknown

ACCESSES = ("outputs", "weights")
FOR_WEIGHTS, FOR_OUTPUTS, WITHOUT_HEAD = "rewind", "anchored", "delete"
# With fewer images of a class that stays, it can be neither relearned nor checked.
LEAST_IMAGES = 20
UNPROTECTED = (
    "Only the outputs are protected: someone who holds these weights may bring the class back from their layers."
)


class Plan(NamedTuple):
    method: str
    # Runs instead if `method` misses its goal.
    fallback: str | None = None


def check_access(access: str | None, method: str | None, by_image: bool) -> None:
    if access is not None and access not in ACCESSES:
        raise unknown("access", str(access), ACCESSES)
    if access is not None and by_image:
        raise InputError("--access is for --class. Single images are always removed from the weights.")
    fresh = [name for name in serving("forget") if METHODS[name].fresh]
    if access == "weights" and method not in (None, *fresh):
        raise InputError(
            f"Method {method} keeps the original's layers, so it cannot give --access weights. "
            f"Leave out --method, or use one of: {', '.join(fresh)}."
        )


def plan(bound: BoundModel, gone: list[int], access: str | None, has_options: bool, notes: Notes) -> Plan:
    """The default. Options without a method are `anchored`'s, unless they come with --access weights."""
    lacking = _lacking_for_weights(bound, gone)
    if access == "weights" and lacking:
        raise InputError(f"--access weights needs {lacking}. Add that, or use --access outputs.")
    for_outputs = _for_outputs(bound, gone)
    if access == "weights" or (access is None and not lacking and not has_options):
        if bound.stored.record.get("job") == "debias":
            notes.add(f"{FOR_WEIGHTS} trains anew, which undoes the model's debiasing. Run debias on the result again.")
        return Plan(FOR_WEIGHTS, None if access else for_outputs)
    if for_outputs == WITHOUT_HEAD:
        notes.add(f"The model's last layer does not suit {FOR_OUTPUTS}, so {WITHOUT_HEAD} was used.")
    notes.add(f"{UNPROTECTED} --access weights protects them too" + (f", and needs {lacking}." if lacking else "."))
    return Plan(for_outputs)


def fell_back(tried: str, used: str, check: Check) -> str:
    cause = check.missed[0].partition(". Lower lr")[0].rstrip(".")
    return (
        f"{tried} missed its goal, so {used} was used. {cause}. {UNPROTECTED} "
        "To protect them too, bring all the training images, and with --base the weights that training began from."
    )


def _lacking_for_weights(bound: BoundModel, gone: list[int]) -> str | None:
    if bound.images.task.is_multi_label or bound.model.prompts is not None:
        return "a model that was trained to pick one of its classes"
    counts = bound.images.in_split("train").labels.bincount(minlength=bound.model.class_count).tolist()
    staying = [index for index in range(len(counts)) if index not in gone]
    if len(staying) < 2:
        return "two classes or more that stay"
    short = [index for index in staying if counts[index] < LEAST_IMAGES]
    if not short:
        return None
    return (
        f"at least {LEAST_IMAGES} train images of every class that stays, which {len(short)} of {len(staying)} lack, "
        f"such as {bound.classes.name(short[0])!r}"
    )


def _for_outputs(bound: BoundModel, gone: list[int]) -> str:
    head = bound.model.head
    if name := task_default(bound.model, bound.images, gone):
        return name
    # Without a bias, the mean of one remaining row would tie with it.
    if head is None or (bound.model.class_count - len(gone) == 1 and not head.has_bias):
        return WITHOUT_HEAD
    return FOR_OUTPUTS
