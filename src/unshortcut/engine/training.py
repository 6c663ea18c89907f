"""The training loop, for `train` and for every method that retrains.

Every random draw comes from the seed, the stage and an image's place among the images, so the weights depend on nothing
else that stands in DATA, and a run can go on from any epoch.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.groups import attribute_values, deal, pair_ids, unit_ids
from unshortcut.datasets.images import Images, Prefetched
from unshortcut.engine import ranks
from unshortcut.engine.augmentation import crop_and_flip
from unshortcut.engine.checkpoints import Checkpoints
from unshortcut.engine.network import CHUNK_SIZE, Network, batch_mean, gradient, map_images
from unshortcut.engine.recipe import RATE_FROM_SCRATCH, Plan, Stage
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.errors import InputError
from unshortcut.models.batch_norm import adopting_statistics, batch_statistics
from unshortcut.models.classifier import Classifier
from unshortcut.models.hardware import seed_torch
from unshortcut.models.stored import weights_hash
from unshortcut.numerics.linear_models import logistic
from unshortcut.progress import track

# Without val rows, this share of each class is held out, or less if that would be over this many images.
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 2000
STATISTICS_IMAGES, MIN_HEAD_IMAGES_PER_CLASS = 256, 5
# Layer-wise learning rates are binned into this many parameter groups, since each costs an optimizer call.
DEPTHS = 12

Curves = list[dict[str, Any]]
# From a batch and its logits, one loss per image.
Loss = Callable[[Images, Tensor], Tensor]
# From the epochs and steps so far, whether to stop.
Until = Callable[[int, int], bool]


class Learner:
    """Trains `model` in place, a stage at a time. The tensors named in `frozen` never change."""

    def __init__(
        self,
        model: Classifier,
        train: Images,
        seed: int,
        checkpoints: Checkpoints | None = None,
        frozen: Collection[str] = (),
        *,
        holds_out: bool | list[int] = False,
    ) -> None:
        if len(train) < max(2, ranks.count()):
            raise InputError("Training needs batches of at least 2 images, and one for each process.")
        self.model, self._seed, self._checkpoints = model, seed, checkpoints or Checkpoints()
        if holds_out is True:
            holds_out = _held_out(train, pair_ids(train), self._generator())
        self.held_out = train[holds_out or []]
        self.train = train - self.held_out if holds_out else train
        self.stages: list[Stage] = []
        # One entry per epoch, split and group, of the last stage that was given `val`.
        self.curves: Curves = []
        state = model.module.state_dict(keep_vars=True)
        self._frozen = {id(state[name]) for name in frozen if name in state}
        self._network: Network | None = None
        self._features = RowCache()

    def run(
        self,
        stage: Stage,
        loss: Loss | None = None,
        val: Images | None = None,
        columns: Sequence[str] = (),
        until: Until | None = None,
    ) -> None:
        """If the weights stop being finite, this keeps the last whole epoch's and raises `Diverged`.

        `until` is called after every epoch but the last, for early stopping.
        """
        self.stages.append(stage)
        network = self._network = self._network or Network(self.model, stage.layers)
        if len(self.stages) == 1:
            self._renew_statistics()
        if stage.head_images and self.model.head:
            self._fit_head(network, stage)
        if stage.steps:
            # This stage makes the cached activations stale.
            self._network, self._features = None, RowCache()
            with seeded(self._seed, self.model.device):
                self._descend(network, stage, loss or _cross_entropy, val, columns, until)

    def go_back(self, weights: dict[str, Tensor], stages: int) -> None:
        """Undo all but the first `stages` stages, which had given these weights."""
        if stages < len(self.stages):
            self.model.restore(weights)
            del self.stages[stages:]
            self._network, self._features = None, RowCache()

    def _generator(self, *place: int) -> torch.Generator:
        return torch.Generator().manual_seed(
            int(np.random.SeedSequence([self._seed, len(place), *place]).generate_state(1)[0])
        )

    def _norms(self, modules: Collection[nn.Module], *, with_frozen_scale: bool) -> list[nn.Module]:
        """The layers whose running statistics may move."""
        norms = [each for each in modules if isinstance(getattr(each, "running_mean", None), Tensor)]
        norms = [each for each in norms if id(each.running_mean) not in self._frozen]
        return [each for each in norms if (id(each.weight) in self._frozen) == with_frozen_scale]

    @torch.no_grad()
    def _renew_statistics(self) -> None:
        """A frozen backbone that ran in train mode has its data's statistics under the base's weights."""
        if norms := self._norms(self.model.calls, with_frozen_scale=True):
            with batch_statistics(norms, momentum=1.0):
                self.model(self.train.sample(STATISTICS_IMAGES // 2, self._generator(0)).inputs())

    @torch.no_grad()
    def _fit_head(self, network: Network, stage: Stage) -> None:
        """A random head would send noise through the base's features for the first steps (Kumar et al., 2022)."""
        images, generator = self.train + self.held_out if stage.adds_held_out else self.train, self._generator(1)
        if stage.head_images < len(images):
            each = images.sample_each(images.labels, MIN_HEAD_IMAGES_PER_CLASS, generator)
            images = each + (images - each).sample(max(stage.head_images - len(each), 0), generator)

        def read(chunk: Images) -> Tensor:
            return self._features.fetch(chunk.keys, lambda missing: network(chunk[missing]).features.cpu())

        features, head = map_images(images, read, "Fitting the head").to(self.model.device), self.model.linear_head
        head.assign(*logistic(features, images.targets, self.model.class_count, has_bias=head.has_bias))

    def _descend(
        self,
        network: Network,
        stage: Stage,
        loss: Loss,
        val: Images | None,
        columns: Sequence[str],
        until: Until | None,
    ) -> None:
        model, number, images = self.model, len(self.stages), self.train
        if stage.adds_held_out:
            images = self.held_out + images.sample(len(self.held_out), self._generator(2))
        size = min(stage.batch_size, len(images))
        if size < ranks.count():
            raise InputError("Training needs batches of at least 2 images, and one for each process.")
        if stage.adopts_statistics:
            self._adopt_statistics(network)
        parameters = [each for each in network.parameters if id(each) not in self._frozen]
        betas = (0.9, 0.999 if stage.schedule == "cosine" else 0.99)
        scales = _rate_scales(model, parameters, stage)
        stepper = Stepper(
            stage.lr,
            stage.steps,
            "adamw",
            stage.weight_decay,
            stage.schedule,
            betas,
            scales,
            stage.warmup,
            watches=False,
        )
        optimizer, per_epoch, self.curves = stepper.optimizer_for(parameters), len(images) // size, []
        saved = self._checkpoints.begin(
            images, lambda: (stage, self._seed, len(parameters), weights_hash(model.module))
        )
        if saved:
            model.restore(saved["weights"])
            self.curves = saved["curves"]
            if saved["optimizer"]:
                optimizer.load_state_dict(saved["optimizer"])
        draws, seen = torch.zeros(images.total_rows, 4), []

        def loss_of(batch: Images) -> Tensor:
            with ranks.SharedBatchStatistics() if ranks.count() > 1 else nullcontext():
                if stage.augment:
                    inputs = crop_and_flip(batch.inputs(), draws[batch.rows], stage.mirror)
                    logits = network.cut.after(network.cut.before(inputs, fast=True), fast=True).logits
                else:
                    logits = network.logits(batch)
            if val is not None:
                seen.append((batch.rows, _scores(logits.detach(), batch)))
            return loss(batch, logits)

        epochs = math.ceil((stage.stops_after or stage.steps) / per_epoch)
        bar = track(range((saved["epochs"] if saved else 0) * per_epoch, stage.steps), "Training")
        for epoch in range(epochs):
            generator, first = self._generator(number, epoch), epoch * per_epoch
            shuffled = images.sample(min(per_epoch, stage.steps - first) * size, generator)
            batches = Prefetched(shuffled.chunks(size)[:], ranks.share)
            draws[images.rows] = torch.rand(len(images), 4, generator=generator)
            if saved and epoch < saved["epochs"]:
                # Rounding depends on the batch that an activation was computed in, so the cache fills as it did then.
                if network.cut.block is not None and not stage.augment and saved["epochs"] < epochs:
                    for batch in batches:
                        network.activations(ranks.share(batch))
                continue
            # For dropout.
            seed_torch(generator.initial_seed(), model.device)
            before = model.snapshot()
            seen.clear()
            gradients = (gradient(batch_mean(batch, loss_of), parameters) for batch in batches)
            with self._training(network, stage):
                for _ in stepper.descend(parameters, gradients, None, optimizer, first):
                    next(bar)
            if not model.is_finite():
                model.restore(before)
                raise Diverged
            if val is not None:
                self.curves += _curves(network, images, seen, val, columns, epoch + 1)
            # Before the save, so that a resumed run comes to the same decision.
            if until and epoch + 1 < epochs and until(epoch + 1, first + per_epoch):
                self.stages[-1] = replace(stage, stops_after=first + per_epoch)
                break
            state = {"epochs": epoch + 1, "weights": model.module.state_dict(), "curves": self.curves}
            self._checkpoints.save(state | {"optimizer": optimizer.state_dict() if epoch + 1 < epochs else None})
        # Closes the progress bar.
        list(bar)

    @torch.no_grad()
    def _adopt_statistics(self, network: Network) -> None:
        if norms := self._norms(network.cut.later_modules(), with_frozen_scale=False):
            with adopting_statistics(norms):
                for chunk in self.train.sample(STATISTICS_IMAGES, self._generator(3)).chunks(CHUNK_SIZE):
                    network(chunk)

    @contextmanager
    def _training(self, network: Network, stage: Stage) -> Iterator[None]:
        """Layers before the cut, whose activations are cached, and those with frozen statistics stay in eval mode."""
        later = set(network.cut.later_modules() if network.cut.block else self.model.module.modules())
        self.model.module.train()
        for module in self.model.module.modules():
            mean = getattr(module, "running_mean", None)
            is_frozen = mean is not None and (stage.keeps_statistics or id(mean) in self._frozen)
            module.training &= module in later and not is_frozen
        try:
            yield
        finally:
            self.model.module.eval()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from torch's global generator as every rank and every replay does, whatever was drawn before."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed_torch(seed, device)
        yield


