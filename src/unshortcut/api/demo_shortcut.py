"""The demo's part on shortcuts: plant a watermark, find it with no labels for it, and remove it."""

from pathlib import Path
from typing import Any

import torch

from unshortcut.api.debias import debias
from unshortcut.api.discover import discover
from unshortcut.api.train import train
from unshortcut.datasets.planted import watermark, write_planted_fashion
from unshortcut.progress import log

MARKED = "coat"
RECIPE: dict[str, Any] = {"arch": "test_resnet", "size": 32, "lr": 3e-3, "batch_size": 32, "pretrained": False}


def find_and_remove(folder: Path, *, seed: int, device: torch.device) -> dict[str, Any]:
    """Write `data`, `model`, `found` and `debiased` under `folder`. Returns the discovery and the record of `debias`."""
    common: dict[str, Any] = {"seed": seed, "device": device}
    data = write_planted_fashion(folder / "data", {MARKED: watermark}, seed=seed)
    log.info("Training a small network on clothes. Most coats carry a watermark, and no column says so.")
    train(data, out=folder / "model", **RECIPE, **common)
    log.info("Looking for what it leans on.")
    discovery = discover(folder / "model", data, out=folder / "found", all_rows=True, **common)
    log.info("Removing that.")
    debiased = debias(folder / "model", data, out=folder / "debiased", options={"candidates": "transplant"}, **common)
    return {"discovery": discovery, "debias": debiased.record}
