"""Choosing the device and the number format by what the hardware has."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unshortcut.errors import InputError
from unshortcut.models.torch_flags import exact_flags


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.")
    if device.type != "cpu" and (device.index or 0) >= getattr(torch, device.type).device_count():
        raise InputError(f"There is no device {name} on this machine. Use --device cpu.")
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native here. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, turn gradients on and keep float32 exact, then give the caller their own settings back."""
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, but got {seed}.")
    with ExitStack() as stack:
        on_cpu = device.type == "cpu"
        stack.enter_context(torch.random.fork_rng([] if on_cpu else [device], device_type=device.type))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # An autocast block inside this one, as in a user's trainer, never clears its cache of the weights.
        stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        stack.enter_context(exact_flags(device))
        if device.type == "mps":
            stack.enter_context(WithoutFloat64(device.type))
        seed_torch(seed, device)
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` also queues a call, with a stack trace, for each kind of accelerator that is not in use."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


class WithoutFloat64(TorchFunctionMode):
    """Gives float32 wherever float64 is asked of a device that lacks it. Work on the CPU keeps float64."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._type = device_type

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.double and args[0].device.type == self._type:
            return args[0].float()
        given = [*args, *kwargs.values()]
        # The last device named is where the result goes: `to` names it after the tensor.
        places = [each.device if isinstance(each, Tensor) else each for each in given]
        types = [str(each).partition(":")[0] for each in places if isinstance(each, torch.device | str)]
        if types[-1:] == [self._type]:
            args, kwargs = [_narrowed(each) for each in args], {key: _narrowed(each) for key, each in kwargs.items()}
        return function(*args, **kwargs)


def _narrowed(value: Any) -> Any:
    if value is torch.float64:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value
