"""Turning opened models into an audit's subjects, and saying what the rows that are scored can show."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unshortcut.auditing.requirements import OF_GROUPS, ON_SCORED_ROWS, BlindSpot
from unshortcut.auditing.subject import Subject
from unshortcut.caveats import caveat
from unshortcut.datasets.copies import Fingerprints, find_duplicates
from unshortcut.datasets.cues import UNREAD
from unshortcut.datasets.groups import also_in, attribute_values, group_columns
from unshortcut.datasets.images import Images
from unshortcut.datasets.readers.splits import splits_named
from unshortcut.errors import InputError
from unshortcut.metrics.fairness import fairness_notes
from unshortcut.records import Record
from unshortcut.session import BoundModel, Session

SCORED_SPLIT = caveat("scored-split")
DUPLICATES = caveat("duplicates")
SHARED_GROUPS = caveat("groups-in-train")
CLASSES_UNSCORED = caveat("classes-unscored")
TWO_CLASSES = caveat("audit-of-two-classes")
GROUPS_LEFT_OUT = caveat("groups-left-out")
LISTED = 8


def scored_split(session: Session) -> str:
    splits = set(session.data.listing.table["split"])
    return next(split for split in ("test", "val", "train") if split in splits)


@dataclass
class ScoredRows:
    """The rows that every model of an audit is measured on. The audited model's record says what else is gone."""

    session: Session
    audited: BoundModel
    names: list[str]
    columns: list[str]
    seed: int
    # Training rows that no attack learns from and no list names, since they were removed.
    left_out: Images | None = None

    def __post_init__(self) -> None:
        self.split, audited = scored_split(self.session), self.audited
        named = audited.outputs_named(self.names)
        self.earlier = [index for index in audited.forgotten_earlier if named and index not in named]
        # A removed image trained the original, whichever split it has been moved to.
        learned = {content for request in audited.record.history for content in request.images}
        self._moved = self.session.data.holding(audited.removed.in_split(self.split), learned)
        self._moved += self._of_training_groups()
        scored, train, val = self._splits(audited.images)
        if not len(scored):
            raise InputError(f"All of DATA's {self.split} rows were removed from the model. Add images to score it on.")
        for index in named:
            if not len(scored.of_classes([index])):
                name = audited.classes.name(index)
                raise InputError(f"DATA has no {self.split} images of {name!r}. Add some to audit it.")
        self.copies, self.duplicates = copies_across(scored, train, val, self.session.data.prints)
        removed_rows = set(audited.removed.rows.tolist())
        self.duplicates["examples"] = [
            e for e in self.duplicates["examples"] if e["train_position"] not in removed_rows
        ]
        self._unread = {column: int((scored.table[column] == UNREAD).sum()) for column in self.columns}
        self.columns: list[str] = [column for column in self.columns if self._unread[column] < len(scored)]

    def _of_training_groups(self) -> Images:
        """The rows not to score, since a column such as a patient ties them to train and gives their class away."""
        scored, train, _ = self._splits(self.audited.images)
        rows, known, note = scored.table, train.table, self.session.notes.add
        # Why no condition on the scored rows can be met.
        self._dependent: str | None = None
        tied = np.zeros(len(scored), dtype=bool)
        columns: list[str] = []
        for column, fixes_label in group_columns(pd.concat([known, rows], ignore_index=True), self.columns):
            shared = also_in(rows, known, column).to_numpy()
            if shared.any() and fixes_label:
                tied, columns = tied | shared, [*columns, repr(column)]
            elif shared.any():
                text = f"{shared.sum():,} of {len(scored):,} {self.split} images share their {column!r} with train"
                note(SHARED_GROUPS, f"{text}, which may inflate accuracy.")
        if not columns:
            return scored[:0]
        names = " or ".join(columns)
        cause = f"{tied.sum():,} of {len(scored):,} {self.split} images share their {names} with train"
        cause += ", and it fixes the label."
        fix = "Split DATA by that column, or name it in --attribute if its values are meant to recur."
        if lacking := set(scored.present) - set(scored[~tied].present):
            self._dependent = f"No image of {self.audited.classes.name(min(lacking))!r} has a {names} that train lacks."
            note(SHARED_GROUPS, f"{cause} {self._dependent} All were scored, which inflates accuracy. {fix}")
            return scored[:0]
        note(SHARED_GROUPS, f"{cause} Only the other {(~tied).sum():,} were scored. {fix}")
        return scored[tied]

    def subject(self, bound: BoundModel) -> Subject:
        test, train, val = self._splits(bound.images)
        if bound.images.task.is_multi_label:
            earlier = bound.outputs_named(map(self.audited.classes.name, self.earlier))
        else:
            earlier = bound.images.all_labels[self.audited.images.of_classes(self.earlier).rows].unique().tolist()
        train = train if self.left_out is None else train - self.left_out
        targets, record = bound.outputs_named(self.names), bound.record
        subject = Subject(bound.model, test, train, targets, earlier, self.columns, record, self.seed)
        return replace(subject, val=val, copies=self.copies, name_of=bound.classes.name)

    @property
    def seen(self) -> str | None:
        """Why the model may have learned from the scored rows, as far as DATA and the record tell."""
        # A DATA with no splits of its own may say in its name what it is, as `data/test` and `val.csv` do.
        name = Path(self.session.data.listing.origin).stem
        split = splits_named([name]).get(name, "train") if self.split == "train" else self.split
        if split == "train":
            return (
                "DATA has no test rows, so all its rows were scored, and the model may have been trained on them. "
                "Mark unseen ones as test, in a split column or a test folder."
            )
        used = _use_of_val(self.audited.record)
        return f"DATA has no test rows, and the model was {used} on its val rows." if used and split == "val" else None

    def describe(self) -> dict[str, Any]:
        """audit.json's account of the rows. Each caveat becomes a note."""
        scored, _, val = self._splits(self.audited.images)
        classes, note = self.audited.classes, self.session.notes.add
        if self.seen or self.split == "val":
            note(SCORED_SPLIT, self.seen or "DATA has no test rows, so its val rows were scored.")
        if val is not None and (used := _use_of_val(self.audited.record)):
            note(SCORED_SPLIT, f"The model was {used} on validation rows, so its figures on them flatter it.")
        self._note_copies(len(scored))
        if len(self.audited.images.of_classes(self.earlier)):
            listed = ", ".join(map(classes.name, self.earlier))
            note(CLASSES_UNSCORED, f"The record also lists {listed} as forgotten, so retain accuracy leaves that out.")
        checked = [classes.name(index) for index in scored.present]
        if len(checked) < len(classes):
            listed = "; ".join(checked[:12]) + ("; and more" if len(checked) > 12 else "")
            note(
                CLASSES_UNSCORED,
                f"Only {len(checked)} of the model's {len(classes)} classes could be checked: {listed}.",
            )
        for text in self._unread_columns():
            note(GROUPS_LEFT_OUT, text)
        if self.names and len(classes) == 2 and not scored.task.is_multi_label:
            note(TWO_CLASSES, "With two classes forgetting is trivial: always predicting the other one looks perfect.")
        if self.columns and not scored.task.is_multi_label:
            for text in fairness_notes(scored.labels.numpy(), attribute_values(scored, self.columns)):
                note(GROUPS_LEFT_OUT, text)
        return {
            "scored": {"split": self.split, "count": len(scored), "unseen": not self.seen},
            "duplicates": self.duplicates,
            "checked_classes": checked,
            "class_count": len(classes),
        }

    def blind_spots(self) -> Iterator[BlindSpot]:
        """What these rows cannot show, so that no gate passes on it."""
        audited = self.audited
        scored, train, _ = self._splits(audited.images)
        if self.seen:
            yield BlindSpot(ON_SCORED_ROWS, self.seen)
        if self._dependent:
            yield BlindSpot(ON_SCORED_ROWS, f"{self._dependent} Split DATA by that column.")
        if len(self.copies) == len(scored):
            yield BlindSpot(ON_SCORED_ROWS, "Every scored image is a copy of a training image.")
        if not len(train):
            yield BlindSpot("duplicates.*", "DATA has no train rows to compare the scored images with.")
        if audited.record.fitted_on_val:
            yield BlindSpot(r"val\..*", "The model was fitted on the val rows.")
        yield from (BlindSpot(OF_GROUPS, text) for text in self._unread_columns())
        # DATA that holds only a few of a large model's classes is about those alone.
        classes = set(audited.images.present)
        classes = set(range(len(audited.classes))) if 2 * len(classes) >= len(audited.classes) else classes
        classes -= {*audited.forgotten_earlier}
        if lacking := classes - {*scored.present}:
            reason = f"No scored image is of the class {audited.classes.name(min(lacking))!r}."
            yield BlindSpot(f"{OF_GROUPS}|balanced_accuracy", reason)
        if not self.columns:
            return
        values = set(attribute_values(scored + train, self.columns)) - {UNREAD}
        filled = set(zip(scored.labels.tolist(), attribute_values(scored, self.columns), strict=True))
        if len(values) < 2:
            yield BlindSpot(OF_GROUPS, f"Every image has the same {' / '.join(self.columns)}.")
        elif empty := next((cell for cell in product(sorted(classes), sorted(values)) if cell not in filled), None):
            yield BlindSpot(OF_GROUPS, f"No scored image of {audited.classes.name(empty[0])!r} has {empty[1]!r}.")

    def _splits(self, images: Images) -> tuple[Images, Images, Images | None]:
        scored, val = images.in_split(self.split), images.in_split("val")
        others = val if self.split == "test" and len(val) else None
        return scored - self._moved, images.in_split("train") - scored, others

    def _unread_columns(self) -> list[str]:
        return [
            f"The attribute {column!r} is {UNREAD!r} for {count:,} scored images. Fill it in with discover --all-rows."
            for column, count in self._unread.items()
            if count
        ]

    def _note_copies(self, scored_count: int) -> None:
        found, note = self.duplicates, self.session.notes.add
        if found["count"]:
            note(
                DUPLICATES,
                f"{found['count']} of the {scored_count} scored images are copies of training images, which inflates "
                "accuracy. The attacks leave them out, and a condition in --require must hold without them too.",
            )
        if found["in_val"]:
            note(DUPLICATES, f"{found['in_val']} test images are copies of validation images.")
        if found["val_in_train"]:
            note(DUPLICATES, f"{found['val_in_train']} validation images are copies of training images.")


