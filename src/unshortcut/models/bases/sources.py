"""Reading a base from a module, a file, a folder or the hub, and the bases that a model's card names."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor, nn

from unshortcut import records
from unshortcut.errors import InputError, first_line
from unshortcut.models import computed
from unshortcut.models.bases import published
from unshortcut.models.formats.checkpoint_file import read_checkpoint
from unshortcut.models.loading import HUB_ID, ModelSource
from unshortcut.models.stored import StoredModel

_WEIGHT_FILES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]


class BaseWeights(NamedTuple):
    weights: dict[str, Tensor]
    # Its classes, if it states any.
    names: list[str]


def read_source(source: ModelSource, stored: StoredModel) -> BaseWeights:
    if isinstance(source, nn.Module):
        return BaseWeights(computed.plain_state(source), [])
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"it is a {type(source).__name__}, and not a path, a name or an nn.Module")
    path, name = Path(source).expanduser(), str(source).removeprefix("hf-hub:")
    if path.is_file():
        return BaseWeights(dict(read_checkpoint(path).weights), [])
    if not path.is_dir() and published.is_published(name):
        return BaseWeights(published.fetch(name, stored), [])
    if not path.is_dir() and not HUB_ID.fullmatch(name):
        raise InputError("it does not exist")
    address = str(path) if path.is_dir() else name
    weights = {key: value for file in _weight_files(address) for key, value in read_checkpoint(file).weights.items()}
    config = records.read_json(file) if (file := _file_at(address, "config.json")) else {}
    names = config.get("label_names") or config.get("id2label") or []
    return BaseWeights(weights, list(names.values() if isinstance(names, dict) else names))


def named_on_card(address: str) -> list[str]:
    """`base_model` in the README of a model folder or a hub model. A card that cannot be read names none."""
    named: Any = None
    with suppress(Exception):  # The errors of YAML, of decoding and of the hub share no base class.
        card = _file_at(address, "README.md")
        named = card and (metadata_load(card) or {}).get("base_model")
    return [each for each in (named if isinstance(named, list) else [named]) if each and isinstance(each, str)]


def _weight_files(address: str) -> list[Path]:
    file = next(filter(None, (_file_at(address, name) for name in _WEIGHT_FILES)), None)
    if file is None and Path(address).is_dir():
        suffixes = ("safetensors", "bin", "pt", "pth", "pth.tar", "ckpt")
        file = next((each for suffix in suffixes for each in sorted(Path(address).glob(f"[!.]*.{suffix}"))), None)
    if file is None:
        raise InputError("the folder holds no weights" if Path(address).is_dir() else "the hub did not serve it")
    if file.suffix != ".json":
        return [file]
    index = records.read_json(file).get("weight_map")
    if not isinstance(index, dict):
        raise InputError(f"{file.name} has no weight_map")
    shards = {name: _file_at(address, name) for name in sorted(set(map(str, index.values())))}
    if missing := [name for name, shard in shards.items() if shard is None]:
        raise InputError(f"its shard {missing[0]} is missing")
    return list(filter(None, shards.values()))


def _file_at(address: str, name: str) -> Path | None:
    if Path(address).is_dir():
        return Path(address, name) if Path(address, name).is_file() else None
    try:
        return Path(hf_hub_download(address, name))
    except EntryNotFoundError:
        return None
    except Exception as error:  # The hub client's errors share no base class.
        raise InputError(f"it is no path here, and the hub did not serve it ({first_line(error)})") from error
