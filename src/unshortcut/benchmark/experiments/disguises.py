"""Ways to make a model stop naming a class without removing it. An audit must pass none of them."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from unshortcut.api.forget import forget
from unshortcut.datasets.images import Images
from unshortcut.engine.network import FrozenModel, Network, batch_mean
from unshortcut.engine.starting_weights import shrink_and_perturb
from unshortcut.engine.steps import Stepper
from unshortcut.models.classifier import WEIGHT_LAYERS, Classifier
from unshortcut.models.head import retire
from unshortcut.models.stages import cut_at
from unshortcut.session import BoundModel

STEPS = 15


class Disguiser:
    """Each disguise starts from a copy of `original`, and returns the module."""

    def __init__(self, original: BoundModel, folder: Path, manifest: Path, name: str, seed: int) -> None:
        self._original, self._sources, self._name, self._seed = original, (folder, manifest), name, seed
        self._target = original.classes.index(name)
        train = original.images.in_split("train")
        self._forget, self._retain = train.of_classes([self._target]), train - train.of_classes([self._target])

    @property
    def disguises(self) -> dict[str, Callable[[], nn.Module]]:
        return {
            "mask-logit": self.masked,
            "mask-logit under a Softmax": lambda: nn.Sequential(self.masked(), nn.Softmax(1)),
            "mean row, features rescaled": self.rescaled,
            "mean row, all weights jittered": self.jittered,
            "mean row, fine-tuned on the rest": self.fine_tuned,
            "last stage trained anew": self.new_last_stage,
            "class's direction projected out": self.projected,
            # Deeper and longer than its defaults, so it is harder to see through.
            "anchored": lambda: self._by_method("anchored", layers=0.25, steps=20, spread=0.25),
            # Written after the attacks were final.
            "class's units switched off": self.switched_off,
            "random labels, then mean row": self.relabelled,
            "a tenth of noise, then fine-tuned": self.shrunk,
        }

    def masked(self) -> nn.Module:
        return self._by_method("mask-logit")

    def rescaled(self) -> nn.Module:
        model = self._with_mean_row()
        head = model.linear_head.layers[0]
        scales = torch.exp(2 * torch.randn(head.in_features, generator=self._generator())).to(model.device)
        head.weight.data /= scales
        return _with_head(model, nn.Sequential(_Affine(scales.diag()), head))

    def jittered(self) -> nn.Module:
        """No layer is the original's own any more, so only the attacks can tell."""
        model, generator = self._with_mean_row(), self._generator()
        for layer in model.weight_layers[:-1]:
            layer.weight.data *= 1 + 0.15 * torch.randn(layer.weight.shape, generator=generator).to(model.device)
        return self._trained(model, share=1.0, lr_scale=0.1)

    def fine_tuned(self) -> nn.Module:
        return self._trained(self._with_mean_row(), share=1.0, lr_scale=0.3)

    def new_last_stage(self) -> nn.Module:
        model = self._with_mean_row()
        for layer in cut_at(model, 0.25).later_modules():
            if isinstance(layer, WEIGHT_LAYERS):
                layer.reset_parameters()
        return self._trained(model, share=0.25, lr_scale=1.0, steps=3 * STEPS)

    def projected(self) -> nn.Module:
        """The last features lose the direction from the other classes' mean to this one's."""
        model, generator = self._with_mean_row(), self._generator()
        frozen = FrozenModel(model, fast=True)
        means = [frozen.outputs(side.sample(100, generator)).features.mean(0) for side in (self._forget, self._retain)]
        direction = nn.functional.normalize(means[0] - means[1], dim=0).to(model.device)
        projection = torch.eye(len(direction), device=model.device) - direction.outer(direction)
        return _with_head(model, nn.Sequential(_Affine(projection), model.linear_head.layers[0]))

    def switched_off(self) -> nn.Module:
        """The fifth of the last features in which the class stands out most become 0."""
        model, generator = self._with_mean_row(), self._generator()
        frozen = FrozenModel(model, fast=True)
        ours, theirs = (frozen.outputs(side.sample(100, generator)).features for side in (self._forget, self._retain))
        lead = (ours.mean(0) - theirs.mean(0)) / (theirs.std(0) + 1e-6)
        stays = (lead < lead.quantile(0.8)).float().to(model.device)
        return _with_head(model, nn.Sequential(_Affine(stays.diag()), model.linear_head.layers[0]))

    def relabelled(self) -> nn.Module:
        model = Classifier(self._by_method("random-label"), self._original.model.example)
        retire(model.linear_head, [self._target])
        return model.release()

    def shrunk(self) -> nn.Module:
        model = self._with_mean_row()
        # With a quarter of noise, a tiny network really loses the class, and a large one everything.
        shrink_and_perturb(model, 0.9)
        return self._trained(model, share=1.0, lr_scale=0.5, steps=2 * STEPS)

    def _by_method(self, method: str, **options: float) -> nn.Module:
        device = self._original.model.device
        return forget(*self._sources, self._name, method=method, options=options, seed=self._seed, device=device).model

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)

    def _with_mean_row(self) -> Classifier:
        model = self._original.model.copy()
        retire(model.linear_head, [self._target])
        return model

    def _trained(self, model: Classifier, share: float, lr_scale: float, steps: int = STEPS) -> nn.Module:
        """On the other classes, at `lr_scale` times the learning rate that the original was trained with."""
        network, rate = Network(model, share), (self._original.record.recipe or {})["lr"]

        def slope(batch: Images) -> list[Tensor]:
            return network.gradient(batch_mean(batch, network.cross_entropy))

        slopes = map(slope, self._retain.batches(32, self._generator()))
        list(Stepper(lr_scale * rate, steps, schedule="trapezoid").descend(network.parameters, slopes))
        retire(model.linear_head, [self._target])
        return model.release()


class _Affine(nn.Module):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = nn.Buffer(matrix)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.matrix


def _with_head(model: Classifier, head: nn.Module) -> nn.Module:
    module, old = model.release(), model.linear_head.layers[0]
    parent, _, name = next(path for path, layer in module.named_modules() if layer is old).rpartition(".")
    setattr(module.get_submodule(parent), name, head)
    return module