def follow(plan: Plan, model: Classifier, train: Images, seed: int) -> None:
    """Make every choice of `plan` again, from the weights that `model` starts with."""
    learner = Learner(model, train, seed, frozen=plan.frozen, holds_out=plan.holds_out)
    for stage in plan.stages:
        try:
            learner.run(stage)
        except Diverged:
            break
    apply_temperature(model, plan.temperature)


def apply_temperature(model: Classifier, temperature: float) -> None:
    if temperature != 1:
        head = model.linear_head
        head.assign(head.weight / temperature, head.bias / temperature)


def _cross_entropy(batch: Images, logits: Tensor) -> Tensor:
    return batch.task.loss(logits, batch.targets)


def rows_to_hold_out(train: Images, seed: int) -> bool | list[int]:
    """A plan's `holds_out`. Whole patients are listed by position, so that a replay does not need their column."""
    units = unit_ids(train, train.labels)
    return units.equal(pair_ids(train)) or _held_out(train, units, torch.Generator().manual_seed(seed))


def _held_out(train: Images, units: Tensor, generator: torch.Generator) -> list[int]:
    """Positions in `train`. A class with fewer than five images needs them all."""
    places, sizes = deal(train, train.labels, generator, units)
    held = (places < (sizes * min(HELD_OUT_SHARE, MAX_HELD_OUT / len(train))).ceil()) & (sizes >= 5)
    return held.nonzero()[:, 0].tolist()


