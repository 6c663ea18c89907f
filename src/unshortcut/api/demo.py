from contextlib import chdir
from pathlib import Path
from typing import Any

import torch

from unshortcut.api.audit import audit
from unshortcut.api.forget import forget
from unshortcut.api.train import train
from unshortcut.datasets.fashion import write_fashion
from unshortcut.models.hardware import choose_device
from unshortcut.models.loading import PathLike
from unshortcut.outputs import OutputFolder
from unshortcut.progress import log

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "shirt")
FORGOTTEN = "coat"
RECIPE: dict[str, Any] = {"arch": "test_resnet", "size": 48, "epochs": 12, "lr": 3e-3, "pretrained": False}


def demo(
    out: PathLike = "unshortcut-demo",
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train on colour-biased Fashion-MNIST, forget a class, retrain a reference, and return the audit."""
    output = OutputFolder(out, overwrite)
    common: dict[str, Any] = {"seed": seed, "device": choose_device(device)}
    # Relative paths keep the report's commands valid inside the output folder.
    with output.writing() as folder, chdir(folder):
        data = write_fashion(Path("data"), CLASSES, seed=seed)
        log.info("1/4 Training a small network on clothes whose colour gives the class away.")
        train(data, out="original", **RECIPE, **common)
        log.info("2/4 Forgetting the class %r.", FORGOTTEN)
        forget("original", data, FORGOTTEN, out="forgotten", **common)
        log.info("3/4 Retraining without it, as the reference.")
        train(data, out="retrained", like="original", without=FORGOTTEN, **common)
        log.info("4/4 Auditing.")
        references: dict[str, Any] = {"original": "original", "retrained": "retrained"}
        result = audit("forgotten", data, FORGOTTEN, attributes="colour", out="audit", **references, **common)
        for file in Path("audit").iterdir():
            file.rename(file.name)
        Path("audit").rmdir()
    return result
