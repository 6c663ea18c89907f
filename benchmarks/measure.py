"""Timing and peak memory for the benchmarks. Each measurement gets a process of its own."""

import multiprocessing
import platform
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from unshortcut.datasets.readers import read_listing
from unshortcut.models.hardware import choose_device, has_bfloat16


def isolated(work: Callable[..., float | None], *arguments: Any, **options: Any) -> tuple[float, float]:
    """Seconds and peak MiB. `work` may return its own time, to leave its start-up out."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, arguments, options).result()


def repeated(data: str, times: int, folder: Path, except_label: str | None = None) -> str:
    """A manifest that lists the rows several times. Caches go by row, so each copy costs a full image."""
    table = read_listing(data).table
    file = folder / f"times-{times}.csv"
    pd.concat([table] + [table[table["label"] != except_label]] * (times - 1)).to_csv(file, index=False)
    return str(file)


def hardware() -> str:
    device = choose_device(None)
    name = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{torch.get_num_threads()} {platform.machine()} threads"
    )
    return f"{name}, {'bfloat16' if has_bfloat16(device) else 'float32'}, torch {torch.__version__}"


def _measured(work: Callable[..., float | None], arguments: Any, options: Any) -> tuple[float, float]:
    start = time.perf_counter()
    seconds = work(*arguments, **options) or time.perf_counter() - start
    per_mib = 2**20 if platform.system() == "Darwin" else 2**10
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib
