"""Whether the model reads DATA as it did in training. One that is at chance on its own rows does not."""

import torch
from scipy.stats import binom
from torch import Tensor

from unshortcut.caveats import caveat
from unshortcut.engine.network import Network
from unshortcut.session import BoundModel, Session

MISREAD = caveat("model-misread", "refused")
UNTRAINED = caveat("model-untrained", "missed")

IMAGES = 256
SIGNIFICANCE = 0.01
# A class is taken for another when this share of at least so many of its images is.
MOSTLY, MIN_IMAGES = 0.8, 5


def require_fit(session: Session, bound: BoundModel) -> None:
    """Work on misread images would ruin a good model. One that was never trained has nothing to lose."""
    if reason := misfit(bound):
        session.notes.add(UNTRAINED if _seems_untrained(bound) else MISREAD, reason)


def misfit(bound: BoundModel) -> str | None:
    """Why the model seems to be read wrongly, with the likely causes. None if it is not, or too few images tell."""
    train = bound.images.in_split("train") - bound.removed
    train -= train.of_classes(bound.forgotten_earlier)
    is_multi_label = train.task.is_multi_label
    if is_multi_label:
        train = train[train.truth.any(1)]
    if not len(train) or (is_multi_label and len(train.labels.unique()) < 2):
        return None
    images = train.sample_evenly(train.labels, IMAGES, torch.Generator().manual_seed(0))
    logits, count = Network(bound.model).predict(images), bound.model.class_count
    if is_multi_label:
        # Of several labels, the one that stands highest above its usual level.
        answers, truth = (logits - logits.mean(0)).argmax(1), images.truth
    else:
        answers, truth = logits.argmax(1), images.labels[:, None] == torch.arange(count)
        if mixed := _mixed_up(images.labels, answers):
            taken, other = map(bound.classes.name, mixed)
            return (
                f"The model calls the train images of {taken!r} {other!r}, and another class's {taken!r}, so its "
                "classes are not in the order assumed. Give the order with --labels, or join names with --label-map."
            )
    right = int(truth[torch.arange(len(images)), answers].sum())
    # The accuracy of these predictions if they were shuffled.
    chance = truth.double().mean(0)[answers].mean().item() if len(images.present) > 1 else 1 / count
    is_above_chance = binom.sf(right - 1, len(images), chance) < SIGNIFICANCE
    if is_above_chance or binom.cdf(right, len(images), (1 + chance) / 2) >= SIGNIFICANCE:
        return None
    bits = images.decoder.decoding.bits
    depth = f"the range of the 16-bit images, which are read as {bits} bits, " if bits else ""
    return (
        f"The model gets {right} of {len(images)} train images right, which is no better than chance, so it is being "
        f"read wrongly. Check the order of its classes (--labels), its input (--size, --preprocess), {depth}"
        "and that it was trained on DATA."
    )


def _seems_untrained(bound: BoundModel) -> bool:
    """Low confidence on inputs that the caller preprocessed."""
    if bound.images.decoder.gives_pictures:
        return False
    confidence = Network(bound.model).predict(bound.images[:IMAGES]).softmax(1).amax(1).mean().item()
    return confidence < (1 + 1 / bound.model.class_count) / 2


def _mixed_up(labels: Tensor, answers: Tensor) -> tuple[int, int] | None:
    """A class and the output that it gets, where its own output goes to another class. Weak models merge classes,
    and only a wrong order exchanges them."""
    taken_for = {}
    for label in labels.unique().tolist():
        own = answers[labels == label]
        answer = int(own.mode().values)
        if len(own) >= MIN_IMAGES and answer != label and (own == answer).double().mean() >= MOSTLY:
            taken_for[label] = answer
    return next(((label, answer) for label, answer in taken_for.items() if label in taken_for.values()), None)
