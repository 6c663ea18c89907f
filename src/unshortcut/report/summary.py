"""The top of the page: what the audit found, in a plain sentence, and what to do next."""

from typing import Any, NamedTuple

from unshortcut.auditing.verdict import verdict

MAX_NAMED = 4


class Summary(NamedTuple):
    headline: str
    reason: str
    advice: str
    command: str | None = None


def summarise(audit: dict[str, Any]) -> Summary:
    if audit["verdict"]:
        return _of_forgetting(audit)
    model, original = audit["models"]["model"], audit["models"].get("original")
    overall = f"{model['accuracy']:.1f}% of {model['count']} images"
    if not audit["attributes"]:
        return Summary(
            f"The model is right on {overall}.",
            "No class or attribute was named, so there is no verdict.",
            "Add --class to check that a class is forgotten, or --attribute to compare groups.",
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
            "Do not release it as having forgotten. Run unshortcut forget on the original with the default method "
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
            "Train a model without the class, and audit again with it as --retrained:",
        ),
    }[audit["verdict"]]
    if audit["verdict"] == "no-reference" and audit["models"]["model"]["recovery"]["rebias"] is None:
        return Summary(headline, audit["reason"], "Add those images to DATA, and audit again.")
    if audit["verdict"] == "forgotten" and _control_passes(audit):
        advice = (
            "Take this as weak evidence: here the attacks do not expose the mask-logit control either, "
            "which only hides the class. Add test images and audit again."
        )
    return Summary(headline, audit["reason"], advice, retrain)


def _control_passes(audit: dict[str, Any]) -> bool:
    control, models = audit["control"], audit["models"]
    return bool(control) and verdict(control, models["original"], models["retrained"], control)[0] != "hidden"
