"""What the verbs need before they start: the rows that they may use."""

from unshortcut.api.session import BoundModel
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError


def usable_images(bound: BoundModel, verb: str) -> Images:
    """The rows outside the test split, less whatever was removed from the model earlier."""
    images = bound.images - bound.removed - bound.images.in_split("test")
    images -= images.of_classes(bound.forgotten_earlier)
    if len(images.in_split("train").labels.unique()) < 2:
        raise InputError(f"{verb} needs train images of two classes or more. Add the other classes to DATA.")
    return images
