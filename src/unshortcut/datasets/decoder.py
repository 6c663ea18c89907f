"""Turning a listing's rows into model inputs, decoding each image once."""

from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.listing import Listing
from unshortcut.datasets.pictures import as_rgb
from unshortcut.errors import InputError
from unshortcut.preprocessing import Preprocessing


class Decoder:
    """Pictures go through `preprocessing`. A Dataset's float tensors are taken as ready inputs."""

    def __init__(self, listing: Listing, preprocessing: Preprocessing | None, device: torch.device) -> None:
        self.listing = listing
        self.preprocessing = preprocessing
        self.device = device
        self._names = list(listing.table["file_name"])
        self._cache = RowCache()
        self._shape: torch.Size | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        keys = rows.tolist()
        batch = self._cache.fetch(keys, lambda missing: self._decode_all([keys[i] for i in missing]))
        batch = batch.to(self.device)
        if self.preprocessing and batch.dtype == torch.uint8:
            return self.preprocessing.normalise(batch)
        return batch

    def _decode_all(self, rows: list[int]) -> list[Tensor]:
        if self.listing.fetch_item:
            # A user's Dataset may be random or not thread-safe.
            return [self._decode(row) for row in rows]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self._decode, rows))

    def _decode(self, row: int) -> Tensor:
        item = self.listing.open(self._names[row])
        if isinstance(item, Tensor) and item.is_floating_point():
            self._shape = self._shape or item.shape
            if item.shape != self._shape:
                raise InputError(
                    f"The Dataset's item {self._names[row]} has shape {tuple(item.shape)}, and others "
                    f"{tuple(self._shape)}. Resize them in its transform."
                )
            return item.detach().float()
        if not isinstance(item, Image.Image):
            raise InputError("A Dataset's images must be float tensors, ready for the model, or PIL images.")
        if self.preprocessing is None:
            raise InputError("The model does not say how to prepare a picture. Pass size= and preprocess=.")
        return self.preprocessing.to_pixels(item if item.mode == "RGB" else as_rgb(item))
