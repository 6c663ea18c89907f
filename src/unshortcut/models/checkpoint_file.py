"""Reading and writing bare checkpoints, without ever running code from a pickle."""

import argparse
import io
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.torch_version import TorchVersion

from unshortcut.errors import InputError
from unshortcut.models.stored import unreadable

# In timm's order, so that a file gives us the weights that it gives timm.
_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")


@dataclass
class CheckpointFile:
    """The weights under the user's own keys, with the wrapping needed to write them back alike."""

    name: str
    weights: dict[str, Tensor]
    # Entries that held weights, the one that we read first.
    wrappers: list[str]
    metadata: dict[str, Any]

    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        if self.name.endswith(".safetensors"):
            save_file(weights, folder / self.name)
            return
        # Every copy is replaced: an old one left in the file would still know the class.
        content = self.metadata | dict.fromkeys(self.wrappers, weights) if self.wrappers else weights
        # Written by Python, so that a full disk is an OSError.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        (folder / self.name).write_bytes(buffer.getbuffer())


def read_checkpoint(file: Path) -> CheckpointFile:
    content = _load(file)
    if _is_state_dict(content):
        return CheckpointFile(file.name, dict(content), [], {})
    entries = content if isinstance(content, Mapping) else {}
    wrappers = [key for key in _WRAPPERS if _is_state_dict(entries.get(key))]
    wrappers = wrappers or [key for key in entries if _is_state_dict(entries[key])]
    if not wrappers or (len(wrappers) > 1 and wrappers[0] not in _WRAPPERS):
        raise InputError(
            f"Cannot tell which entry of {file} holds the weights: it has {list(entries)[:8]}. "
            "Save them with torch.save(model.state_dict(), FILE)."
        )
    metadata = {key: value for key, value in entries.items() if not _holds_tensors(value)}
    return CheckpointFile(file.name, dict(entries[wrappers[0]]), wrappers, metadata)


def refuse_unsafe_pickles(folder: Path) -> None:
    """Vet the files that a library would unpickle, since older releases of timm run whatever they hold."""
    if not (folder / "model.safetensors").exists():
        for file in sorted(folder.iterdir()):
            if file.name.endswith((".bin", ".pt", ".pth", ".pth.tar")):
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
    containers = [argparse.Namespace, SimpleNamespace, defaultdict, Counter, dict, list, set]
    # Python 3.13 moved the path classes, and each system has its own.
    paths = [
        (type(Path()), f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ]
    return [*containers, *paths, TorchVersion, datetime, timedelta, np.dtype, np.ndarray, *renamed, *dtypes]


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
    return isinstance(value, Tensor) and value.numel() > 1
