"""Turning a listing's rows into model inputs, decoding each image once."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.cache import Spill
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.pictures import Reading, bits_for
from unshortcut.datasets.workers import are_worth_starting, in_workers, worker_count
from unshortcut.errors import InputError
from unshortcut.preprocessing import Preprocessing
from unshortcut.records.record import Decoding

FEWER_BITS = caveat("fewer-than-16-bits")
_DEPTH_SAMPLE, _DEPTH_SEARCH = 64, 2048

Decoded = dict[int, np.ndarray]


class Decoder:
    """Pictures go through `preprocessing`. A Dataset's float tensors are taken as ready inputs."""

    def __init__(
        self,
        listing: Listing,
        preprocessing: Preprocessing | None,
        device: torch.device,
        decoding: Decoding | None = None,
        notes: Notes | None = None,
    ) -> None:
        self.listing, self.preprocessing, self.device, self.decoding = (
            listing,
            preprocessing,
            device,
            decoding or Decoding(),
        )
        self._notes = Notes() if notes is None else notes
        self._names = listing.table["file_name"].to_numpy(object)
        self._spill: Spill | None = None
        self._is_kept = np.zeros(len(self._names), dtype=bool)
        # The latest batch's images that did not fit in the disk cache.
        self._at_hand: Decoded = {}
        self._seconds, self._decoded = 0.0, 0
        self._shape: torch.Size | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        places = rows.numpy()
        loose = self._decode_here(places)
        if self._spill and not loose:
            dtype = torch.uint8 if self._spill.dtype == np.uint8 else torch.float32
            batch = torch.empty((len(rows), *self._spill.shape), dtype=dtype, pin_memory=self.device.type == "cuda")
            self._spill.read(places, batch.numpy())
            return self._as_inputs(batch)
        parts = [
            self._as_inputs(torch.from_numpy(loose[row])[None]) if row in loose else self(torch.tensor([row]))
            for row in rows.tolist()
        ]
        return torch.cat(parts)

    @property
    def gives_pictures(self) -> bool:
        """False for a Dataset whose items are ready for the model."""
        if self.listing.items and not self._spill:
            self._decode_here(np.zeros(1, dtype=int))
        return self._spill is None or self._spill.dtype == np.uint8

    def picture(self, row: int, at_least: int | None = None) -> Image.Image:
        """A row's RGB picture before any resizing, if `gives_pictures`. It is not kept."""
        with random_states_kept():
            return self.listing.open(self._names[seed_all(row)], Reading(at_least, self._bits)).convert("RGB")

    def ahead(self, batches: Sequence[Tensor]) -> Iterator[None]:
        """Yield once for each batch of rows. Where it pays, workers have decoded it by then, and are at the next."""
        count = worker_count(self.device)
        waiting = sum(len(self._missing(rows.numpy())) for rows in batches) if count else 0
        for done, rows in enumerate(batches):
            if are_worth_starting(self._seconds, self._decoded, waiting):
                yield from self._ahead_in_workers(batches[done:], count)
                return
            if waiting > 0:
                waiting -= len(self._missing(rows.numpy()))
            yield

    def _ahead_in_workers(self, batches: Sequence[Tensor], count: int) -> Iterator[None]:
        # Several workers share a batch, so that the first arrives sooner and none idles during the last.
        pieces = min(count, 4)
        tasks = [piece for rows in batches for piece in np.array_split(self._missing(rows.numpy()), pieces)]
        self._at_hand = {}
        answers = in_workers(self._decode_in_worker, tasks, count, self.listing.datasets)
        for done, (kept, loose, bits) in enumerate(answers, 1):
            self._is_kept[kept] = True
            self._at_hand |= loose
            self._use_bits(bits)
            if done % pieces == 0:
                yield
                self._at_hand = {}

    def _missing(self, rows: np.ndarray) -> np.ndarray:
        return np.unique(rows[~self._is_kept[rows]])

    def _as_inputs(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.device, non_blocking=self.device.type != "cpu")
        return self.preprocessing.normalise(batch) if self.preprocessing and batch.dtype == torch.uint8 else batch

    def _decode_here(self, rows: np.ndarray) -> Decoded:
        """Decode the rows that are not kept yet, and return those that still are not."""
        missing = self._missing(rows).tolist()
        loose = {row: self._at_hand[row] for row in missing if row in self._at_hand}
        if pending := [row for row in missing if row not in loose]:
            start = time.perf_counter()
            # A user's Dataset may not be thread-safe.
            decoded = self._decode_all(pending, 1 if self.listing.items else torch.get_num_threads())
            self._seconds += time.perf_counter() - start
            self._decoded += len(pending)
            self._spill = self._spill or Spill(decoded[pending[0]])
            self._is_kept[self._spill.write(decoded)] = True
            loose |= {row: array for row, array in decoded.items() if not self._is_kept[row]}
        return loose

    def _decode_in_worker(self, rows: np.ndarray) -> tuple[list[int], Decoded, int | None]:
        """Only images that miss the disk cache are sent back, so a container's small /dev/shm is enough."""
        assert self._spill
        try:
            decoded = self._decode_all(rows.tolist(), 1)
        except Exception:
            # The main process decodes these itself if it needs them, and then raises the error as it is.
            decoded = {}
        kept = self._spill.write(decoded)
        return kept, {row: decoded[row] for row in decoded.keys() - kept}, self.decoding.bits

    def _decode_all(self, rows: list[int], threads: int) -> Decoded:
        if min(threads, len(rows)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                return dict(zip(rows, pool.map(self._decode, rows), strict=True))
        if not self.listing.items:
            return {row: self._decode(row) for row in rows}
        with random_states_kept():
            return {row: self._decode(seed_all(row)) for row in rows}

    def _decode(self, row: int) -> np.ndarray:
        # A little more than the resized picture needs, so that the model's own filter still shapes the result.
        at_least = self.preprocessing.resized_side * 5 // 4 if self.preprocessing and self.decoding.draft else None
        item = self.listing.open(self._names[row], self._reading(at_least, self._bits))
        if isinstance(item, Tensor) and item.is_floating_point():
            self._shape = self._shape or item.shape
            if item.shape != self._shape:
                raise InputError(
                    f"The Dataset's item {self._names[row]} has shape {tuple(item.shape)}, and others "
                    f"{tuple(self._shape)}. Resize them in its transform."
                )
            return item.detach().to("cpu", torch.float32, copy=True).numpy()
        if not isinstance(item, Image.Image):
            raise InputError("A Dataset's images must be float tensors, ready for the model, or PIL images.")
        if self.preprocessing is None:
            raise InputError("The model does not say how to prepare a picture. Pass size= and preprocess=.")
        return self.preprocessing.to_pixels(item).numpy()

    def _reading(self, at_least: int | None, bits: Callable[[float], int]) -> Reading:
        return Reading(at_least, bits, keeps_grey=True, scales_colour=self.decoding.scales_colour)

    def _bits(self, brightest: float) -> int:
        """One depth serves all of DATA, so that a dark picture stays dark. A brighter one is never clipped."""
        if self.decoding.bits is None:
            self._use_bits(self._sampled_bits())
        return max(self.decoding.bits or 0, bits_for(brightest))

    def _sampled_bits(self) -> int:
        found: list[int] = []

        def observe(brightest: float) -> int:
            found.append(bits_for(brightest))
            return 16

        for row in np.random.default_rng(0).permutation(len(self._names))[:_DEPTH_SEARCH]:
            # A broken file is reported when its own turn comes.
            with suppress(InputError):
                self.listing.open(self._names[row], self._reading(1, observe))
            if len(found) == _DEPTH_SAMPLE:
                break
        return max(found, default=16)

    def _use_bits(self, bits: int | None) -> None:
        if bits and self.decoding.bits is None:
            self.decoding = replace(self.decoding, bits=bits)
            if bits < 16 and get_worker_info() is None:
                self._notes.add(
                    FEWER_BITS, f"DATA's 16-bit images use {bits} bits, so {2**bits - 1:,} is read as white."
                )


def seed_all(row: int) -> int:
    """A random transform draws the same for a row whenever it is decoded, and in whichever process."""
    torch.default_generator.manual_seed(row)
    np.random.seed(row)
    random.seed(row)
    return row


@contextmanager
def random_states_kept() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