def _use_of_val(record: Record) -> str | None:
    if record.fitted_on_val:
        return "fitted"
    return "tuned" if record.selected_on_val else None


def copies_across(
    scored: Images, train: Images, val: Images | None, prints: Fingerprints | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """The scored rows that are also in train, and audit.json's `duplicates`."""
    splits = {"scored": scored, "train": train, "val": scored[:0] if val is None else val}
    filled = {name: images for name, images in splits.items() if len(images)}
    prints = prints or Fingerprints()
    galleries = {name: prints.of(images) for name, images in filled.items()} if len(filled) > 1 else {}

    def copies(first: str, second: str) -> dict[int, Any]:
        pairs = find_duplicates(galleries[first], galleries[second]) if {first, second} <= galleries.keys() else []
        # Each image keeps one partner, an exact one if it has any.
        return {pair.first: pair for pair in sorted(pairs, key=lambda pair: pair.exact)}

    in_train = copies("scored", "train")
    listed = [
        {"exact": pair.exact} | _described(scored, pair.first, "") | _described(train, pair.second, "train_")
        for pair in sorted(in_train.values())[:LISTED]
    ]
    return scored.rows[torch.tensor(sorted(in_train), dtype=torch.long)], {
        "count": len(in_train),
        "exact": sum(pair.exact for pair in in_train.values()),
        "in_val": len(copies("scored", "val")),
        "val_in_train": len(copies("val", "train")),
        "examples": listed,
    }


def _described(images: Images, at: int, prefix: str) -> dict[str, Any]:
    file = PurePath(images.table["file_name"].iloc[at])
    return {f"{prefix}position": int(images.rows[at]), f"{prefix}file": f"{file.parent.name}/{file.name}"}
