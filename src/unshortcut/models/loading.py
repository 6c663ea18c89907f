"""MODEL in any form that users have: a folder, a hub id, a bare checkpoint, an ONNX file or an `nn.Module`."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import hf_hub_download
from torch import nn

from unshortcut import records
from unshortcut.caveats import Notes
from unshortcut.errors import InputError, first_line, require_extra
from unshortcut.models.classifier import MULTI_LABEL_TYPE
from unshortcut.models.computed import deep_copy
from unshortcut.models.formats.alterations import first_convolution
from unshortcut.models.formats.architectures import Architecture
from unshortcut.models.formats.checkpoint import CheckpointFormat, load_checkpoint
from unshortcut.models.formats.image_processors import imitate, load_processor
from unshortcut.models.formats.onnx import OnnxModule
from unshortcut.models.formats.peft import ADAPTER_FILE, load_adapter, merged
from unshortcut.models.formats.tag import mark_in
from unshortcut.models.formats.timm import TimmFormat, imagenet_names, load_timm, stated_names
from unshortcut.models.formats.transformers import TransformersFormat, load_transformers, names_in
from unshortcut.models.formats.zero_shot import is_zero_shot, load_zero_shot
from unshortcut.models.hints import Labels, ModelHints, PathLike, Preprocess
from unshortcut.models.stored import Format, StoredModel
from unshortcut.tasks import MULTI_LABEL

__all__ = ["Labels", "ModelHints", "ModelSource", "PathLike", "Preprocess", "load_model"]

ModelSource = PathLike | nn.Module

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".safetensors", ".bin", ".onnx")
_IMAGENET_OUTPUTS = 1000


def load_model(source: ModelSource, hints: ModelHints, notes: Notes) -> StoredModel:
    """Open a model. A caller's module is copied, so that it never changes."""
    if isinstance(source, nn.Module):
        stored = _from_module(source, hints, notes)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"MODEL must be a path, a hub id or an nn.Module, not {type(source).__name__}.")
    elif (path := Path(source).expanduser()).is_file():
        stored = (_from_onnx if path.suffix.lower() == ".onnx" else _from_checkpoint)(path, hints, notes)
    else:
        stored = _from_folder(path, hints, notes) if path.is_dir() else _from_hub(str(source), hints, notes)
    module: Any = stored.module
    if getattr(getattr(module, "config", None), "problem_type", None) == "regression":
        raise InputError(
            "The model's problem_type is regression, so its outputs are not classes. "
            "If they are logits, correct problem_type in its config."
        )
    if stored.record.get("task") == MULTI_LABEL.name:
        module.problem_type = MULTI_LABEL_TYPE
    _notice_one_channel(stored, notes)
    _name_spare_outputs(stored, notes)
    _tell_format(stored, is_renamed=hints.labels is not None)
    return stored


def _from_folder(folder: Path, hints: ModelHints, notes: Notes) -> StoredModel:
    record = records.read(folder) if (folder / records.RECORD_FILE).exists() else {}
    exported = sorted(folder.glob("[!.]*.onnx"))
    if "checkpoint" in record:
        stored = _from_checkpoint(folder / record["checkpoint"]["file"], ModelHints(), notes)
        return _with_hints(stored, str(folder), hints, notes)
    if len(exported) == 1 and not any(file.suffix in _FILE_SUFFIXES[:-1] for file in folder.iterdir()):
        return _from_onnx(exported[0], hints, notes)
    if not any((folder / name).exists() for name in ("config.json", ADAPTER_FILE)):
        raise InputError(
            f"{folder} has no config.json, so it is not a timm or transformers model. "
            "For a bare checkpoint, name the file itself, with --arch."
        )
    hints = replace(hints, labels=record.get("prompts")) if hints.labels is None else hints
    stored = _from_config(folder, str(folder), f"local-dir:{folder}", hints, notes)
    return replace(stored, record=record, mark=stored.mark or mark_in(folder), address=str(folder))


def _from_hub(source: str, hints: ModelHints, notes: Notes) -> StoredModel:
    name = re.sub(r"^hf[-_]hub:", "", source)
    is_local = name == source and (Path(name).parent.exists() or name.endswith(_FILE_SUFFIXES))
    if is_local or not HUB_ID.fullmatch(name):
        raise InputError(
            f"MODEL {source} does not exist. Name a model folder, a checkpoint file, or a hub id "
            "such as hf-hub:timm/resnet18.a1_in1k."
        )
    folder, causes = None, []
    for file in ("config.json", ADAPTER_FILE):
        try:
            folder = Path(hf_hub_download(name, file)).parent
        except Exception as error:  # The hub client's errors share no base class.
            causes.append(first_line(error))
    if folder is None:
        raise InputError(f"MODEL {source} does not exist here, and the Hugging Face hub did not serve it: {causes[0]}.")
    stored = _from_config(folder, name, f"hf-hub:{name}", hints, notes)
    return replace(stored, mark=stored.mark or mark_in(folder), address=name)


def _from_config(folder: Path, address: str, timm_address: str, hints: ModelHints, notes: Notes) -> StoredModel:
    """`folder` holds the config. The two addresses are what transformers and timm call the model."""
    if (folder / ADAPTER_FILE).exists():
        return _with_hints(load_adapter(address, folder, notes), address, hints, notes)
    config = records.read_json(folder / "config.json")
    if is_zero_shot(config):
        return _with_hints(load_zero_shot(address, hints.names(), notes), address, replace(hints, labels=None), notes)
    if "model_type" in config:
        stored = replace(load_transformers(address, notes), loaded_from=config.get("_name_or_path"))
        return _with_hints(stored, address, hints, notes)
    if "architecture" in config:
        return _with_hints(load_timm(timm_address, config, folder, notes), address, hints, notes)
    raise InputError(f"{folder / 'config.json'} has neither timm's 'architecture' nor transformers' 'model_type'.")


