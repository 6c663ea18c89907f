"""The model adapter: logits, features, head and blocks of any `nn.Module`, found by running it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshortcut.errors import InputError, first_line
from unshortcut.models import computed
from unshortcut.models.hardware import has_bfloat16
from unshortcut.models.head import Head
from unshortcut.models.prompted import Prompted, Prompts
from unshortcut.models.pruning import hold_zeros, zeroed_in
from unshortcut.models.tracing import Trace, find_squash, sums_to_one

WEIGHT_LAYERS = (nn.Linear, nn.Conv2d)
# Stands for the minus infinity of an output that the module masks.
MASKED_LOGIT = -1e9
# transformers' word for it.
MULTI_LABEL_TYPE = "multi_label_classification"

ModuleCalls = list[tuple[nn.Module, tuple[Any, ...]]]


class Outputs(NamedTuple):
    features: Tensor
    logits: Tensor


class Classifier:
    """Owns `module`, which it keeps in eval mode, so BatchNorm statistics stay frozen.

    The logits are taken from before a final softmax or sigmoid, and a single logit z becomes [0, z].
    `head` is None when they are not a linear map of some layer's input. The features are then the input
    of the last weight layer, or the logits themselves if there is none.
    """

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        self.device = example.device
        self.example = example
        self.module = module.float().to(self.device).eval().requires_grad_(True)
        # False for a model that can only be queried, such as an ONNX file.
        self.has_weights = bool(self.parameters())
        self.head: Head | None = None
        self._feature_layers: tuple[nn.Module, ...] = ()
        self._layout = torch.contiguous_format
        self._caching = [part for part in module.modules() if computed.caches_of(part)]
        computed.clear_caches(self._caching)
        output, calls, trace = self._try_once()
        computed.clear_caches(self._caching)
        self.output_count = output.shape[1]
        self.class_count = max(self.output_count, 2)
        self.is_transformer = trace.attends
        self.squash = find_squash(list(trace.calls), output)
        self._needs_log = self.squash is None and sums_to_one(output)
        # Every module in the order of its first call, parents before their children.
        self.calls = Counter(module for module, _ in calls)
        # On a CPU, torch's bfloat16 weight gradient of such a convolution is uninitialised memory.
        self._allows_bfloat16 = self.device.type != "cpu" or not any(_convolves_one_pixel(*call) for call in calls)
        with torch.no_grad():
            logits = self(example).logits
        if not logits.isfinite().all():
            raise InputError("The model's logits are not finite. Use a checkpoint from before it diverged.")
        self._find_head(logits)
        if self.head is None:
            self._feature_layers = (self.prompts,) if self.prompts else _last_weight_layer(calls, len(example))
        elif self.head.scale != 1:
            self._freeze_temperature(self.head)
        self._try_channels_last()
        self._holds = hold_zeros(self.module)

    def __call__(self, inputs: Tensor, *, fast: bool = False) -> Outputs:
        """Run the model. `fast` allows bfloat16 where the hardware has it; the results are float32."""
        seen: dict[nn.Module, Tensor] = {}
        with ExitStack() as stack:
            # The weights may change before the next call.
            stack.callback(computed.clear_caches, self._caching)
            for layer in self._feature_layers:
                stack.enter_context(layer.register_forward_pre_hook(lambda at, args: seen.update({at: args[0]})))
            if fast and self._allows_bfloat16 and has_bfloat16(self.device):
                # Under an outer autocast, the cache would keep the weights of before a step.
                stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False))
            trace = stack.enter_context(self.squash.trace()) if self.squash else None
            output = _output_of(self.module(self.laid_out(inputs)))
        if self.squash and trace is not None:
            output = self.squash.logits(trace, output)
        logits = self._by_class(_at_least_float32(output))
        features = torch.cat([_pooled(*each) for each in seen.items()], dim=1) if seen else logits
        return Outputs(_at_least_float32(features), logits)

    @property
    def linear_head(self) -> Head:
        """The head, for methods that declare that they need one."""
        assert self.head is not None
        return self.head

    @property
    def prompts(self) -> Prompts | None:
        """What an image-text model has in place of a head. Its features are the image's embedding."""
        return self.module.prompts if isinstance(self.module, Prompted) else None

    @property
    def is_multi_label(self) -> bool | None:
        """What the model says of itself, by its last function or its `problem_type`. None if it does not say."""
        if self.output_count == 1 or self._needs_log:
            return False
        if self.squash:
            return self.squash.is_independent
        holders = (self.module, getattr(self.module, "config", None))
        stated = next(filter(None, (getattr(each, "problem_type", None) for each in holders)), None)
        return stated == MULTI_LABEL_TYPE if stated else None

    @property
    def weight_layers(self) -> list[nn.Linear | nn.Conv2d]:
        """The linear and convolutional layers, in running order."""
        return [module for module in self.calls if isinstance(module, WEIGHT_LAYERS)]

    @property
    def output_layers(self) -> list[nn.Linear | nn.Conv2d]:
        """The head's layers, or else the last weight layer if that has one output for each class."""
        layers = (layer for layer in self._feature_layers if isinstance(layer, WEIGHT_LAYERS))
        return [layer for layer in layers if len(layer.weight) == self.output_count]

    def laid_out(self, maps: Tensor) -> Tensor:
        return maps.contiguous(memory_format=self._layout) if maps.ndim == 4 else maps

    def parameters(self) -> list[nn.Parameter]:
        """Those that may train."""
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def copy(self) -> "Classifier":
        holds, self._holds = self._holds, []
        copied, self._holds = computed.deep_copy(self, self.module), holds
        copied._holds = hold_zeros(copied.module)
        return copied

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        load_weights(self.module, snapshot)

    def start_from(self, other: "Classifier") -> None:
        """Load its weights, and hold its pruned zeros from now on."""
        self.restore(other.snapshot())
        for hold in self._holds:
            hold.remove()
        self._holds = hold_zeros(self.module)

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.module.state_dict().values())

    def release(self) -> nn.Module:
        """Hand the module over in the ordinary memory layout, which savers and callers expect."""
        self._set_layout(torch.contiguous_format)
        self.module.zero_grad()
        while self._holds:
            self._holds.pop().remove()
        return self.module.eval().requires_grad_(True)

    @torch.no_grad()
    def _try_once(self) -> tuple[Tensor, ModuleCalls, Trace]:
        """The module's own output for the example, one row per image, and what it called."""
        calls: ModuleCalls = []
        try:
            with ExitStack() as stack:
                for module in self.module.modules():
                    stack.enter_context(module.register_forward_pre_hook(lambda *call: calls.append(call)))
                trace = stack.enter_context(Trace())
                output = _output_of(self.module(self.example))
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise InputError(
                f"The model cannot run on an input of shape {tuple(self.example.shape[1:])}: "
                f"{first_line(error)}. Check the image size."
            ) from error
        if (
            output.shape[:1] != self.example.shape[:1]
            or output.shape[2:].numel() != 1
            or not output.is_floating_point()
        ):
            raise InputError(
                f"The model returns {output.dtype} of shape {tuple(output.shape)} for {len(self.example)} images, "
                "and one logit per class is needed, or a single logit for two classes."
            )
        return output.reshape(len(output), -1), calls, trace

    def _by_class(self, output: Tensor) -> Tensor:
        # Modules that squeeze lose the batch's dimension on a single image.
        logits = output.reshape(-1, self.output_count)
        if self._needs_log:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        logits = logits.masked_fill(logits.isneginf(), MASKED_LOGIT)
        return F.pad(logits, (1, 0)) if self.output_count == 1 else logits

    @torch.no_grad()
    def _find_head(self, logits: Tensor) -> None:
        fitting = [
            layer
            for layer in self.weight_layers
            if isinstance(layer, nn.Linear) and layer.out_features == self.output_count and computed.is_writable(layer)
        ]
        # Distilled DeiT and LeViT average two heads.
        for count in range(1, min(len(fitting), 2) + 1):
            head = Head(tuple(fitting[-count:]))
            self._feature_layers = head.layers
            features = self(self.example).features
            if features.shape != (len(logits), head.weight.shape[1]):
                continue
            ratios = logits / head(features)
            for scale in (1.0, ratios.flatten()[logits.abs().argmax()].item()):
                if scale > 0 and is_close(scale * head(features), logits):
                    zeroed = {self.module.get_parameter(name) for name in zeroed_in(self.module)}
                    self.head = replace(head, scale=scale, is_sparse=head.layers[-1].weight in zeroed)
                    return

    @torch.enable_grad()
    def _freeze_temperature(self, head: Head) -> None:
        """The head's scale is fixed when it is found, so a learned temperature must not train."""
        own = {parameter for layer in head.layers for parameter in layer.parameters()}
        scalars = [parameter for parameter in self.parameters() if parameter.numel() == 1 and parameter not in own]
        features = self(self.example).features
        reached = (
            torch.autograd.grad(features.sum(), scalars, allow_unused=True) if scalars and features.grad_fn else ()
        )
        for parameter, gradient in zip_longest(scalars, reached):
            parameter.requires_grad_(gradient is not None)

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


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Replace these entries of the module's state. A plain dict lacks the versions that MNASNet insists on."""
    state = module.state_dict()
    state.update(weights)
    module.load_state_dict(state)
    computed.clear_caches(module.modules())


def _convolves_one_pixel(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether a strided or wide kernel meets a map that is one pixel across."""
    if not isinstance(module, nn.Conv2d) or not args or min(args[0].shape[-2:]) > 1:
        return False
    return max(module.kernel_size) > 3 or (max(module.kernel_size) > 1 and max(module.stride) > 1)


def _last_weight_layer(calls: ModuleCalls, image_count: int) -> tuple[nn.Module, ...]:
    layers = [
        layer for layer, args in calls if isinstance(layer, WEIGHT_LAYERS) and args and len(args[0]) == image_count
    ]
    return tuple(layers[-1:])


def _pooled(layer: nn.Module, inputs: Tensor) -> Tensor:
    """One vector per image: the mean over the places or tokens that the layer is applied to."""
    if inputs.ndim <= 2:
        return inputs.reshape(-1, inputs.shape[-1])
    return inputs.flatten(2).mean(2) if isinstance(layer, nn.Conv2d) else inputs.flatten(1, -2).mean(1)


def _output_of(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returns {type(output).__name__}, not logits")
    return logits


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
