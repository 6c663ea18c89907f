"""A second device for machines without one. It holds CPU values, keeps a GPU's rules, and counts what would wait."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
DEVICE = torch.device("meta")
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
READING = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise RuntimeError("Use it inside PretendGpu.")

    def __repr__(self):
        return f"Remote({self.shape})"

    def tolist(self):
        return self.cpu().tolist()


class PretendGpu(TorchDispatchMode):
    """`waits` counts reads and blocking copies. `ops` lists each operation with whether it ran on the device."""

    def __init__(self):
        super().__init__()
        self.waits, self.ops = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_remote = any(isinstance(each, Remote) for each in tensors)
        local = [each for each in tensors if not isinstance(each, Remote) and each.ndim]
        if op in INDEXING and isinstance(args[0], Remote):
            indices = [each for each in args[1] if each is not None]
            self.waits += any(not isinstance(each, Remote) or each.dtype == torch.bool for each in indices)
            local = [each for each in local if all(each is not index for index in indices)]
        if is_remote and (local or kwargs.get("generator")) and op is not aten.copy_.default:
            raise RuntimeError(f"{op} mixes devices.")
        goes_there = is_remote if kwargs.get("device") is None else kwargs["device"] == DEVICE
        is_blocking = op is aten._to_copy.default and goes_there != is_remote and not kwargs.get("non_blocking")
        self.waits += is_blocking or (is_remote and op in READING)
        self.ops.append((op, is_remote))
        if kwargs.get("device") == DEVICE:
            kwargs["device"] = torch.device("cpu")
        held_args, held_kwargs = tree_map(lambda each: getattr(each, "held", each), (args, kwargs))
        result = op(*held_args, **held_kwargs)
        if args and isinstance(result, torch.Tensor) and result is held_args[0] and op is not aten._to_copy.default:
            return args[0]
        return tree_map(lambda each: Remote(each) if goes_there and isinstance(each, torch.Tensor) else each, result)
