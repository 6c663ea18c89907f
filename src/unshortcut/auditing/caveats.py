"""What a reader must know before trusting an audit's figures. Each is a note in terminal, JSON and page."""

from collections.abc import Iterator
from typing import Any


def caveats(audit: dict[str, Any], record: dict[str, Any]) -> Iterator[str]:
    """`record` is the audited model's."""
    answer = audit["models"]["model"].get("only_answer")
    if answer is not None:
        gaps = " That alone closes the fairness gaps, so they count as undefined." if audit["attributes"] else ""
        yield f"The model predicts one class, {answer!r}, for nearly every image.{gaps}"
    if not audit["classes"] or not audit.get("by_class"):
        return
    if audit["access"]["weights"] is None:
        yield "Only attacks on the outputs ran. Someone who holds the weights may still recover the class."
    passed = "forgotten" in audit["access"].values()
    if passed and "original" not in audit["models"]:
        yield (
            "This is weak evidence: without --original, nothing shows that these attacks find the class in a model "
            "that has it."
        )
    if passed and len(audit["references"]) == 1:
        yield "With one reference, the spread between seeds is assumed. More, as from --retrain 3, measure it."
    for access, verdict in audit["access"].items():
        if verdict == "inconclusive":
            yield f"The evidence on the {access} is too weak for a verdict. {audit['reasons'][access]}"
    if audit["traces"]:
        yield (
            f"Clearly less of the class is found than after retraining, by {', '.join(audit['traces'])}. "
            "That does not bring it back, but it shows that it was removed."
        )
    if audit["verdict"] == "hidden" and record.get("exact"):
        yield (
            "The model's record says that it takes nothing from the class, and no record decides a verdict. A model "
            "that is more accurate than its reference can also show more of a class that it never saw."
        )
