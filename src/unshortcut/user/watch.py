"""What goes through torch while a trainer runs, however it was read: weights, inputs and targets."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from unshortcut.models import computed
from unshortcut.models.classifier import Classifier
from unshortcut.user.lineage import Matrices

_SIDE, _MAX_TARGETS = 8, 64


class Watch(TorchFunctionMode):
    """For a control run. It must not break the user's code, so it passes over whatever it cannot read or copy."""

    def __init__(self, like: Classifier, sought: Tensor) -> None:
        """`sought` are the sketches of the images to look out for."""
        super().__init__()
        self._shape, self._outputs, self._sought = like.example.shape[1:], like.class_count, sought
        # For each of them, the distance of the nearest input.
        self.distances = torch.full((len(sought),), torch.inf)
        # The weights of every network when it first ran, and of those that had run by the first gradient.
        self.met = Matrices()
        self.starts: Matrices | None = None
        # Copies of the latter, a teacher too.
        self.networks: list[nn.Module] = []
        # The last constants with a value for each class that were used before that gradient.
        self.targets: deque[Tensor] = deque(maxlen=_MAX_TARGETS)
        self._roots: list[nn.Module] = []
        self._known: set[nn.Module] = set()
        self._hooks = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Compiled code calls no hooks.
        eager = torch.compiler.set_stance("force_eager")
        with eager, self._hooks, register_module_forward_pre_hook(self._on_call), self:
            yield
        self._roots, self._known = [], set()

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for each in (*args, *kwargs.values()) if self.starts is None else ():
            if type(each) is Tensor and each.ndim == 2 and each.shape[1] == self._outputs:
                with suppress(Exception):
                    if each.is_floating_point() and not each.requires_grad:
                        self.targets.append(each[:_MAX_TARGETS].to("cpu", torch.float32, copy=True))
        return function(*args, **kwargs)

    def _on_call(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        # Transforms and losses are modules too.
        if next(module.parameters(), None) is None:
            return
        with suppress(Exception):
            self._note_weights(module)
        with suppress(Exception), torch.autocast("cpu", enabled=False):
            self._note_inputs(arguments[0])

    def _note_weights(self, module: nn.Module) -> None:
        if module not in self._known:
            self._roots.append(module)
            self._known.update(module.modules())
            self.met += Matrices.of(module.parameters())
        if self.starts is None and torch.is_grad_enabled():
            for parameter in (each for each in module.parameters(recurse=False) if each.requires_grad):
                self._hooks.enter_context(parameter.register_hook(self._on_gradient))

    def _note_inputs(self, inputs: Tensor) -> None:
        if inputs.shape[1:] == (self._shape.numel(),):
            inputs = inputs.reshape(-1, *self._shape)
        is_picture = inputs.ndim == len(self._shape) + 1 == 4 and inputs.shape[1] == self._shape[0]
        if is_picture or inputs.shape[1:] == self._shape:
            self.distances = self.distances.fmin(distances(self._sought, sketch(inputs)).amin(1))

    def _on_gradient(self, _: Tensor) -> None:
        if self.starts is None:
            self.starts = Matrices.of(each for root in self._roots for each in root.parameters())
            for root in self._roots:
                with suppress(Exception):
                    self.networks.append(computed.deep_copy(root, root))


@contextmanager
def first_weights(found: Matrices) -> Iterator[None]:
    """Adds the weights of the first network that runs. It changes no bit of a real run, compiled or not."""

    def note(module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and next(module.parameters(), None) is not None:
            hook.remove()
            with suppress(Exception):
                found.extend(Matrices.of(module.parameters()))

    with register_module_forward_pre_hook(note) as hook:
        yield


def sketch(inputs: Tensor) -> Tensor:
    """One vector for each input. That of a picture depends little on its size and on how it was normalised."""
    inputs = inputs.detach().float()
    if inputs.ndim == 4:
        inputs = F.adaptive_avg_pool2d(inputs.cpu() if inputs.is_mps else inputs, _SIDE).flatten(2)
        inputs = F.normalize((inputs - inputs.mean(2, keepdim=True)).flatten(1), eps=1e-3)
    return inputs.reshape(len(inputs), -1).cpu()


def distances(these: Tensor, those: Tensor) -> Tensor:
    # The quicker formula gives equal vectors a distance above zero.
    return torch.cdist(these, those, compute_mode="donot_use_mm_for_euclid_dist")
