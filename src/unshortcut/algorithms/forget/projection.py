from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unshortcut.algorithms.registry import method
from unshortcut.datasets.images import Images
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.engine.selection import choose, given_or, grid
from unshortcut.models import computed
from unshortcut.numerics.projections import Subspace, suppress
from unshortcut.numerics.tensors import convolution_patches
from unshortcut.options import bounded
from unshortcut.progress import track


@dataclass(frozen=True)
class ProjectionOptions:
    retain_alpha: float | None = bounded(None, above=0)
    forget_alpha: float | None = bounded(None, above=0)
    samples: int = bounded(256, least=1)
    # Input vectors kept per layer, which bounds the cost of its decomposition.
    patches: int = bounded(1024, least=1)


@method("projection", "forget", needs=("retain",))
def projection(job: Job, options: ProjectionOptions) -> Outcome:
    """Remove from each layer the input directions that only the class uses (Kodge et al., 2024)."""
    layers = [layer for layer in job.model.weight_layers if getattr(layer, "groups", 1) == 1]
    layers = list(filter(computed.is_writable, layers))
    of_class, retain = (_input_spaces(job, layers, images, options) for images in (job.to_forget, job.retain))

    @torch.no_grad()
    def project(retain_alpha: float, forget_alpha: float) -> None:
        for layer in layers:
            # Kernels in the order of `convolution_patches`, with the channel last.
            weight = computed.read(layer).movedim(1, -1)
            flat = suppress(weight.flatten(1), of_class[layer], retain[layer], forget_alpha, retain_alpha)
            computed.write(layer, flat.view(weight.shape).movedim(-1, 1))

    settings = grid(
        retain_alpha=given_or(options.retain_alpha, 10.0, 30.0, 100.0, 300.0, 1000.0),
        forget_alpha=given_or(options.forget_alpha, 3.0, 30.0, 300.0),
    )
    return choose(job, job.network().predict, settings, project)


@torch.no_grad()
def _input_spaces(
    job: Job, layers: list[nn.Linear | nn.Conv2d], images: Images, options: ProjectionOptions
) -> dict[nn.Module, Subspace]:
    chunks = images.sample_evenly(images.labels, options.samples, job.generator).chunks(CHUNK_SIZE)
    seen: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def keep(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        vectors, width = args[0], 1
        if isinstance(layer, nn.Conv2d):
            vectors = convolution_patches(vectors, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            width = 3
        places = vectors.shape[:-width]
        picks = torch.randperm(places.numel(), generator=job.generator)[: -(-options.patches // len(chunks))]
        seen[layer].append(vectors[torch.unravel_index(picks, places)].flatten(1))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(keep))
        for chunk in chunks:
            job.model(chunk.inputs())
    return {layer: Subspace.of(torch.cat(seen[layer])) for layer in track(layers, "Decomposing layers")}
