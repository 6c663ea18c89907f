"""Re-initialising any module, so that its parameters, buffers and caches keep nothing that it learned."""

import re
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn

from unshortcut.models import computed
from unshortcut.models.classifier import Classifier, load_weights
from unshortcut.models.pruning import prune_like

_LIBRARIES = ("torch.", "torchvision.", "timm.", "transformers.", "unshortcut.")
# By their names, vectors that multiply or divide, and whole numbers that count examples.
_FACTOR = re.compile(r"weight|gamma|scale|std|var|sigma|temp|lambda|alpha|denom|prior|max|^ls|^[gpt]$", re.I)
_COUNT = re.compile(r"count|num_|seen|step", re.I)
_MAX_CONSTANTS = 4096


@torch.no_grad()
def reinitialise(module: nn.Module) -> nn.Module:
    """A copy with random weights, for models that no library can build for us.

    It depends on the original only through its shapes, its constants and how many weights each layer has pruned.
    """
    new = computed.deep_copy(module, module)
    # Random numbers fill a tensor in memory order.
    for parameter in new.parameters():
        parameter.data = parameter.data.contiguous()
    resettable = [part for part in new.modules() if hasattr(part, "reset_parameters") and computed.is_writable(part)]
    rewritten = {inner for part in resettable if computed.has_computed(part) for inner in part.modules()}
    learned = [each for part in new.modules() if part not in rewritten for each in _learned(part)]
    # Blanking first shows what a layer's own `reset_parameters` leaves out.
    for _, tensor in learned:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    for part in reversed(resettable):
        computed.reset(part)
    for name, tensor in learned:
        if tensor.isnan().any():
            tensor.copy_(_drawn(name, tensor).where(tensor.isnan(), tensor))
    prune_like(new, module)
    return new


def not_redrawn(module: nn.Module, run: Callable[[], object]) -> list[str]:
    """Tensors outside the state dict that may come from data, and that `reinitialise` cannot reset.

    `run` calls the module, which shows the attributes that only hold its last activations.
    """
    before = _outside_state(module)
    with torch.no_grad():
        run()
    return [path for path, tensor in _outside_state(module).items() if before.get(path) is tensor]


def _learned(part: nn.Module) -> list[tuple[str, Tensor]]:
    buffers = [each for each in part.named_buffers(recurse=False) if each[0] not in part._non_persistent_buffers_set]
    return [*part.named_parameters(recurse=False), *(each for each in buffers if not _is_constant(*each))]


def _outside_state(module: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path, part in module.named_modules():
        # A library makes its own such tensors from the architecture alone.
        if type(part).__module__.startswith(_LIBRARIES):
            continue
        held = vars(part) | {name: part._buffers.get(name) for name in sorted(part._non_persistent_buffers_set)}
        found |= {
            f"{path}.{name}".lstrip("."): value
            for name, value in held.items()
            if isinstance(value, Tensor) and not _is_constant(name, value)
        }
    return found


def _is_constant(name: str, tensor: Tensor) -> bool:
    """Index tables, masks, and numbers short enough to have been typed, such as ImageNet's mean."""
    if _COUNT.search(name):
        return False
    if not tensor.is_floating_point():
        # Bytes may be pictures.
        return tensor.dtype != torch.uint8 or bool((tensor <= 1).all())
    values = tensor.detach().cpu().float().unique()
    digits = 4 if len(values) < 3 else 6
    typed = [float(f"{value:.{digits}g}") for value in values[:_MAX_CONSTANTS].tolist()]
    return torch.equal(values, values.new_tensor(typed))


def _drawn(name: str, like: Tensor) -> Tensor:
    # A class token is a vector too, and starts at zero as a bias does.
    if like.numel() == max(like.shape, default=1):
        return torch.full_like(like, float(bool(_FACTOR.search(name))))
    return 0.02 * torch.randn(like.shape).to(like)


def untrained(model: Classifier) -> Classifier:
    """From torch's global generator. A library's own initialisation is used where it builds these very layers."""
    twin, new = _twin(model.module, model.output_count), reinitialise(model.module)
    if twin is not None and _shapes(twin) == _shapes(new):
        load_weights(new, twin.state_dict())
        prune_like(new, model.module)
    return Classifier(new, model.example)


def _twin(module: Any, outputs: int) -> nn.Module | None:
    library = type(module).__module__.partition(".")[0]
    if library == "timm" and (name := getattr(module, "pretrained_cfg", {}).get("architecture")):
        return timm.create_model(name, num_classes=outputs)
    return type(module)(module.config) if library == "transformers" else None


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
