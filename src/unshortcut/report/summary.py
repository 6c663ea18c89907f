"""The top of the page: what the audit found, in a plain sentence, and what to do next."""

from typing import Any, NamedTuple

from unshortcut.report.receipt import headline_and_advice

MAX_NAMED = 4


class Summary(NamedTuple):
    headline: str
    reason: str
    advice: str
    command: str | None = None


def summarise(audit: dict[str, Any]) -> Summary:
    if "images" in audit:
        headline, advice = headline_and_advice(audit)
        return Summary(
            headline, audit["reason"], advice, audit["commands"]["retrain"] if advice.endswith(":") else None
        )
    if audit["verdict"]:
        return _of_forgetting(audit)
    model, original = audit["models"]["model"], audit["models"].get("original")
    overall = f"{model['accuracy']:.1f}% of {model['count']} images"
    if model["only_answer"] is not None:
        return Summary(
            f"The model answers “{model['only_answer']}” for nearly every image.",
            f"It is right on {overall}. It treats groups alike only because it no longer tells classes apart.",
            "Do not use this model. If it came from unlearning, go back to the original and lower the rate.",
        )
    if not audit["attributes"]:
        weakest = min(model["by_class"], key=lambda each: each["accuracy"])
        reason = f"Its weakest class is “{weakest['label']}”, at {weakest['accuracy']:.1f}%."
        if model.get("accuracy_without_duplicates") is not None:
            reason += (
                f" Without the copies of training images, it is right on {model['accuracy_without_duplicates']:.1f}%."
            )
        return Summary(
            f"The model is right on {overall}.",
            reason,
            "Look at its most confident errors below. Run unshortcut discover to look for a shortcut, or add --class "
            "to check that a class is forgotten, or --attribute to compare groups.",
        )
    worst = min((group for group in model["groups"] if group["count"]), key=lambda group: group["accuracy"])
    reason = f"That group is “{worst['label']}” with “{worst['attribute']}”. Overall the model is right on {overall}."
    if original:
        reason += f" The original's worst group is at {original['worst_group_accuracy']:.1f}%,"
        reason += f" and its accuracy at {original['accuracy']:.1f}%."
    if worst["intervals"]["accuracy"][1] >= model["intervals"]["accuracy"][0]:
        advice = "No group is clearly behind. Small groups can hide a gap, so check the counts below."
    elif original:
        advice = "That group is clearly behind. If the gap matters, add images of it and run unshortcut debias on them."
    else:
        advice = "That group is clearly behind. Run unshortcut debias, and audit its result with this as --original."
    return Summary(f"The worst group is at {worst['accuracy']:.1f}% accuracy.", reason, advice)


def _of_forgetting(audit: dict[str, Any]) -> Summary:
    names = [f"“{name}”" for name in audit["classes"]]
    named = " and ".join(names) if len(names) <= MAX_NAMED else f"the {len(names)} classes"
    retrain = audit["commands"]["retrain"]
    instead = "retrain without the class:" if retrain else "use the retrained model."
    headline, advice = {
        "forgotten": (
            f"The model has forgotten {named}, as far as these tests can tell.",
            "Keep this report with the model, and audit again if it is trained further.",
        ),
        "hidden": (
            f"The model has only hidden {named}, not forgotten it.",
            "Do not release it as having forgotten. Run unshortcut forget on the original with --access weights "
            f"and images of the other classes too. If that was done, {instead}",
        ),
        "remembered": (
            f"The model still remembers {named}.",
            f"Run unshortcut forget with the default method. If that was done, add images of the class, or {instead}",
        ),
        "damaged": (
            f"The model no longer predicts {named}, but the other classes suffered.",
            "Run unshortcut forget on the original with images of the other classes too, so that it can protect "
            f"them. If that was done, {instead}",
        ),
        "no-reference": (
            f"The model no longer predicts {named}, but this audit cannot tell forgotten from hidden.",
            "Audit again with --retrain 1, or train a model without the class and pass it as --retrained:",
        ),
        "inconclusive": (
            f"The model no longer predicts {named}, but the evidence is too weak to say that it has forgotten.",
            "This is not a pass. Add test images, pass --original, and give more references, as with --retrain 3.",
        ),
    }[audit["verdict"]]
    if audit["verdict"] == "hidden" and audit["access"]["outputs"] == "forgotten":
        advice = f"It looks forgotten to someone who can only query it, so keep its weights private. {advice}"
    return Summary(headline, audit["reason"], advice, retrain)
