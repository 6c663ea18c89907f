"""Our training loop against the loop of timm's train.py, on one network, with AdamW and a crop and flip in both."""

from dataclasses import replace
from statistics import median

import timm
import timm.optim
import torch
import torch.nn.functional as F

from unshortcut.benchmark.experiments.timing import Clock
from unshortcut.benchmark.experiments.timm_training import timm_loader
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.datasets.labels import ClassNames
from unshortcut.datasets.listing import Listing
from unshortcut.engine.recipe import Stage
from unshortcut.engine.training import Learner
from unshortcut.models.classifier import Classifier
from unshortcut.preprocessing import Preprocessing

ROUNDS, BATCH_SIZE, RATE = 3, 32, 1e-3


def compare(listing: Listing, arch: str, size: int, steps: int, device: torch.device) -> dict[str, float]:
    """Medians over rounds in which the two take turns. Both read each image from its file, as in a first epoch."""
    steps = max(1, min(steps, len(listing.table) // BATCH_SIZE))
    listing = replace(listing, table=listing.table.sample(steps * BATCH_SIZE, replace=True, random_state=0))
    rounds = [(_ours(listing, arch, size, steps, device), _timms(listing, arch, size, device)) for _ in range(ROUNDS)]
    return {
        "speed": median(theirs.seconds / ours.seconds for ours, theirs in rounds),
        "speed_cpu": median(theirs.cpu_seconds / ours.cpu_seconds for ours, theirs in rounds),
    }


def _ours(listing: Listing, arch: str, size: int, steps: int, device: torch.device) -> Clock:
    classes = ClassNames(listing.label_names())
    images = Images.bind(Decoder(listing, Preprocessing((3, size, size)), device), classes)
    module = timm.create_model(arch, num_classes=len(classes))
    learner = Learner(Classifier(module, torch.randn(2, 3, size, size, device=device)), images, 0)
    with Clock() as clock:
        learner.run(Stage(steps=steps, lr=RATE, batch_size=BATCH_SIZE, augment=True, mirror=True))
    return clock


def _timms(listing: Listing, arch: str, size: int, device: torch.device) -> Clock:
    model = timm.create_model(arch, num_classes=len(listing.label_names())).to(device).train()
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", RATE)
    indices = listing.table["label"].factorize()[0].tolist()
    loader = timm_loader(listing, indices, (3, size, size), BATCH_SIZE, device, color_jitter=None)
    with Clock() as clock:
        for inputs, labels in loader:
            # As with --amp, which is how the script is run on a GPU.
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for a GPU.
    return clock
