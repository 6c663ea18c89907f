from dataclasses import dataclass

from torch import nn

from unshortcut.algorithms.general.gradient_ascent import opposed_losses
from unshortcut.algorithms.registry import method
from unshortcut.caveats import caveat
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job
from unshortcut.engine.network import Network
from unshortcut.engine.search import StepOptions, tune
from unshortcut.errors import InputError, require_extra
from unshortcut.models.computed import is_computed
from unshortcut.options import bounded

EVERY_LAYER = caveat("lora-on-every-layer")


@dataclass(frozen=True)
class LoraOptions(StepOptions):
    rank: int = bounded(8, least=1)
    beta: float = bounded(0.1)


@method("lora", "forget", "debias", needs=("retain", "biased-rows"), images=True)
def lora(job: Job, options: LoraOptions) -> Outcome:
    """Unlearn in low-rank adapters, which are merged at the end (Aylapuram et al., 2025)."""
    require_extra("peft", "lora", "The method lora")
    import peft

    network = Network(job.model, options.layers)
    if options.layers < 1 and not _adaptable_layers(job, network):
        job.notes.add(EVERY_LAYER, "The last layers hold nothing that LoRA can adapt, so it was tried on all layers.")
        network = Network(job.model)
    targets = _adaptable_layers(job, network)
    if not targets:
        raise InputError("The method lora needs a linear or convolutional layer besides the head.")
    config = peft.LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=targets)
    # peft changes the module in place, so the network runs through the adapters.
    adapted = peft.LoraModel(job.model.module, config, "default")
    adapted.eval()
    network.parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    outcome = tune(
        job,
        network,
        lambda: opposed_losses(job, network, options.batch_size, 1.0, options.beta),
        options,
        repairs=True,
        rate_scale=10,
    )
    adapted.merge_and_unload().requires_grad_(True)
    return outcome


def _adaptable_layers(job: Job, network: Network) -> list[str]:
    """Plain layers after the cut. peft cannot merge into grouped convolutions or computed or rescaled weights."""
    later = set(network.cut.later_modules()) - set(job.model.head.layers if job.model.head else ())
    return [
        name
        for name, layer in job.model.module.named_modules()
        if layer in later and layer is not network.cut.block and type(layer) in (nn.Linear, nn.Conv2d)
        if getattr(layer, "groups", 1) == 1 and not is_computed(layer)
    ]
