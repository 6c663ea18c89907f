"""A bare checkpoint joined to the architecture that `--arch` names."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshortcut.caveats import Notes
from unshortcut.errors import InputError
from unshortcut.models.classifier import load_weights
from unshortcut.models.formats.alterations import alter, count_outputs, layers_in
from unshortcut.models.formats.architectures import Architecture
from unshortcut.models.formats.checkpoint_file import CheckpointFile, Place, is_averaged, read_checkpoint
from unshortcut.models.formats.tag import Tag
from unshortcut.models.pruning import prune_like
from unshortcut.models.stored import Format, StoredModel
from unshortcut.preprocessing import Preprocessing

_PROBE_CLASS_COUNT = 7919


@dataclass(frozen=True)
class WeightsCopy:
    """One set of the network's weights in the file."""

    place: Place
    prefix: str
    # From the architecture's key to the file's.
    keys: dict[str, str]


@dataclass
class CheckpointFormat(Format):
    file: CheckpointFile
    arch: Architecture
    names: list[str] | None
    preprocessing: Preprocessing
    # Those that get the new weights. The first was read.
    copies: list[WeightsCopy]
    heads: list[str]

    def save(self, module: nn.Module, folder: Path, mark: str | None = None) -> dict[str, Any]:
        state = {key: value.cpu().contiguous().clone() for key, value in module.state_dict().items()}
        entries: dict[Place, Any] = {}
        for copy in self.copies:
            old = self.file.entries[copy.place]
            if copy.place not in entries:
                # A wrapper's small buffers, such as a loss's class weights, must stay for it to load strictly.
                entries[copy.place] = OrderedDict((key, value) for key, value in old.items() if value.ndim <= 1)
                # torch keeps the layers' versions in an attribute.
                vars(entries[copy.place]).update(getattr(old, "__dict__", {}))
            entries[copy.place] |= {theirs: state[ours] for ours, theirs in copy.keys.items() if ours in state}
        described = {"arch": str(self.arch), "labels": self.names, "preprocess": asdict(self.preprocessing)}
        self.file.write(entries, folder, Tag(mark, described))
        return {"checkpoint": {"file": self.file.name, **described}}

    @property
    def pretrained_name(self) -> str | None:
        return self.arch.name if self.arch.is_timm else None

    @property
    def architecture(self) -> str | None:
        return self.arch.name

    def untrained(self, module: nn.Module, class_count: int, pretrained: bool) -> nn.Module:
        state = module.state_dict()
        fresh = self.arch.build(
            count_outputs(state, self.heads[-1]) or class_count, self.preprocessing.input_size, pretrained
        )
        alter(fresh, state, self.heads)
        prune_like(fresh, module)
        return fresh


def load_checkpoint(path: Path, arch: Architecture, preprocessing: Preprocessing, notes: Notes) -> StoredModel:
    file, size = read_checkpoint(path), preprocessing.input_size
    with torch.random.fork_rng(devices=[]):
        layout = arch.build(_PROBE_CLASS_COUNT, size).state_dict()
        heads = [layer for layer, weight in layers_in(layout).items() if len(weight) == _PROBE_CLASS_COUNT]
        if not heads:
            raise InputError(f"--arch {arch} has no layer with one output per class. Name a classifier.")
        copies, problems = list(_copies(file, arch, layout)), []
        for copy, variant in ((copy, variant) for copy in copies for variant in arch.variants()):
            weights = {ours: file.entries[copy.place][theirs] for ours, theirs in copy.keys.items()}
            module = variant.build(count_outputs(weights, heads[-1]) or 2, size)
            guessed = alter(module, weights, heads)
            problems.append(_problem(module.state_dict(), weights, copy.keys))
            if problems[-1] is None:
                break
        else:
            problem = problems[0] if problems else f"it has no {next(iter(layout))}"
            raise InputError(
                f"{path} does not match --arch {arch}: {problem}. "
                "Check --size, and name the architecture that it was trained with, with any options as in "
                "NAME(width_mult=0.5). If its layers were changed, build the model in Python and pass that."
            )
    load_weights(module, weights)
    if copy.place or is_averaged(copy.prefix):
        notes.add(f"Read the weights under {'.'.join(map(str, copy.place)) or copy.prefix!r} in {path.name}.")
    for option, value in arch.assumed.items():
        notes.add(
            f"Assumed {option}={value}, as torchvision sets it with pretrained weights. If training started "
            f"from random ones, pass --arch '{arch.name}({option}={not value})'."
        )
    for head in guessed:
        notes.add(f"Assumed ReLU between the layers of {head}. For another activation, pass the module in Python.")
    written = _twins(file, copy, copies, notes)
    stored_as = CheckpointFormat(file, variant, None, preprocessing, written, heads)
    return StoredModel(module, stored_as, None, preprocessing, mark=file.tag.mark)


def _copies(file: CheckpointFile, arch: Architecture, layout: Collection[str]) -> Iterator[WeightsCopy]:
    """The places and prefixes, such as `module.` or `model.`, with most of the keys. The preferred come first."""
    for place, weights in file.entries.items():
        plain = {arch.present_key(key): key for key in weights}
        cuts = ((key, at + 1) for key in plain for at in range(-1, len(key)) if at < 0 or key[at] == ".")
        votes = Counter(key[:at] for key, at in cuts if key[at:] in layout)
        prefixes = [prefix for prefix, count in votes.items() if count > max(votes.values()) / 2]
        for prefix in sorted(prefixes, key=lambda each: not is_averaged(each)):
            inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
            mine = (key for key in plain if key.startswith(prefix) and not key.startswith(inner))
            yield WeightsCopy(place, prefix, {key.removeprefix(prefix): plain[key] for key in mine})


def _problem(state: dict[str, Tensor], weights: dict[str, Tensor], keys: dict[str, str]) -> str | None:
    # Checkpoints from before PyTorch 0.4.1 have no batch counters.
    if missing := sorted(key for key in state.keys() - weights.keys() if not key.endswith("num_batches_tracked")):
        return f"it has no {missing[0]}"
    if extra := sorted(weights.keys() - state.keys()):
        return f"it has an extra {keys[extra[0]]}"
    for key, value in weights.items():
        if value.shape != state[key].shape:
            return f"{keys[key]} has shape {tuple(value.shape)}, not {tuple(state[key].shape)}"
    return None


def _twins(file: CheckpointFile, read: WeightsCopy, copies: list[WeightsCopy], notes: Notes) -> list[WeightsCopy]:
    """`read`, and the other copies of that network. An old one left in the file would still know the class."""

    def is_twin(copy: WeightsCopy) -> bool:
        is_related = copy.place != read.place or is_averaged(read.prefix) or is_averaged(copy.prefix)
        theirs, ours = file.entries[copy.place], file.entries[read.place]
        fits = all(
            key in read.keys and theirs[name].shape == ours[read.keys[key]].shape for key, name in copy.keys.items()
        )
        return copy != read and is_related and fits

    twins = [read, *filter(is_twin, copies)]
    kept = {key for twin in twins if twin.place == read.place for key in twin.keys.values()}
    if left := [key for key, value in file.entries[read.place].items() if value.ndim > 1 and key not in kept]:
        notes.add(
            f"{file.name} holds more than one network. The one with {next(iter(read.keys.values()))} was read, "
            f"and the other weights, such as {left[0]}, are not written back."
        )
    if file.averaged_names and not any(map(is_averaged, [*read.place, read.prefix])):
        notes.add(f"{file.averaged_names[0]!r} in {file.name} is no whole state dict, so the plain weights were read.")
    return twins
