"""A bare checkpoint joined to the architecture that `--arch` names."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from unshortcut.errors import InputError, first_line, unknown
from unshortcut.models.checkpoint_file import CheckpointFile, read_checkpoint
from unshortcut.models.stored import Format, StoredModel
from unshortcut.models.timm_format import create_timm, default_settings, require_architecture, size_arguments
from unshortcut.preprocessing import Preprocessing
from unshortcut.progress import Notes

_TORCHVISION = "torchvision:"
_PROBE_CLASS_COUNT = 7919


@dataclass
class CheckpointFormat(Format):
    file: CheckpointFile
    arch: str
    names: list[str] | None
    preprocessing: Preprocessing
    # From the architecture's key to the file's.
    keys: dict[str, str]

    def save(self, module: nn.Module, folder: Path) -> dict[str, Any]:
        state = module.state_dict()
        weights = {theirs: state[ours].cpu().contiguous().clone() for ours, theirs in self.keys.items()}
        # A wrapper's small buffers, such as a loss's class weights, must stay for it to load strictly.
        others = {key: value for key, value in self.file.weights.items() if value.ndim <= 1}
        self.file.write(others | weights, folder)
        described = {"file": self.file.name, "arch": self.arch, "labels": self.names}
        return {"checkpoint": described | {"preprocess": asdict(self.preprocessing)}}

    @property
    def pretrained_name(self) -> str | None:
        return None if self.arch.startswith(_TORCHVISION) else self.arch

    def untrained(self, module: nn.Module, class_count: int, pretrained: bool) -> nn.Module:
        return _build(self.arch, class_count, self.preprocessing.input_size, pretrained)


def architecture_settings(arch: str) -> dict[str, Any]:
    """The preprocessing that this architecture's library uses by default."""
    if not arch.startswith(_TORCHVISION):
        require_architecture(arch)
        return default_settings(arch)
    known = torchvision.models.list_models(torchvision.models)
    if arch.removeprefix(_TORCHVISION) not in known:
        raise unknown("architecture", arch, (_TORCHVISION + name for name in known))
    return {"interpolation": "bilinear"}


def load_checkpoint(
    path: Path, arch: str, names: list[str] | None, preprocessing: Preprocessing, notes: Notes
) -> StoredModel:
    file, size = read_checkpoint(path), preprocessing.input_size
    if file.wrappers:
        notes.add(f"Read the weights under {file.wrappers[0]!r} in {path.name}.")
    with torch.random.fork_rng(devices=[]):
        layout = _build(arch, _PROBE_CLASS_COUNT, size).state_dict()
        keys = _match_keys(layout, file.weights, f"{path} does not match --arch {arch}")
        head = next((key for key in keys if layout[key].shape[:1] == (_PROBE_CLASS_COUNT,)), None)
        if head is None:
            raise InputError(f"--arch {arch} has no layer with one output per class. Name a classifier.")
        module = _build(arch, len(file.weights[keys[head]]), size)
    state = module.state_dict()
    if left := [key for key, value in file.weights.items() if value.ndim > 1 and key not in keys.values()]:
        notes.add(
            f"{path.name} holds more than one network. The one with {keys[head]} was read, "
            f"and the other weights, such as {left[0]}, are not written back."
        )
    for ours, theirs in keys.items():
        if state[ours].shape != file.weights[theirs].shape:
            raise InputError(
                f"{path} does not match --arch {arch}: {theirs} has shape {tuple(file.weights[theirs].shape)}, "
                f"not {tuple(state[ours].shape)}. Check --arch and --size."
            )
    module.load_state_dict(state | {ours: file.weights[theirs] for ours, theirs in keys.items()})
    return StoredModel(module, CheckpointFormat(file, arch, names, preprocessing, keys), names, preprocessing)


def _build(arch: str, class_count: int, size: tuple[int, int, int], pretrained: bool = False) -> nn.Module:
    channels, side, _ = size
    if not arch.startswith(_TORCHVISION):
        return create_timm(arch, class_count, pretrained, size_arguments(arch, side) | {"in_chans": channels})
    name = arch.removeprefix(_TORCHVISION)
    sized = {"image_size": side} if name.startswith("vit_") else {}
    try:
        return torchvision.models.get_model(name, num_classes=class_count, **sized)
    except AssertionError as error:
        raise InputError(f"Cannot build {arch} for {side} px: {first_line(error)}. Check --size.") from error


def _match_keys(layout: dict[str, Tensor], weights: dict[str, Tensor], mismatch: str) -> dict[str, str]:
    """Find the prefix, such as `module._orig_mod.` or `model.`, under which every key matches."""
    # Checkpoints from before PyTorch 0.4.1 have no batch counters.
    needed = {key for key in layout if not key.endswith("num_batches_tracked")}
    plain = {key.replace("_orig_mod.", ""): key for key in weights}
    first = next(iter(layout))
    prefixes = [key.removesuffix(first) for key in plain if f".{key}".endswith(f".{first}")]
    problem = f"it has no {first}"
    for prefix in prefixes:
        found = {key.removeprefix(prefix): theirs for key, theirs in plain.items() if key.startswith(prefix)}
        missing, extra = sorted(needed - found.keys()), sorted(found.keys() - layout.keys())
        if not missing and not extra:
            return found
        problem = f"it has no {missing[0]}" if missing else f"it has an extra {found[extra[0]]}"
    raise InputError(f"{mismatch}: {problem}. Name the architecture that it was trained with.")
