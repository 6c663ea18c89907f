"""Turning opened models into an audit's subjects, and saying what the rows that are scored can show."""

from dataclasses import dataclass, replace
from typing import Any

from unshortcut.api.session import BoundModel, Session
from unshortcut.auditing.copies import copies_across
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.groups import attribute_values
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.metrics.fairness import fairness_notes


@dataclass
class ScoredRows:
    """The rows that every model of an audit is measured on. The audited model's record says what else is gone."""

    session: Session
    audited: BoundModel
    names: list[str]
    columns: list[str]
    seed: int

    def __post_init__(self) -> None:
        splits, audited = set(self.session.listing.table["split"]), self.audited
        self.split = next(split for split in ("test", "val", "train") if split in splits)
        named = audited.outputs_named(self.names)
        self.earlier = [index for index in audited.forgotten_earlier if named and index not in named]
        scored, train, val = self._splits(audited.images)
        for index in named:
            if not len(scored.of_classes([index])):
                name = audited.classes.name(index)
                raise InputError(f"DATA has no {self.split} images of {name!r}. Add some to audit it.")
        self.copies, self.duplicates = copies_across(scored, train, val)

    def subject(self, bound: BoundModel) -> Subject:
        test, train, val = self._splits(bound.images)
        earlier = bound.images.all_labels[self.audited.images.of_classes(self.earlier).rows].unique().tolist()
        targets, record = bound.outputs_named(self.names), bound.stored.record
        subject = Subject(bound.model, test, train, targets, earlier, self.columns, record, self.seed)
        return replace(subject, val=val, copies=self.copies, name_of=bound.classes.name)

    def describe(self) -> dict[str, Any]:
        """audit.json's account of the rows. Each caveat becomes a note."""
        scored, _, val = self._splits(self.audited.images)
        classes, note = self.audited.classes, self.session.notes.add
        is_unseen = self._note_split(val)
        self._note_copies(len(scored))
        if len(self.audited.images.of_classes(self.earlier)):
            listed = ", ".join(map(classes.name, self.earlier))
            note(f"The model's record also lists {listed} as forgotten, so retain accuracy leaves that out.")
        checked = [classes.name(index) for index in scored.present]
        if len(checked) < len(classes):
            listed = "; ".join(checked[:12]) + ("; and more" if len(checked) > 12 else "")
            note(f"Only {len(checked)} of the model's {len(classes)} classes could be checked: {listed}.")
        if self.names and len(classes) == 2:
            note("With two classes forgetting is trivial: always predicting the other one looks perfect.")
        for each in (
            fairness_notes(scored.labels.numpy(), attribute_values(scored, self.columns)) if self.columns else ()
        ):
            note(each)
        return {
            "scored": {"split": self.split, "count": len(scored), "unseen": is_unseen},
            "duplicates": self.duplicates,
            "checked_classes": checked,
            "class_count": len(classes),
        }

    def _splits(self, images: Images) -> tuple[Images, Images, Images | None]:
        scored, val = images.in_split(self.split), images.in_split("val")
        return scored, images.in_split("train") - scored, val if self.split == "test" and len(val) else None

    def _note_split(self, val: Images | None) -> bool:
        """Says whether the scored rows are unseen, as far as DATA and the record tell."""
        record, note = self.audited.stored.record, self.session.notes.add
        used = _use_of_val(record)
        if self.split == "train":
            note(
                "DATA has no test rows, so all its rows were scored. If the model was trained on them, "
                "these figures flatter it."
            )
        elif self.split == "val":
            note("DATA has no test rows, so its val rows were scored.")
        if used and (self.split == "val" or val is not None):
            note(f"The model was {used} on validation rows. They are not unseen, and its figures on them flatter it.")
        return self.split == "test" or (self.split == "val" and not used)

    def _note_copies(self, scored_count: int) -> None:
        found, note = self.duplicates, self.session.notes.add
        if found["count"]:
            note(
                f"{found['count']} of the {scored_count} scored images are copies of training images, which inflates "
                "accuracy. See the accuracy without the duplicates, and remove them from DATA."
            )
        if found["in_val"]:
            note(f"{found['in_val']} test images are copies of validation images.")
        if found["val_in_train"]:
            note(f"{found['val_in_train']} validation images are copies of training images.")


def _use_of_val(record: dict[str, Any]) -> str | None:
    if record.get("fitted_on_val"):
        return "fitted"
    return "tuned" if record.get("selected_on_val") else None
