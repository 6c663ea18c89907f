"""Training checkpoints, from which a killed run resumes to the same weights."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.errors import InputError, first_line
from unshortcut.outputs import OutputFolder
from unshortcut.outputs.inventory import partial_file
from unshortcut.progress import log

# Save after an epoch once the unsaved work is this many seconds, and this many times the last save's time.
MIN_SECONDS, WORK_PER_SAVE = 2.0, 20.0
FORMAT_VERSION = 1

State = dict[str, Any]


@dataclass
class Checkpoints:
    """One file for each training of a run, in the order in which they start. Without an output, nothing is kept."""

    output: OutputFolder | None = None
    hashes: Callable[[Images], list[str]] = lambda images: []

    def __post_init__(self) -> None:
        self._number, self._key, self._due = 0, "", 0.0

    def begin(self, images: Images, settings: Callable[[], object]) -> State | None:
        """Start the next training, and return its saved state. `settings` is all that it depends on but the images."""
        if self.output is None:
            return None
        inputs = (FORMAT_VERSION, settings(), self.hashes(images), images.truth.tolist(), images.decoder.preprocessing)
        self._number, self._key = self._number + 1, hashlib.sha256(repr(inputs).encode()).hexdigest()
        self._due = time.monotonic() + MIN_SECONDS
        state = ranks.from_rank_zero(self._read(self.output) if ranks.is_rank_zero() else None)
        if state is None or (state.get("key") != self._key and self.output.overwrite):
            return None
        if state.get("key") != self._key:
            raise InputError(
                f"An unfinished run for --out {self.output.path} had other options, images or weights. "
                "Repeat its command to resume it, or pass --overwrite to start over."
            )
        log.info("Resuming an unfinished run after epoch %d.", state["epochs"])
        return state

    def save(self, state: State) -> None:
        start = time.monotonic()
        if self.output is None or start < self._due or not ranks.is_rank_zero():
            return
        with self.output.resuming() as folder:
            partial = partial_file(folder / self._name)
            try:
                torch.save(state | {"key": self._key}, partial)
                partial.replace(folder / self._name)
            except (OSError, RuntimeError) as error:
                partial.unlink(missing_ok=True)
                log.warning("This epoch could not be saved, so the run cannot resume from it: %s.", first_line(error))
        self._due = time.monotonic() + max(MIN_SECONDS, WORK_PER_SAVE * (time.monotonic() - start))

    @property
    def _name(self) -> str:
        return f"training-{self._number}.pt"

    def _read(self, output: OutputFolder) -> State | None:
        try:
            return dict(torch.load(output.resume_folder / self._name, "cpu", weights_only=True))
        except FileNotFoundError:
            return None
        except Exception:  # torch has no one error for a damaged file, which counts as another run's.
            return {}
