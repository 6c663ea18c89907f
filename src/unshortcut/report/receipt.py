"""The top of the page for an audit of single images, in words that need no engineer."""

from typing import Any

_WORDS = {
    "forgotten": (
        "The model has forgotten {images}, as far as these tests can tell.",
        "Keep this receipt with the model. Delete the earlier model and its backups: they still hold the images.",
    ),
    "hidden": (
        "The model still gives {images} away.",
        "Do not report them as removed. Run unshortcut forget on them with the default method, and audit again.",
    ),
    "damaged": (
        "The model shows no sign of {images}, but it has become less accurate.",
        "Run unshortcut forget on the original again with all the training images, or with --method retrain.",
    ),
    "no-reference": (
        "This audit cannot tell whether the model has forgotten {images}.",
        "Audit again with --retrain 1, or train a model without them and pass it as --retrained:",
    ),
    "inconclusive": (
        "The evidence is too weak to say whether the model has forgotten {images}.",
        "This is not a pass. Pass --original, add test images, or audit several removals together.",
    ),
}


def headline_and_advice(audit: dict[str, Any]) -> tuple[str, str]:
    headline, advice = _WORDS[audit["verdict"]]
    count = audit["images"]["named_count"]
    return headline.format(images="this image" if count == 1 else f"these {count:,} images"), advice
