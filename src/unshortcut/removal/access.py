"""Which attacker `forget` protects a class from, and the default method that follows from that."""

from typing import Literal, get_args

from unshortcut.algorithms.registry import METHODS, Method, serving
from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError, unknown
from unshortcut.models.classifier import Classifier
from unshortcut.pipeline.inputs import sample_of_data
from unshortcut.session import BoundModel

Access = Literal["weights", "outputs"]

FOR_WEIGHTS, FOR_OUTPUTS, WITHOUT_HEAD = "rewind", "anchored", "delete"

OUTPUTS_ONLY = caveat("outputs-only")
WEIGHTS_UNPROTECTED = caveat("weights-unprotected", "missed")
_UNPROTECTED = "Only the outputs are protected: someone who holds these weights may bring the class back"


def check_access(access: str | None, method: Method | None, by_image: bool) -> None:
    if access is not None and access not in get_args(Access):
        raise unknown("access", str(access), get_args(Access))
    if access is not None and by_image:
        raise InputError("--access is for --class. Single images are always removed from the weights.")
    if access == "weights" and method and not method.retrains:
        retraining = [name for name in serving("forget") if METHODS[name].retrains]
        raise InputError(
            f"Method {method.name} keeps the original's layers, so it cannot give --access weights. "
            f"Leave out --method, or use one of: {', '.join(retraining)}."
        )


def default_method(
    bound: BoundModel, forgotten: list[int], access: Access | None, notes: Notes, *, any_share: bool
) -> str:
    """Where the weights cannot be protected, the outputs are, and that meets the goal only if it was asked for."""
    lacking = _lacking_for_weights(bound, forgotten, any_share)
    if access != "outputs" and not lacking:
        return FOR_WEIGHTS
    if access == "weights":
        raise InputError(f"--access weights needs {lacking}. Add that, or use --access outputs.")
    if access == "outputs":
        notes.add(OUTPUTS_ONLY, f"{_UNPROTECTED}.")
    else:
        notes.add(
            WEIGHTS_UNPROTECTED,
            f"{_UNPROTECTED}. Protecting the weights needs {lacking}. If nobody else gets them, pass --access outputs.",
        )
    return _for_outputs(bound, forgotten)


def _lacking_for_weights(bound: BoundModel, forgotten: list[int], any_share: bool) -> str | None:
    is_unserved = bound.images.task.is_multi_label and not METHODS[FOR_WEIGHTS].multi_label
    if is_unserved or bound.model.prompts is not None:
        return "a model that was trained to pick one of its classes"
    staying = [index for index in range(bound.model.class_count) if index not in forgotten]
    if len(staying) < 2:
        return "two classes or more that stay"
    if absent := sorted(set(staying) - set(bound.images.in_split("train").present)):
        return (
            f"train images of every class that stays, which {len(absent):,} of {len(staying):,} lack, "
            f"such as {bound.classes.name(absent[0])!r}"
        )
    return None if any_share else sample_of_data(bound)


def _for_outputs(bound: BoundModel, forgotten: list[int]) -> str:
    head = bound.model.head
    if name := _task_default(bound.model, bound.images, forgotten):
        return name
    # Without a bias, the mean of one remaining row would tie with it.
    if head is None or (bound.model.class_count - len(forgotten) == 1 and not head.has_bias):
        return WITHOUT_HEAD
    return FOR_OUTPUTS


def _task_default(model: Classifier, images: Images, forgotten: list[int]) -> str | None:
    """The default way to forget where the usual ones do not serve the model, and None where they do."""
    if images.task.is_multi_label:
        return "silence" if model.head and model.head.has_bias else "delete"
    if model.prompts is not None:
        return "redirect" if len(images.in_split("train") - images.of_classes(forgotten)) else "delete"
    return None
