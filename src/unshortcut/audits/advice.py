"""An audit's next steps. A command is offered only where it can run as it stands."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from unshortcut.auditing.images.verdict import MIN_IMAGES
from unshortcut.audits.removal import RemovalAudit
from unshortcut.audits.result import Audit
from unshortcut.commands import shell_command
from unshortcut.tasks import SINGLE_LABEL

MAX_REPEATS = 20
_REMOVAL = ("--class", "--images", "--forget")


class Step(NamedTuple):
    text: str
    command: str | None = None


@dataclass(frozen=True)
class Adviser:
    """`flags` are the audit's own, and `shared` those that describe MODEL and DATA."""

    model: object
    data: object
    flags: dict[str, Any]
    shared: dict[str, Any]
    out: object
    removal: RemovalAudit

    def commands(self, audit: Audit) -> dict[str, str | None]:
        """audit.json's `commands`: this audit again, and the training of a reference where one is lacking."""
        flags, train = self.flags, None
        like = flags["--original"] if flags["--original"] is not None else self.model
        is_named = any(flags[each] for each in _REMOVAL) and not (flags["--trainer"] or flags["--base"])
        if audit.verdict and "retrained" not in audit.models and is_named and self._can_train:
            without = {"--without": flags["--class"] or flags["--forget"], "--without-images": flags["--images"]}
            train = self._command("train", [self.data], {"--like": like, **without}, "reference")
        return {"audit": self._audit("again"), "retrain": train}

    def steps(self, audit: Audit) -> list[dict[str, str | None]]:
        """audit.json's `next_steps`."""
        steps = self._after_removal(audit) if audit.verdict else self._after_figures(audit)
        if audit.misfit:
            steps = iter([Step("Correct how the model or DATA is read, as the first note says, and audit again.")])
        return [step._asdict() for step in steps]

    def _after_removal(self, audit: Audit) -> Iterator[Step]:
        verdict, replayed, models = audit.verdict, audit.replay, audit.models
        record = self.removal.models.audited.record
        if verdict == "forgotten":
            yield Step(
                "Keep this receipt. Delete the earlier model and its backups, which still hold what was removed."
            )
            if record.earlier_stores:
                listed = ", ".join(record.earlier_stores)
                yield Step(f"Delete the earlier private stores too, which list or picture it: {listed}")
        elif record.exact and record.provenance.plan and self._is_on_record and not replayed:
            text = "The record says that the removal is exact. Attacks cannot show that, and a replay can."
            yield Step(text, self._replay())
        elif obstacle := self._untrainable:
            yield Step(f"Do not report it as forgotten. No model can be trained without it: {obstacle}")
            if "retrained" not in models:
                yield Step("Without such a model, an audit can show that it is still there, but never that it is gone.")
            if "original" not in models:
                yield Step("Pass --original to see whether the model's outputs and layers are still the original's.")
        elif verdict == "inconclusive" and replayed and replayed["matches"] is False:
            yield Step("Replay with the DATA, the base and the trainer that made the model.")
            yield Step("If these are they, the record is not true. Remove it again.", self._forget())
        elif verdict in ("no-reference", "inconclusive") and self._lacks_only_models(audit):
            if "original" not in models:
                yield Step("Pass the model from before the removal as --original. Attacks cannot pass one without it.")
            if "retrained" not in models:
                yield Step("Train a reference to compare with.", self._audit("retrained", {"--retrain": 1}))
        else:
            if verdict == "inconclusive":
                yield Step("This is no pass. More test images and more references make the attacks more precise.")
            if audit.access["outputs"] == "forgotten":
                yield Step("It looks forgotten to someone who can only query it, so keep its weights private.")
            yield Step("Remove it by an exact method, and audit the result with --replay.", self._forget())

    def _after_figures(self, audit: Audit) -> Iterator[Step]:
        model = audit.models["model"]
        if model.get("only_answer") is not None:
            yield Step("Do not use this model. If it came from unlearning, redo that with a lower learning rate.")
        elif audit.shortcuts or audit.edits:
            for each in audit.sources or ():
                if each["effect"] is None:
                    yield Step(f"Add test images of “{each['label']}” from another source, or others from its source.")
            for each in audit.shortcuts or ():
                if each["untested"]:
                    yield Step(f"Add what it takes to test {each['column']}. {each['untested']}")
            if audit.reliance is not None:
                yield Step("Compare the answers below. Where a cue still changes them, run unshortcut debias.")
        elif "per_label" in model:
            yield Step("Add --class to check that a label is forgotten, or --attribute to compare groups.")
        elif not audit.attributes:
            yield Step(
                "Look at the most confident errors below, and run unshortcut discover to look for a shortcut. "
                "Add --class to check that a class is forgotten, or --attribute to compare groups."
            )
        else:
            if empty := [
                f"“{each['label']}” with “{each['attribute']}”" for each in model["groups"] if not each["count"]
            ]:
                yield Step(f"Add test images of the groups that have none, such as {empty[0]}.")
            if model["intervals"]["worst_group_accuracy"][1] >= model["intervals"]["accuracy"][0]:
                yield Step(
                    "No measured group is clearly behind. Small groups can hide a gap, so check the counts below."
                )
            elif "original" in audit.models:
                yield Step("That group is clearly behind. If the gap matters, add images of it and debias again.")
            else:
                yield Step("That group is clearly behind. Run unshortcut debias, and audit with this as --original.")

    @property
    def _untrainable(self) -> str | None:
        return self.removal.untrainable or self.removal.reference_doubt

    @property
    def _can_train(self) -> bool:
        """Whether `train` and `forget` can take what the flags name, on this model and DATA."""
        audited, request = self.removal.models.audited, self.removal.request
        has_rows = {*self.removal.classes} <= {*audited.images.in_split("train").present} and not request.deleted
        return has_rows and audited.model.has_weights and not (audited.history.is_missing or self._untrainable)

    @property
    def _is_on_record(self) -> bool:
        audited, rows = self.removal.models.audited, self.removal.request.rows
        return {*self.removal.classes} <= {*audited.forgotten_earlier} and not len(rows - audited.removed)

    def _lacks_only_models(self, audit: Audit) -> bool:
        """Whether attacks could still pass the model, given the original and a reference."""
        if audit.images and (audit.images["count"] < MIN_IMAGES or audit.images["deleted"]):
            return False
        return audit.task == SINGLE_LABEL.name and not {"original", "retrained"} <= audit.models.keys()

    def _replay(self) -> str | None:
        audited = self.removal.models.audited
        trainer = self.flags["--trainer"] or audited.record.provenance.trainer
        if audited.record.provenance.origin == "trainer" and not trainer:
            return None
        lacks_base = audited.record.provenance.starts_from_base and not trainer and not self.removal.base()
        # A function of a script or a notebook has no name to import it by.
        if audited.history.is_missing or lacks_base or any(part in str(trainer) for part in ("__main__", "<")):
            return None
        return self._audit("replayed", {"--replay": True, "--retrain": None, "--trainer": trainer})

    def _audit(self, suffix: str, changes: Mapping[str, Any] | None = None) -> str | None:
        return self._command("audit", [self.model, self.data], {**self.flags, **(changes or {})}, suffix)

    def _forget(self) -> str | None:
        if not self._can_train or sum(bool(self.flags[each]) for each in _REMOVAL) != 1:
            return None
        flags = {each: self.flags[each] for each in (*_REMOVAL, "--base", "--trainer")}
        flags["--method"] = "retrain"
        return self._command("forget", [self.model, self.data], flags, "cleaned")

    def _command(self, verb: str, arguments: Sequence[Any], flags: Mapping[str, Any], suffix: str) -> str | None:
        """None if anything was passed as a Python object, which no command line can name."""
        flags = {**flags, **self.shared, "--out": _unused(f"{Path(str(self.out or 'audit'))}-{suffix}")}
        images = flags.get("--images") or flags.get("--without-images")
        # A long list is no command to copy.
        if isinstance(images, list) and len(images) > MAX_REPEATS:
            return None
        values = [*arguments, *flags.values()]
        words = [word for each in values for word in (each if isinstance(each, list) else [each])]
        is_typed = all(isinstance(each, str | int | float | os.PathLike | None) for each in words)
        # A list of labels holds names, where the flag takes a file.
        if not is_typed or isinstance(flags["--labels"], list):
            return None
        switches = [flag for flag, value in flags.items() if value is True]
        return " ".join([shell_command(verb, arguments, flags | dict.fromkeys(switches)), *switches])


def _unused(name: str) -> str:
    names = (f"{name}-{turn}" if turn > 1 else name for turn in count(1))
    return next(each for each in names if not Path(each).expanduser().exists())
