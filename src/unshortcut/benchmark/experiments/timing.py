"""Time and peak memory, with a fresh process for each measurement."""

import multiprocessing
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self


class Clock:
    """Times a `with` block. CPU time counts the processes that ended in it, and suffers less from a busy machine."""

    def __enter__(self) -> Self:
        self.seconds, self.cpu_seconds = -time.perf_counter(), -_cpu_seconds()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()
        self.cpu_seconds += _cpu_seconds()


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def isolated(work: Callable[..., object], *arguments: Any, **options: Any) -> dict[str, float]:
    """`seconds`, peak `mib`, and CPU time without the imports and with them.

    Work that returns a float has timed itself, to leave its start-up out.
    """
    # A spawned process would start with this one's peak as its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measured, work, arguments, options).result()


def _measured(work: Callable[..., object], arguments: Any, options: Any) -> dict[str, float]:
    import resource  # Windows has none, and must still import the other studies.

    with Clock() as clock:
        own = work(*arguments, **options)
    seconds = own if isinstance(own, float) else clock.seconds
    per_mib = 2**20 if platform.system() == "Darwin" else 2**10
    mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib
    return {"seconds": seconds, "mib": mib, "cpu_seconds": clock.cpu_seconds, "process_seconds": _cpu_seconds()}
