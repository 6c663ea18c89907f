"""Everything that a method is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from unshortcut.caveats import Notes
from unshortcut.datasets.cues import Cue
from unshortcut.datasets.images import Images
from unshortcut.engine import ranks
from unshortcut.engine.checkpoints import Checkpoints
from unshortcut.engine.goals.accuracy import MAX_LOSS
from unshortcut.engine.goals.goal import Goal
from unshortcut.engine.network import FrozenModel, Network
from unshortcut.engine.recipe import Recipe, Trained
from unshortcut.engine.removable import RemovableHead
from unshortcut.engine.teaching import Teacher
from unshortcut.models.classifier import Classifier

JobKind = Literal["forget", "debias"]


@dataclass(frozen=True)
class Limits:
    """`--max-loss`, in points of accuracy, and `--budget`, as a share of retraining's time. None is the default."""

    max_loss: float | None = None
    budget: float | None = None

    @property
    def own_max_loss(self) -> float:
        """The limit for `strict` methods. Without the flag, the published methods keep their own limits."""
        return MAX_LOSS if self.max_loss is None else self.max_loss


@dataclass
class Job:
    """A method changes `model` in place. It is a private copy."""

    kind: JobKind
    model: Classifier
    # A copy of the model as it came in, with its outputs cached.
    original: FrozenModel
    goal: Goal
    train: Images
    val: Images
    # Parts of `train`. Without biased rows to name, `to_forget` is empty.
    to_forget: Images
    retain: Images
    seed: int
    notes: Notes
    # Trains the architecture anew without the rows to forget, given changes to its recipe and the share of its steps.
    retrain: Callable[[dict[str, Any], float], Trained]
    # Every train and val row that stays, in an order that depends on their content alone.
    kept: Images
    # The outputs to forget now, and those together with the ones forgotten earlier.
    classes: list[int] = field(default_factory=list)
    forgotten: list[int] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    cues: list[Cue] = field(default_factory=list)
    # The model with the weights that it was fine-tuned from, if they are known. It may take a download.
    base: Callable[[], Classifier | None] = lambda: None
    # For `debias`: the same, with its outputs cached.
    frozen_base: Callable[[], FrozenModel | None] = lambda: None
    # For `debias --unlabelled`.
    teacher: Teacher | None = None
    # The names of the parameters that the base lacks.
    new_parameters: Callable[[], list[str]] = list
    # How the model was trained, as far as is known.
    recipe: Recipe = field(default_factory=Recipe)
    # The tensors that its training left as the base's. None where no record tells.
    frozen: list[str] | None = None
    # How many of the rows that trained the model DATA lacks. None where no record tells.
    lacking_rows: int | None = None
    # Of a model from `train --removable`, with the row of DATA that holds each of its images, or -1.
    removable_head: RemovableHead | None = None
    head_rows: Tensor | None = None
    limits: Limits = Limits()
    checkpoints: Checkpoints | None = None

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.seed)
        self._start = self.original.model.module.state_dict()
        self._networks: dict[float, Network] = {}

    @property
    def remaining(self) -> Tensor:
        """The outputs that stay."""
        return torch.tensor([index for index in range(self.model.class_count) if index not in self.forgotten])

    def network(self, share: float = 1.0) -> Network:
        """The last `share` of the layers. Its cache of the earlier layers lasts until `reset`."""
        if share not in self._networks:
            self._networks[share] = Network(self.model, share)
        return self._networks[share]

    def batches(self, images: Images, size: int) -> Iterator[Images]:
        return images.batches(size, self.generator, ranks.share)

    def reset(self) -> None:
        """Back to the original weights and to the start of the random sequence."""
        self.model.restore(self._start)
        self._networks.clear()
        self.generator.manual_seed(self.seed)

    def changed_share(self) -> float:
        """The share of the layers, the head aside, from the first that differs from the original's to the output."""
        state, head = self.model.module.state_dict(), self.model.head.layers if self.model.head else ()
        changed = [f".{name}" for name, was in self._start.items() if not torch.equal(was, state.get(name, was))]
        paths = {layer: f".{name}." for name, layer in self.model.module.named_modules()}
        body = [paths.get(layer, "?") for layer in self.model.weight_layers if layer not in head]
        moved = [place for place, path in enumerate(body) if any(name.startswith(path) for name in changed)]
        return 1 - moved[0] / len(body) if moved else 0.0

    def changed_only_head(self) -> bool:
        """Whether `predict_by_head` gives the model's logits."""
        if not self.model.head or type(self.model.module) is not type(self.original.model.module):
            return False
        state = self.model.module.state_dict(keep_vars=True)
        head = {id(each) for layer in self.model.head.layers for each in layer.parameters()}
        return state.keys() == self._start.keys() and all(
            id(each) in head or torch.equal(each, self._start[name]) for name, each in state.items()
        )

    def mask_forgotten(self, logits: Tensor) -> Tensor:
        """The logits, with the forgotten classes masked out."""
        return logits.index_fill(1, torch.tensor(self.forgotten, dtype=torch.long, device=logits.device), -1e10)

    def predict_by_head(self, images: Images) -> Tensor:
        """The logits when only the head has changed, from the original's cached features."""
        features = self.original.outputs(images).features
        with torch.no_grad():
            return self.model.linear_head(features) if len(images) else features