def _with_hints(stored: StoredModel, address: str, hints: ModelHints, notes: Notes) -> StoredModel:
    """A model that describes itself takes --labels only where it has not named its classes."""
    # One name is that of a single logit, which stands for two classes.
    is_unnamed = stored.names is None or stored.names[0] == "LABEL_0" or len(stored.names) == 1
    if hints.labels is not None and is_unnamed:
        stored.names = hints.names()
    elif hints.labels is not None:
        notes.add(f"{address} has its own class names, so --labels does not apply to it.")
    if hints.size or hints.preprocess:
        notes.add(f"{address} has its own preprocessing, so --size and --preprocess do not apply to it.")
    stored.names = None if stored.names == ["LABEL_0"] else stored.names or imagenet_names(stored)
    return stored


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
    arch, names = Architecture.parse(hints.arch), hints.names()
    stored = load_checkpoint(file, arch, hints.preprocessing(arch.settings, notes), notes)
    return replace(stored, names=names, record=record if is_ours else {})


def _from_onnx(file: Path, hints: ModelHints, notes: Notes) -> StoredModel:
    """The config files that an exporter leaves beside it give the class names and the preprocessing."""
    module: Any = OnnxModule(file)
    config = records.read_json(file.with_name("config.json")) if file.with_name("config.json").exists() else {}
    module.problem_type, module.pretrained_cfg = config.get("problem_type"), config
    names = hints.names() or stated_names(module) or names_in(config.get("id2label") or {}) or None
    preprocessing = None
    if file.with_name("preprocessor_config.json").exists() and not (hints.size or hints.preprocess):
        require_extra("transformers", "transformers", f"The image processor beside {file}")
        preprocessing = imitate(load_processor(str(file.parent)), config.get("num_channels", 3), str(file), notes)
    elif stated := config.get("pretrained_cfg"):
        preprocessing = hints.preprocessing(stated, None)
    elif module.settings:
        preprocessing = hints.preprocessing(module.settings, notes)
    return StoredModel(module, Format(), names, preprocessing)


def _from_module(module: nn.Module, hints: ModelHints, notes: Notes) -> StoredModel:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module hides its layers. Pass the module that it was made from.")
    if hasattr(module, "get_text_features"):
        raise InputError("An image-text model needs its tokenizer. Pass its folder or hub id, with labels=.")
    settings = getattr(module, "pretrained_cfg", None) or {}
    id2label = getattr(getattr(module, "config", None), "id2label", None) or {}
    names = hints.names() or stated_names(module) or names_in(id2label)
    described = hints.size or hints.preprocess
    preprocessing = hints.preprocessing(settings, notes if described else None) if described or settings else None
    try:
        module = deep_copy(module, module)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model is changed only as a copy, and copy.deepcopy failed: {first_line(error)}. "
            "Remove the activations, files or locks that it keeps as attributes."
        ) from error
    return StoredModel(merged(module, notes), Format(), None if names in ([], ["LABEL_0"]) else names, preprocessing)


def _tell_format(stored: StoredModel, is_renamed: bool) -> None:
    """What the flags said is written with the result, which then needs none."""
    form, names, module = stored.format, stored.names, cast(Any, stored.module)
    if isinstance(form, CheckpointFormat) and stored.preprocessing:
        form.names, form.preprocessing = names, stored.preprocessing
    elif isinstance(form, TimmFormat) and is_renamed and names != stated_names(module):
        form.config = form.config | {"label_names": names}
    elif isinstance(form, TransformersFormat) and is_renamed and names:
        # A single logit takes the second name.
        module.config.id2label = dict(enumerate(names[-module.config.num_labels :]))
        module.config.label2id = {name: index for index, name in module.config.id2label.items()}


@torch.no_grad()
def _notice_one_channel(stored: StoredModel, notes: Notes) -> None:
    first, preprocessing = first_convolution(stored.module), stored.preprocessing
    if not (first and first[1].in_channels == 1 and preprocessing and preprocessing.input_size[0] == 3):
        return
    # Some models take colour, and make it grey themselves.
    with suppress(RuntimeError, ValueError, AssertionError):
        stored.module.eval()(first[1].weight.new_zeros(2, *preprocessing.input_size))
        return
    stored.preprocessing = grey = preprocessing.in_grey()
    notes.add(
        f"The model takes one channel, so pictures are made grey, with mean {grey.mean[0]} and std {grey.std[0]}."
    )


def _name_spare_outputs(stored: StoredModel, notes: Notes) -> None:
    """Fine-tuning often keeps ImageNet's head, and uses only its first outputs."""
    widths = [part.out_features for part in stored.module.modules() if isinstance(part, nn.Linear)]
    # A list that is only a little short is more likely a mistake.
    if stored.names and widths[-1:] == [_IMAGENET_OUTPUTS] and 2 <= len(stored.names) <= 0.9 * _IMAGENET_OUTPUTS:
        count = len(stored.names)
        notes.add(
            f"The model has {_IMAGENET_OUTPUTS} outputs, so the {count} class names were given to the first ones."
        )
        stored.names = stored.names + [f"#{index}" for index in range(count, _IMAGENET_OUTPUTS)]
