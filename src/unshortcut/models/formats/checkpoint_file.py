"""Reading and writing bare checkpoints, without ever running code from a pickle."""

import argparse
import io
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.torch_version import TorchVersion

from unshortcut.errors import InputError
from unshortcut.models.formats.tag import Tag, header_of
from unshortcut.models.stored import unreadable

# In timm's order, so that a file gives us the weights that it gives timm. Any averaged weights come before the rest.
_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")

# Of the largest state dict in a file, the least that another needs to be a network.
_NETWORK_SHARE = 0.05

# The keys that lead to a state dict. There are none where it is the whole file.
Place = tuple[Any, ...]


@dataclass
class CheckpointFile:
    """The weights under the user's own keys, with the wrapping needed to write them back alike."""

    name: str
    # The state dicts that may be the model's, the preferred one first.
    entries: dict[Place, Mapping[str, Tensor]]
    # The plain entries beside them, or a safetensors file's header.
    metadata: dict[str, Any]
    # Entries that hold a moving average, in a form that we can read or not.
    averaged_names: list[str]
    tag: Tag

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return next(iter(self.entries.values()))

    def write(self, entries: dict[Place, dict[str, Tensor]], metadata: dict[str, Any], folder: Path, tag: Tag) -> None:
        if self.name.endswith(".safetensors"):
            weights = {key: value.clone() for key, value in entries[()].items()}
            save_file(weights, folder / self.name, tag.added_to(metadata))
            return
        for weights in entries.values():
            vars(weights).update(tag.added_to({}))
        content: Any = entries.get(()) or deepcopy(metadata)
        for place in filter(None, entries):
            reduce(lambda outer, key: outer.setdefault(key, {}), place[:-1], content)[place[-1]] = entries[place]
        # Written by Python, so that a full disk is an OSError.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        (folder / self.name).write_bytes(buffer.getbuffer())


def read_checkpoint(file: Path) -> CheckpointFile:
    content = _load(file)
    if _is_state_dict(content):
        header = header_of(file) if file.suffix == ".safetensors" else {}
        return CheckpointFile(file.name, {(): content}, header, [], Tag.among(header or _attributes(content), file))
    outer = content if isinstance(content, Mapping) else {}
    found: dict[Place, Any] = {(key,): value for key, value in outer.items() if _is_state_dict(value)}
    for key, value in outer.items():
        if isinstance(value, Mapping) and (key in _WRAPPERS or is_averaged(key)):
            found |= {(key, inner): each for inner, each in value.items() if _is_state_dict(each)}
    # A loss, a metric or a scaler has a state dict too.
    sizes = {place: sum(each.numel() for each in weights.values()) for place, weights in found.items()}
    found = {place: found[place] for place in found if sizes[place] > _NETWORK_SHARE * max(sizes.values())}
    # mmengine swaps the two when it saves, so that its `state_dict` is the average.
    is_swapped = "message_hub" in outer

    def rank(place: Place) -> tuple[bool, int]:
        return is_averaged(place[0]) == is_swapped, (*_WRAPPERS, place[0]).index(place[0])

    plain = [place for place in found if not is_averaged(place[0])]
    if any(place[0] in _WRAPPERS for place in plain):
        plain = [place for place in plain if place[0] in _WRAPPERS]
    elif len(plain) > 1 and len(plain) < len(found):
        plain = []
    if not found or (len(plain) > 1 and plain[0][0] not in _WRAPPERS):
        raise InputError(
            f"Cannot tell which entry of {file} holds the weights: it has {list(outer)[:8]}. "
            "Save them with torch.save(model.state_dict(), FILE)."
        )
    places = sorted((place for place in found if place in plain or is_averaged(place[0])), key=rank)
    metadata = {key: value for key, value in outer.items() if not _holds_tensors(value) and (key,) not in places}
    for place in (place for place in places if len(place) > 1):
        metadata[place[0]] = {key: value for key, value in outer[place[0]].items() if not _holds_tensors(value)}
    averaged = [key for key, value in outer.items() if is_averaged(key) and _holds_tensors(value) and not is_swapped]
    tag = Tag.among({key: value for place in places for key, value in _attributes(found[place]).items()}, file)
    return CheckpointFile(file.name, {place: found[place] for place in places}, metadata, averaged, tag)


def is_averaged(name: object) -> bool:
    """Whether a name stands for an exponential moving average of the weights, as `ema_state_dict` does."""
    return "ema" in re.split(r"[._-]", str(name).lower())


def refuse_unsafe_pickles(folder: Path) -> None:
    """Vet the files that a library would unpickle, since older releases of timm run whatever they hold."""
    if not (folder / "model.safetensors").exists():
        for file in sorted(folder.iterdir()):
            if file.name.endswith((".bin", ".pt", ".pth", ".pth.tar")) and not file.name.startswith("._"):
                _load(file)


def _load(file: Path) -> Any:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        # torch warns of what it is about to refuse, and the refusal says it better.
        with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive raises almost anything.
        raise unreadable(file, error) from error


def _harmless_globals() -> list[Any]:
    """Plain data that training scripts store beside their weights."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    # numpy 1 and 2 keep these two functions in different modules.
    renamed = [
        (function, f"numpy.{core}.multiarray.{name}")
        for function, name in ((scalar, "scalar"), (array, "_reconstruct"))
        for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    containers = [argparse.Namespace, SimpleNamespace, defaultdict, Counter, dict, list, set, range, slice]
    # Python 3.13 moved the path classes, and each system has its own.
    paths = [
        (type(Path()), f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ]
    return [*containers, *paths, TorchVersion, datetime, timedelta, np.dtype, np.ndarray, *renamed, *dtypes]


def _attributes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    return getattr(weights, "__dict__", {})


def _is_state_dict(content: Any) -> bool:
    return (
        isinstance(content, Mapping)
        and bool(content)
        and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items())
    )


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    # A mean for each colour is a setting.
    return isinstance(value, Tensor) and value.numel() > 3
