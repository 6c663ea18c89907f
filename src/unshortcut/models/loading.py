"""MODEL in any form that users have: a folder, a hub id, a bare checkpoint or an `nn.Module`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import nn

from unshortcut import records
from unshortcut.errors import InputError, first_line, unknown
from unshortcut.models.checkpoint_format import architecture_settings, load_checkpoint
from unshortcut.models.computed import deep_copy
from unshortcut.models.stored import Format, StoredModel
from unshortcut.models.timm_format import load_timm, stated_names
from unshortcut.models.transformers_format import load_transformers
from unshortcut.preprocessing import Preprocessing
from unshortcut.progress import Notes

PathLike = str | os.PathLike[str]
ModelSource = PathLike | nn.Module
Labels = PathLike | Sequence[str] | None
Preprocess = PathLike | Mapping[str, Any] | None

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".safetensors", ".bin")


@dataclass(frozen=True)
class ModelHints:
    """What a bare checkpoint or module cannot say about itself."""

    arch: str | None = None
    labels: Labels = None
    size: int | None = None
    preprocess: Preprocess = None


def load_model(source: ModelSource, hints: ModelHints, notes: Notes) -> StoredModel:
    """Open a model. A caller's module is copied, so that it never changes."""
    if isinstance(source, nn.Module):
        return _from_module(source, hints, notes)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"MODEL must be a path, a hub id or an nn.Module, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.is_file():
        return _from_checkpoint(path, hints, notes)
    stored = _from_folder(path, notes) if path.is_dir() else _from_hub(str(source), notes)
    if hints.labels is not None and (stored.names is None or stored.names[0] == "LABEL_0"):
        stored.names = _read_labels(hints.labels)
    elif hints.labels is not None:
        notes.add(f"{source} has its own class names, so --labels does not apply to it.")
    if hints.size or hints.preprocess:
        notes.add(f"{source} has its own preprocessing, so --size and --preprocess do not apply to it.")
    return stored


def _from_folder(folder: Path, notes: Notes) -> StoredModel:
    record = records.read(folder) if (folder / records.RECORD_FILE).exists() else {}
    if "checkpoint" in record:
        stored = _from_checkpoint(folder / record["checkpoint"]["file"], ModelHints(), notes)
    elif (folder / "config.json").exists():
        stored = _from_config(folder / "config.json", str(folder), f"local-dir:{folder}", notes)
    else:
        raise InputError(
            f"{folder} has no config.json, so it is not a timm or transformers model. "
            "For a bare checkpoint, name the file itself, with --arch."
        )
    stored.record = record
    return stored


def _from_hub(source: str, notes: Notes) -> StoredModel:
    name = re.sub(r"^hf[-_]hub:", "", source)
    is_local = name == source and (Path(name).parent.exists() or name.endswith(_CHECKPOINT_SUFFIXES))
    if is_local or not _HUB_ID.fullmatch(name):
        raise InputError(
            f"MODEL {source} does not exist. Name a model folder, a checkpoint file, or a hub id "
            "such as hf-hub:timm/resnet18.a1_in1k."
        )
    try:
        config_file = Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub client's errors share no base class.
        raise InputError(
            f"MODEL {source} does not exist here, and the Hugging Face hub did not serve it: {first_line(error)}."
        ) from error
    return _from_config(config_file, name, f"hf-hub:{name}", notes)


def _from_config(config_file: Path, transformers_address: str, timm_address: str, notes: Notes) -> StoredModel:
    config = records.read_json(config_file)
    if "model_type" in config:
        return load_transformers(transformers_address, notes)
    if "architecture" in config:
        return load_timm(timm_address, config, config_file.parent)
    raise InputError(f"{config_file} has neither timm's 'architecture' nor transformers' 'model_type'.")


def _from_checkpoint(file: Path, hints: ModelHints, notes: Notes) -> StoredModel:
    record = records.read(file.parent) if (file.parent / records.RECORD_FILE).exists() else {}
    described = record.get("checkpoint", {})
    is_ours = described.get("file") == file.name
    if is_ours and hints.arch is None:
        labels = described["labels"] if hints.labels is None else hints.labels
        hints = ModelHints(described["arch"], labels, hints.size, hints.preprocess or described["preprocess"])
    if hints.arch is None:
        fix = f", or name its folder {file.parent}" if (file.parent / "config.json").exists() else ""
        raise InputError(f"{file} is a bare checkpoint. Pass --arch with a timm name or torchvision:NAME{fix}.")
    preprocessing = _preprocessing(architecture_settings(hints.arch), hints, notes)
    stored = load_checkpoint(file, hints.arch, _read_labels(hints.labels), preprocessing, notes)
    stored.record = record if is_ours else {}
    return stored


def _from_module(module: nn.Module, hints: ModelHints, notes: Notes) -> StoredModel:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    settings = getattr(module, "pretrained_cfg", {})
    names = _read_labels(hints.labels) or stated_names(module)
    if names is None and hasattr(getattr(module, "config", None), "id2label"):
        names = [name for _, name in sorted(module.config.id2label.items())]  # type: ignore[union-attr,operator]
    described = hints.size or hints.preprocess
    preprocessing = None
    if described or settings:
        preprocessing = _preprocessing(settings, hints, notes if described else None)
    try:
        return StoredModel(deep_copy(module, module), Format(), names, preprocessing)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model is changed only as a copy, and copy.deepcopy failed: {first_line(error)}. "
            "Remove the activations, files or locks that it keeps as attributes."
        ) from error


def _preprocessing(defaults: Mapping[str, Any], hints: ModelHints, notes: Notes | None) -> Preprocessing:
    source = hints.preprocess or {}
    given = dict(source) if isinstance(source, Mapping) else records.read_json(Path(source))
    given = dict(given.get("pretrained_cfg", given))
    keys = asdict(Preprocessing())
    if "tag" not in given and "classifier" not in given:
        # A whole timm config has many other keys. In a hand-written file, a stray one is a typo.
        for key in given.keys() - keys:
            raise unknown("--preprocess key", key, keys)
    if hints.size is not None:
        channels = Preprocessing.from_config({**defaults, **given}, "--preprocess").input_size[0]
        given["input_size"] = (channels, hints.size, hints.size)
    preprocessing = Preprocessing.from_config({**defaults, **given}, "--size or --preprocess")
    assumed = [f"{key}={getattr(preprocessing, key)}" for key in keys if key not in {*given, "crop_mode"}]
    if assumed and notes is not None:
        notes.add(f"Assumed {', '.join(assumed)}. Set them with --size and --preprocess.")
    return preprocessing


def _read_labels(source: Labels) -> list[str] | None:
    if not isinstance(source, str | os.PathLike):
        return None if source is None else list(map(str, source))
    try:
        lines = Path(source).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read --labels {source} as UTF-8 text: {first_line(error)}.") from error
    if not any(map(str.strip, lines)):
        raise InputError(f"--labels {source} is empty. Give one class name a line, in output order.")
    return [line.strip() for line in lines if line.strip()]
