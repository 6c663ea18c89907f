"""What the verbs need before they start: the rows that they may use."""

import torch

from unshortcut.datasets.groups import group_ids, hold_out
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.session import BoundModel

# With less than this share of the rows that trained the model, DATA is a sample of them.
MIN_SHARE = 0.5


def usable_images(bound: BoundModel, verb: str) -> Images:
    """The rows outside the test split, less whatever was removed from the model earlier."""
    images = bound.images - bound.withheld - bound.images.in_split("test")
    images -= images.of_classes(bound.forgotten_earlier)
    if len(images.in_split("train").labels.unique()) < 2:
        raise InputError(f"{verb} needs train images of two classes or more. Add the other classes to DATA.")
    return images


def lacking_rows(bound: BoundModel) -> int | None:
    """By how many DATA's train rows fall short of those that trained the model, if its record counts them."""
    record, rows = bound.record, bound.every_row
    if record.exact:
        # The count is from after the removals, so removed rows must not make up for others.
        rows = bound.images - bound.images.of_classes(bound.forgotten_earlier)
    trained, learned = record.trained_rows, record.provenance.rows
    if record.exact and trained and learned:
        # A request that was inherited, or a filter's later rows, may cover some of those that trained it.
        out = bound.coverage.hashes | bound.coverage.unsettled.keys()
        trained -= sum(content in out and split == "train" for content, _, split in learned.rows)
    return max(trained - len(rows.in_split("train")), 0) if trained else None


def sample_of_data(bound: BoundModel) -> str | None:
    """What DATA lacks, if it is plainly a small part of what the model was trained on."""
    trained, lacking = bound.record.trained_rows, lacking_rows(bound)
    if trained and lacking and trained - lacking < MIN_SHARE * trained:
        return f"all the training images, and DATA has {trained - lacking:,} of the {trained:,} that trained the model"
    return None


def train_and_val(images: Images, columns: list[str], generator: torch.Generator) -> tuple[Images, Images, bool]:
    """The two splits, and whether validation had to be held out of train."""
    train, val = images.in_split("train"), images.in_split("val")
    if not len(val):
        return *hold_out(train, group_ids(train, columns), generator), True
    # A class that validation lacks could be lost unnoticed.
    unwatched = train - train.of_classes(val.present)
    borrowed = hold_out(unwatched, group_ids(unwatched, columns), generator)[1] if len(unwatched) else unwatched
    return train - borrowed, val + borrowed, False
