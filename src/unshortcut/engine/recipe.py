"""How a model is trained: the settings that a record stores, and the plan of stages that they come to."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from torch.nn.modules.batchnorm import _BatchNorm

from unshortcut.datasets.images import Images
from unshortcut.engine.augmentation import survives_mirroring
from unshortcut.engine.removable import RemovableHead
from unshortcut.engine.steps import Schedule
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.options import bounded

# Version 2 added `Stage.stops_after`.
PLAN_VERSION = 2
RATE_FROM_SCRATCH = 1e-3
# Adam's update is about the learning rate, and pretrained weights vary 15-fold in scale. So these learning rates are
# relative to the weights' RMS, at this batch size. Networks with BatchNorm tolerate larger ones.
RATE_WITH_BATCH_NORM, RATE_WITHOUT, USUAL_BATCH = 0.006, 0.003, 64
DEPTH_DECAY_WITHOUT_BATCH_NORM = 0.1
# The head that training starts from is fitted on at most this many images, or this many a class.
HEAD_IMAGES, HEAD_IMAGES_PER_CLASS = 20_000, 50


@dataclass(frozen=True)
class Stage:
    """One step of a plan: fit the head on `head_images`, then take `steps` steps of AdamW on the last `layers`."""

    head_images: int = 0
    steps: int = 0
    layers: float = 1.0
    lr: float = 0.0
    batch_size: int = 0
    weight_decay: float = 0.0
    schedule: Schedule = "cosine"
    warmup: int = 0
    depth_decay: float = 1.0
    # Randomly initialised parameters in a pretrained model. Their learning rate is at least RATE_FROM_SCRATCH.
    from_noise: list[str] = field(default_factory=list)
    augment: bool = False
    mirror: bool = False
    # BatchNorm layers first move to this data's statistics without changing what they compute.
    adopts_statistics: bool = False
    # The schedule was left after this many of its steps.
    stops_after: int | None = None
    # Only plans of version 1 have these two. BatchNorm layers normalise by their stored statistics, not by the batch.
    keeps_statistics: bool = False
    # The rows that were held out to check the earlier stages are learned now.
    adds_held_out: bool = False


@dataclass(frozen=True)
class Plan:
    """Every choice that went into some weights. With the base, the rows and the seed, it gives them again."""

    start: Literal["base", "noise"]
    stages: list[Stage] = field(default_factory=list)
    # The tensors that stay the base's.
    frozen: list[str] = field(default_factory=list)
    # True if the seed draws the rows that are held out, or else their positions.
    holds_out: bool | list[int] = False
    temperature: float = 1.0
    # For a removable model, the seed that drew its backbone. Its stages train on the core rows.
    backbone_seed: int | None = None

    @property
    def described(self) -> dict[str, Any]:
        return {"version": PLAN_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> Self:
        values = dict(described)
        if values.pop("version", None) not in range(1, PLAN_VERSION + 1):
            raise InputError("The record's plan is of a later format. Upgrade unshortcut.")
        try:
            stages = [Stage(**stage) for stage in values.pop("stages")]
            return cls(**values, stages=stages)
        except (KeyError, TypeError) as error:
            raise InputError(f"The record's plan is damaged ({error}). Copy the model's folder again.") from error


@dataclass(frozen=True)
class Recipe:
    """A fitted head, then AdamW with a warm-up and a cosine schedule. `settled` fills in what is None."""

    epochs: int = bounded(10, least=1)
    lr: float | None = bounded(None)
    batch_size: int = bounded(64, least=2)
    weight_decay: float = bounded(1e-3)
    pretrained: bool = True
    augment: bool | None = None
    mirror: bool | None = None
    # As a share of the steps.
    warmup: float = bounded(0.05, most=0.5)
    # Layer-wise decay: the first layer's learning rate, as a share of the last one's.
    depth_decay: float | None = bounded(None, above=0, most=1)
    # Applies to a pretrained model.
    fit_head: bool = True

    @property
    def start(self) -> Literal["base", "noise"]:
        return "base" if self.pretrained else "noise"

    def settled(self, start: Classifier, train: Images) -> "Recipe":
        """With the defaults filled in for these initial weights and these images."""
        is_robust = any(isinstance(module, _BatchNorm) for module in start.calls) and not start.is_transformer
        share = (RATE_WITH_BATCH_NORM if is_robust else RATE_WITHOUT) * math.sqrt(self.batch_size / USUAL_BATCH)
        rate = float(f"{share * usual_weight(start):.2g}") if self.pretrained else RATE_FROM_SCRATCH
        decay = DEPTH_DECAY_WITHOUT_BATCH_NORM if self.pretrained and not is_robust else 1.0
        # A Dataset's tensors went through its own transform, and need not be pictures.
        augment = train.decoder.gives_pictures if self.augment is None else self.augment and start.example.ndim == 4
        return replace(
            self,
            lr=rate if self.lr is None else self.lr,
            augment=augment,
            mirror=survives_mirroring(train) if augment and self.mirror is None else self.mirror,
            depth_decay=self.depth_decay or decay,
            fit_head=self.fit_head and self.pretrained,
        )

    def stages(self, count: int, class_count: int, share: float = 1.0, from_noise: Sequence[str] = ()) -> list[Stage]:
        """The stages of a complete recipe on `count` images. `share` shortens the schedule."""
        assert self.lr is not None and self.depth_decay is not None
        size = min(self.batch_size, count)
        steps = max(round(share * self.epochs * (count // size)), 1)
        training = Stage(
            steps=steps,
            lr=self.lr,
            batch_size=size,
            weight_decay=self.weight_decay,
            warmup=math.ceil(self.warmup * steps),
            depth_decay=self.depth_decay,
            from_noise=list(from_noise) if self.fit_head else [],
            augment=bool(self.augment),
            mirror=bool(self.mirror),
            adopts_statistics=self.fit_head,
        )
        head = Stage(head_images=min(count, max(HEAD_IMAGES, HEAD_IMAGES_PER_CLASS * class_count)))
        return [head, training] if self.fit_head else [training]


@dataclass(frozen=True)
class Trained:
    """A model that a recipe gave, with what its record says of that."""

    model: Classifier
    recipe: dict[str, Any]
    plan: Plan
    curves: list[dict[str, Any]] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    # In percent, if there are val rows.
    val_accuracy: float | None = None
    selected_on_val: bool = False
    removable_head: RemovableHead | None = None
    # How many rows were read for that head.
    rows_read: int | None = None


def unfitted(model: Classifier, new_parameters: Sequence[str]) -> list[str]:
    """The parameters that the base lacks and that need training from scratch: none if they are just the head."""
    head = {id(each) for layer in model.head.layers for each in layer.parameters()} if model.head else set()
    parameters = dict(model.module.named_parameters())
    return [] if all(id(parameters[name]) in head for name in new_parameters) else list(new_parameters)


def usual_weight(model: Classifier) -> float:
    """The median, over the layers below the last, of a weight's root mean square."""
    layers = model.weight_layers[:-1] or model.weight_layers
    weights = [layer.weight for layer in layers] or model.parameters()
    return statistics.median(weight.detach().square().mean().sqrt().item() for weight in weights)