def layer_depths(model: Classifier) -> dict[int, float]:
    """For each parameter's id, the share of the layers that run before it."""
    layers, passed = set(model.weight_layers), 0
    depths: dict[int, float] = {}
    for module in model.calls:
        # A parent comes first, and so places the parameters of children that are never called.
        depths |= {id(each): passed / max(len(layers) - 1, 1) for each in module.parameters()}
        passed += module in layers
    return {key: min(depth, 1.0) for key, depth in depths.items()}


def _rate_scales(model: Classifier, parameters: Sequence[Tensor], stage: Stage) -> list[float]:
    scales = {
        key: stage.depth_decay ** (1 - round(DEPTHS * depth) / DEPTHS) for key, depth in layer_depths(model).items()
    }
    for name, parameter in model.module.named_parameters():
        if name in stage.from_noise and stage.lr:
            scales[id(parameter)] = max(RATE_FROM_SCRATCH / stage.lr, 1)
    return [scales[id(each)] for each in parameters]


def _scores(logits: Tensor, images: Images) -> Tensor:
    """Loss, hit and a count for each image."""
    truth = images.truth if logits.is_cpu else images.targets
    loss = images.task.loss(logits, truth).nan_to_num(1e30, 1e30)
    return torch.stack([loss, images.task.correct(logits, truth).float(), torch.ones_like(loss)], dim=1)


def _curves(
    network: Network, train: Images, seen: list[tuple[Tensor, Tensor]], val: Images, columns: Sequence[str], epoch: int
) -> Curves:
    rows, scores = (torch.cat(ranks.join_shares([torch.cat(each).cpu()])) for each in zip(*seen, strict=True))
    curves = _by_group(replace(train, rows=rows), scores, columns, epoch, "train")
    return curves + (_by_group(val, _scores(network.predict(val), val), columns, epoch, "val") if len(val) else [])


def _by_group(images: Images, scores: Tensor, columns: Sequence[str], epoch: int, split: str) -> Curves:
    keys = [images.table["label"].to_numpy(), attribute_values(images, columns)]
    sums = pd.DataFrame(scores.double().numpy()).groupby(keys).sum()
    return [
        {"epoch": epoch, "split": split, "label": str(label), "attribute": str(attribute) or None}
        | {"count": int(count), "loss": float(loss / count), "accuracy": float(100 * hits / count)}
        for (label, attribute), loss, hits, count in sums.itertuples(name=None)
    ]
