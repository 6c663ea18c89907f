"""Running a function ahead of its consumer, in the workers of torch's DataLoader."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

Task = TypeVar("Task")
Answer = TypeVar("Answer")

MAX_WORKERS = 16
# About what it takes to fork workers and to end them.
START_SECONDS = 0.1


def worker_count(device: torch.device) -> int:
    """As many as torch has threads. torchrun sets those to 1, so there its processes divide the cores."""
    # Workers that are not forked would run the user's script again, and need everything pickled.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    cores = len(os.sched_getaffinity(0))
    if (local := int(os.environ.get("LOCAL_WORLD_SIZE", 0))) > 0:
        count = max(1, cores // local)
    else:
        count = min(torch.get_num_threads(), cores)
    # On one core, a worker could only take turns with the model.
    return 0 if count == 1 and device.type == "cpu" else min(count, MAX_WORKERS)


def are_worth_starting(seconds: float, done: int, left: int) -> bool:
    """From the `seconds` that the work `done` took. The first moments, with their imports, are no guide."""
    return done > 0 and seconds > START_SECONDS and left * seconds / done > 5 * START_SECONDS


def in_workers(work: Callable[[Task], Answer], tasks: Sequence[Task], count: int) -> Iterator[Answer]:
    """The answers in order. Each worker stays two tasks ahead, and all end when the iterator is dropped."""
    # Without a generator of its own, the loader would draw from the global one.
    loader: DataLoader[Any] = DataLoader(
        tasks,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=work,  # type: ignore[arg-type]
        num_workers=count,
        worker_init_fn=_detach,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    return iter(loader)


def _detach(_: int) -> None:
    """Give a worker its own position in each file that is open for reading, as in a Dataset that reads one archive."""
    import fcntl

    # The parent's garbage is not the worker's to clean up.
    gc.freeze()
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            number = int(link.name)
            if link.is_file() and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)
