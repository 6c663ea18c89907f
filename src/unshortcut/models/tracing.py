"""What a module does, seen from the torch functions that it calls, whatever its classes are named."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SQUASHES = {"softmax", "log_softmax", "sigmoid", "sigmoid_", "expit", "log_sigmoid"}
_FUSED_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "einsum"}


class Call(NamedTuple):
    name: str
    # What went into a squashing function, or came out of a linear layer.
    scores: Tensor


class Trace(TorchFunctionMode):
    """Keeps the last `depth` calls to the `watched` functions."""

    def __init__(self, watched: Collection[str] = (*_SQUASHES, "linear"), depth: int | None = None) -> None:
        super().__init__()
        self._watched = watched
        self.calls: deque[Call] = deque(maxlen=depth)
        self.names: set[str] = set()

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").removeprefix("special_"), kwargs or {}
        self.names.add(name)
        if name in self._watched and name != "linear":
            scores = args[0] if args else kwargs["input"]
            self.calls.append(Call(name, scores.clone() if name.endswith("_") else scores))
        result = function(*args, **kwargs)
        if name in self._watched and name == "linear":
            self.calls.append(Call(name, result))
        return result

    @property
    def attends(self) -> bool:
        """Whether the module ran attention, fused or written out as a softmax between products."""
        weighs_tokens = any(call.name == "softmax" and call.scores.ndim >= 3 for call in self.calls)
        return bool(self.names & _FUSED_ATTENTION or (weighs_tokens and self.names & _PRODUCTS))


@dataclass(frozen=True)
class Squash:
    """Where the logits are in a module that returns probabilities or their logarithms.

    They are read on the way in: a probability that has underflowed to 0 cannot give them back.
    """

    function: str
    # 1 for the module's last call to `function`.
    from_end: int
    # Sigmoids, which score each output by itself.
    is_independent: bool

    def trace(self) -> Trace:
        return Trace((self.function,), self.from_end)

    def logits(self, trace: Trace, output: Tensor) -> Tensor:
        # Some modules squash in eval mode only.
        was_squashed = len(trace.calls) == self.from_end and trace.calls[0].scores.numel() == output.numel()
        return trace.calls[0].scores.reshape(output.shape) if was_squashed else output


def find_squash(calls: Sequence[Call], output: Tensor) -> Squash | None:
    """The call whose scores `output`, of shape (images, outputs), is the softmax or the sigmoid of."""
    # A linear layer's result stands in where the softmax is written out by hand.
    for position in sorted(range(len(calls)), key=lambda each: (calls[each].name == "linear", -each)):
        name, scores = calls[position]
        if scores.numel() != output.numel() or torch.equal(scores := scores.reshape(output.shape), output):
            continue
        for is_independent in (False, True) if name == "linear" else ("softmax" not in name,):
            chances = scores.sigmoid() if is_independent else scores.softmax(1)
            forms = (output, output.exp(), output / 100) if is_independent or output.shape[1] > 1 else ()
            if any(torch.allclose(form, chances, rtol=0, atol=1e-4) for form in forms):
                inner = find_squash(calls[:position], scores) if name != "linear" else None
                name, first = (inner.function, inner.from_end) if inner else (name, 0)
                later = sum(call.name == name for call in calls[position:])
                return Squash(name, first + later, inner.is_independent if inner else is_independent)
    return None


def sums_to_one(output: Tensor) -> bool:
    """Probabilities that no one softmax made, such as an ensemble's mean."""
    return output.shape[1] > 1 and bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-4).all())
