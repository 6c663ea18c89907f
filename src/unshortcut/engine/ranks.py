"""Running under `torchrun`. Every rank draws the same batch and works on its own share of it."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unshortcut.datasets.images import Images


def join(device: torch.device) -> torch.device:
    """Join the process group that torchrun describes, if any, and return this rank's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        _joined.append(True)
        atexit.register(dist.destroy_process_group)
    return device


# A group that the caller made is theirs: its other ranks may not be calling us.
_joined: list[bool] = []


def count() -> int:
    return dist.get_world_size() if _joined else 1


def is_rank_zero() -> bool:
    return not _joined or dist.get_rank() == 0


def wait_for_all() -> None:
    if _joined:
        dist.barrier()


def from_rank_zero(value: Any) -> Any:
    values = [value]
    if _joined:
        dist.broadcast_object_list(values)
    return values[0]


def share(images: Images) -> Images:
    if not _joined:
        return images
    return images[torch.arange(len(images)).tensor_split(count())[dist.get_rank()]]


def add_up(tensors: list[Tensor]) -> list[Tensor]:
    """Sum each tensor over the ranks."""
    if not _joined:
        return tensors
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def join_shares(parts: list[Tensor]) -> list[Tensor]:
    """Every rank's results for its share, in the order of the images."""
    if not _joined:
        return parts
    gathered: list[Any] = [None] * count()
    dist.all_gather_object(gathered, [part.cpu() for part in parts])
    return [part for of_rank in gathered for part in of_rank]


class SharedBatchStatistics(TorchFunctionMode):
    """Makes train-mode BatchNorm use the whole batch across ranks. SyncBatchNorm does so on GPUs only."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (_shared_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return add_up([tensor])[0]

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return add_up([gradient])[0]


def _shared_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    values = input.float().transpose(1, -1)
    rows = values.reshape(-1, values.shape[-1])
    size = add_up([rows.new_tensor(len(rows))])[0]
    mean = _SumOverRanks.apply(rows.sum(0)) / size
    variance = _SumOverRanks.apply((rows - mean).square().sum(0)) / size
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * size / (size - 1), momentum)
    values = (values - mean) * (variance + eps).rsqrt()
    values = values * (1 if weight is None else weight) + (0 if bias is None else bias)
    return values.transpose(1, -1).to(input.dtype)
