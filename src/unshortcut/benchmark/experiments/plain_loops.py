"""NegGrad, SalUn and SCRUB as they are usually written: float32, a DataLoader and a teacher run every step.

They stand in for torchunlearn, whose 0.1.0 wheel has none of the three.
"""

import copy
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from unshortcut.datasets.sources import read_listing

BATCH_SIZE = 32
RATE = 1e-5


def run(method: str, folder: Path, data: Path, name: str, steps: int, device: str) -> float:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    names, rows = model.pretrained_cfg["label_names"], read_listing(data).table.query("split == 'train'")

    def collate(items: list[tuple[str, str]]) -> tuple[Tensor, Tensor]:
        images = torch.stack([transform(Image.open(file).convert("RGB")) for file, _ in items])
        return images.to(device), torch.tensor([names.index(label) for _, label in items], device=device)

    def loader(forget: bool) -> DataLoader:
        chosen = rows[(rows["label"] == name) == forget]
        items = list(zip(chosen["file_name"], chosen["label"], strict=True))
        return DataLoader(items, BATCH_SIZE, shuffle=True, collate_fn=collate)  # type: ignore[arg-type]

    def endless(forget: bool) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            yield from loader(forget)

    def distance(images: Tensor, logits: Tensor) -> Tensor:
        with torch.no_grad():
            target = (teacher(images) / 4).softmax(1)
        return 16 * F.kl_div((logits / 4).log_softmax(1), target, reduction="batchmean")

    start, teacher, masks = time.perf_counter(), copy.deepcopy(model), []
    if method == "salun":
        for images, labels in loader(True):
            F.cross_entropy(model(images), labels, reduction="sum").backward()
        threshold = torch.cat([weight.grad.abs().flatten() for weight in model.parameters()]).median()
        masks = [weight.grad.abs() >= threshold for weight in model.parameters()]
    optimizer, retain = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0), endless(False)
    for images, labels in islice(endless(True), steps):
        if method == "neggrad":
            loss = -F.cross_entropy(model(images), labels)
        elif method == "salun":
            kept, truth = next(retain)
            wrong = torch.randint_like(labels, len(names))
            loss = F.cross_entropy(model(torch.cat([images, kept])), torch.cat([wrong, truth]))
        else:
            kept, truth = next(retain)
            logits = model(kept)
            loss = F.cross_entropy(logits, truth) + distance(kept, logits) - distance(images, model(images)) / 2
        optimizer.zero_grad()
        loss.backward()
        for weight, mask in zip(model.parameters(), masks, strict=False):
            weight.grad.mul_(mask)
        optimizer.step()
    loss.item()  # Waits for a GPU.
    return time.perf_counter() - start
