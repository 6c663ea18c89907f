"""One run of a verb: its device and seed, DATA, its output, and the models that it opens."""

from collections.abc import Iterable
from typing import Any

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.image_lists import ImageNames
from unshortcut.datasets.labels import read_label_map
from unshortcut.datasets.readers.columns import TableOptions
from unshortcut.datasets.sources import read_listing
from unshortcut.datasets.stamps import STAMPS_FILE, Stamps
from unshortcut.engine import ranks
from unshortcut.engine.checkpoints import Checkpoints
from unshortcut.errors import InputError
from unshortcut.models.hardware import choose_device
from unshortcut.models.loading import ModelHints, ModelSource, PathLike, hints_after, load_model
from unshortcut.models.stored import StoredModel
from unshortcut.session.bound import BoundModel, bind
from unshortcut.session.coverage import deleted_files
from unshortcut.session.data import Data, DataSource
from unshortcut.session.history import NO_HISTORY, History, read_history
from unshortcut.session.output import Output
from unshortcut.session.shared import DEFAULTS, Shared
from unshortcut.session.weights import load_fitting_weights
from unshortcut.user.code import Code, load
from unshortcut.user.trainers import Trainer

LEFT_OUT = caveat("removed-left-out")
STORE_UNREAD = caveat("store-unread")
REQUESTS_KEPT = caveat("requests-inherited")
CLASSES_BACK = caveat("replaced-had-forgotten")


class Session:
    def __init__(
        self,
        data: DataSource,
        shared: Shared,
        *,
        out: PathLike | None = None,
        private: PathLike | None = None,
        other_inputs: Iterable[object] = (),
        reads_test: bool = False,
        multi_label: bool = False,
        trainer: Code | None = None,
    ) -> None:
        """A verb that `reads_test` rows makes no model."""
        if strays := shared.keys() - DEFAULTS.keys():
            raise TypeError(f"Unexpected keyword argument {min(strays)!r}.")
        given: dict[str, Any] = {**DEFAULTS, **shared}
        self.notes, self.seed = Notes(), given["seed"]
        self.hints = ModelHints(given["arch"], given["labels"], given["size"], given["preprocess"])
        # The flags that a suggested command must repeat.
        self.flags = {
            f"--{name.replace('_', '-')}": given[name]
            for name in ("arch", "labels", "size", "preprocess", "label_map", "history", "not_copies")
        }
        self.output = Output(out, private, given["overwrite"], [data, *self.flags.values(), *other_inputs])
        self.trainer = None if trainer is None else Trainer(load(trainer))
        self.device = ranks.join(choose_device(given["device"]))
        table = TableOptions.of(given["file_column"], given["label_column"], given["uncertain"])
        self.flags |= table.flags
        label_map, listing = read_label_map(given["label_map"]), read_listing(data, table)
        self.notes |= listing.notes
        self.output.protect(listing.files)
        self.data = Data(listing, label_map, self.device, self.notes, reads_test=reads_test)
        self.checkpoints = Checkpoints(self.output.folder, self.data.hashes)
        self._history, self._serves_multi_label, self._is_first = given["history"], multi_label, True

    def open(self, model: ModelSource, hints: ModelHints | None = None) -> BoundModel:
        """The flags describe the first model that is opened. They and it then fill in what later ones do not say."""
        stored = load_model(model, hints or self.hints, self.notes)
        if self._is_first:
            self.hints = hints_after(stored, self.hints)
        history = read_history(model, stored, self._history if self._is_first else None)
        if self.trainer:
            self.trainer.preserve(model, history.folder)
        bound = self.join(stored, history)
        load_fitting_weights(bound.model, stored.other_weights, bound.images, self.notes)
        return bound

    def join(self, stored: StoredModel, history: History | None = None) -> BoundModel:
        """Bind a model that is loaded already."""
        history, learns = self._usable(history or read_history(None, stored)), not self.data.reads_test
        self.output.protect([history.folder, history.record.provenance.base.name])
        is_first, self._is_first = self._is_first, False
        if is_first:
            history = self._with_replaced(history)
            apply_history(self.data, history, self.flags["--not-copies"], self.notes)
        else:
            self.data.prints.load(history.files)
        if learns and (history.record.has_removed_rows or history.record.is_removable):
            self.output.reserve_store()
        bound = bind(
            stored, history, self.data, self.notes, is_first=is_first, serves_multi_label=self._serves_multi_label
        )
        if learns and len(bound.removed):
            text = f"Left out {len(bound.removed):,} of DATA's rows, which an earlier request for removal covers."
            self.notes.add(LEFT_OUT, text)
        return bound

    def _usable(self, history: History) -> History:
        if history.is_missing and self._history == NO_HISTORY:
            text = "With --history none, DATA was not checked for images that were removed earlier."
            self.notes.add(STORE_UNREAD, text)
            return history.given_up()
        if not self.data.reads_test:
            history.require()
        elif history.is_missing:
            self.notes.add(STORE_UNREAD, "A model's private store is not beside it, so its history was not read.")
        return history

    def _with_replaced(self, history: History) -> History:
        """A request stays on record when --overwrite replaces the model that it was made of."""
        replaced, out = self.output.replaced(), f"--out {self.output.path}"
        if back := sorted({*replaced.record.forgotten_classes} - {*history.record.forgotten_classes}):
            text = f"The model that {out} held had forgotten {', '.join(back)}. That holds only if it is named again."
            self.notes.add(CLASSES_BACK, text)
        if not (lacking := history.lacks(replaced)):
            return history
        if self.data.reads_test or not all(lacking):
            raise InputError(
                f"{out} holds a model from which images were removed, and --overwrite would lose that. Name another "
                "folder, or the model's store with --private. To start over, delete the folder yourself."
            )
        self.data.prints.load(replaced.files)
        self.notes.add(
            REQUESTS_KEPT,
            f"The {len(lacking):,} requests for images in {out} apply to the new model too. To start over, delete "
            "that folder and its private store.",
        )
        return history.joined(replaced)


def apply_history(data: Data, history: History, not_copies: ImageNames, notes: Notes) -> None:
    """Make DATA ready for `coverage`: drop the rows of removed files that were deleted, and take up what is stored."""
    record = history.record
    # An audit is the proof, so it reads every file.
    if not data.reads_test and STAMPS_FILE in history.files:
        data.stamps = Stamps(history.files[STAMPS_FILE].read())
    data.prints.load(history.files)
    if deleted := deleted_files(record, data.listing):
        notes.add(LEFT_OUT, f"DATA lists {len(deleted):,} removed images whose files were deleted.")
        data.leave_out(deleted)
    if data.listing.table.empty:
        raise InputError("Every image in DATA was removed from the model and deleted. Name the images that stay.")
    if not record.decoding.draft:
        in_head = history.removable_head.contents if history.removable_head else []
        data.accept_item_hashes({*in_head, *record.removed_hashes})
    if not_copies is not None:
        data.spare(not_copies)
