"""Time and peak memory, with a fresh process for each measurement."""

import multiprocessing
import platform
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def isolated(work: Callable[..., object], *arguments: Any, **options: Any) -> dict[str, float]:
    """`seconds` and peak `mib`. Work that returns a float has timed itself, to leave its start-up out."""
    # A spawned process would start with this one's peak as its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measured, work, arguments, options).result()


def _measured(work: Callable[..., object], arguments: Any, options: Any) -> dict[str, float]:
    import resource  # Windows has none, and must still import the other studies.

    start = time.perf_counter()
    own = work(*arguments, **options)
    seconds = own if isinstance(own, float) else time.perf_counter() - start
    per_mib = 2**20 if platform.system() == "Darwin" else 2**10
    return {"seconds": seconds, "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib}
