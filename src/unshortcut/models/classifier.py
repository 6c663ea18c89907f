"""The model adapter: logits, features, head and blocks of any `nn.Module`, found by running it."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unshortcut.errors import InputError, first_line
from unshortcut.models.hardware import has_bfloat16
from unshortcut.models.head import Head

WEIGHT_LAYERS = (nn.Linear, nn.Conv2d)


class Outputs(NamedTuple):
    features: Tensor
    logits: Tensor


class Classifier:
    """Owns `module`, which it keeps in eval mode, so BatchNorm statistics stay frozen.

    `head` is None when the logits are not a linear map of some layer's input. The features
    are then the logits themselves.
    """

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        self.device = example.device
        self.example = example
        self.module = module.to(self.device).float().eval().requires_grad_(True)
        self.head: Head | None = None
        self._layout = torch.contiguous_format
        self._allows_bfloat16 = True
        try:
            with torch.no_grad(), self._recording_calls() as calls:
                logits = self(example).logits
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise InputError(
                f"The model cannot run on an input of shape {tuple(example.shape[1:])}: "
                f"{first_line(error)}. Check the image size."
            ) from error
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError(
                f"The model returns shape {tuple(logits.shape)}, and one logit per class is needed, "
                "for two classes or more."
            )
        if not logits.isfinite().all():
            raise InputError("The model's logits are not finite. Use a checkpoint from before it diverged.")
        self.class_count = logits.shape[1]
        # Every module in the order of its first call, parents before their children.
        self.calls = Counter(module for module, _ in calls)
        # On a CPU, torch's bfloat16 weight gradient of such a convolution is uninitialised memory.
        self._allows_bfloat16 = self.device.type != "cpu" or not any(_convolves_one_pixel(*call) for call in calls)
        self._find_head(logits)
        self._try_channels_last()

    def __call__(self, inputs: Tensor, *, fast: bool = False) -> Outputs:
        """Run the model. `fast` allows bfloat16 where the hardware has it; the results are float32."""
        seen: list[Tensor] = []
        with ExitStack() as stack:
            for layer in self.head.layers if self.head else ():
                stack.enter_context(layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])))
            use_bfloat16 = fast and self._allows_bfloat16 and has_bfloat16(self.device)
            stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, enabled=use_bfloat16))
            logits = _logits_of(self.module(self.laid_out(inputs)))
        features = torch.cat([each.flatten(1) for each in seen], dim=1) if seen else logits
        return Outputs(_at_least_float32(features), _at_least_float32(logits))

    @property
    def linear_head(self) -> Head:
        """The head, for methods that declare that they need one."""
        assert self.head is not None
        return self.head

    @property
    def is_transformer(self) -> bool:
        return any("Attention" in type(module).__name__ for module in self.module.modules())

    @property
    def weight_layers(self) -> list[nn.Linear | nn.Conv2d]:
        """The linear and convolutional layers, in running order."""
        return [module for module in self.calls if isinstance(module, WEIGHT_LAYERS)]

    def laid_out(self, maps: Tensor) -> Tensor:
        return maps.contiguous(memory_format=self._layout) if maps.ndim == 4 else maps

    def parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters())

    def copy(self) -> "Classifier":
        return copy.deepcopy(self)

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        self.module.load_state_dict(snapshot)

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.module.state_dict().values())

    def release(self) -> nn.Module:
        """Hand the module over in the ordinary memory layout, which savers and callers expect."""
        self._set_layout(torch.contiguous_format)
        self.module.zero_grad()
        return self.module.eval().requires_grad_(True)

    @contextmanager
    def _recording_calls(self) -> Iterator[list[tuple[nn.Module, tuple[Any, ...]]]]:
        calls: list[tuple[nn.Module, tuple[Any, ...]]] = []
        with ExitStack() as stack:
            for module in self.module.modules():
                stack.enter_context(module.register_forward_pre_hook(lambda *call: calls.append(call)))
            yield calls

    @torch.no_grad()
    def _find_head(self, logits: Tensor) -> None:
        fitting = [
            layer
            for layer in self.weight_layers
            if isinstance(layer, nn.Linear) and layer.out_features == self.class_count
        ]
        # Distilled DeiT and LeViT average two heads.
        for count in range(1, min(len(fitting), 2) + 1):
            self.head = Head(tuple(fitting[-count:]))
            features = self(self.example).features
            if features.shape[1] == self.head.weight.shape[1] and is_close(self.head(features), logits):
                return
        self.head = None

    @torch.no_grad()
    def _try_channels_last(self) -> None:
        self._set_layout(torch.channels_last)
        try:
            self(self.example)
        except RuntimeError:
            # Hand-written models often call `.view`, which needs the ordinary layout.
            self._set_layout(torch.contiguous_format)

    def _set_layout(self, layout: torch.memory_format) -> None:
        self._layout = layout
        for module in self.module.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=layout)


def is_close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def reinitialise(module: nn.Module) -> nn.Module:
    """A copy with fresh random weights, for models whose library we cannot ask for one."""
    fresh = copy.deepcopy(module)
    for part in fresh.modules():
        reset = getattr(part, "reset_parameters", None)
        if reset:
            reset()
            continue
        for parameter in part.parameters(recurse=False):
            if parameter.ndim > 1:
                nn.init.trunc_normal_(parameter, std=0.02)
            else:
                nn.init.constant_(parameter, parameter.mean().item())
    return fresh


def _convolves_one_pixel(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether a strided or wide kernel meets a map that is one pixel across."""
    if not isinstance(module, nn.Conv2d) or not args or min(args[0].shape[-2:]) > 1:
        return False
    return max(module.kernel_size) > 3 or (max(module.kernel_size) > 1 and max(module.stride) > 1)


def _logits_of(output: Any) -> Tensor:
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returns {type(output).__name__}, not logits")
    return logits


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
