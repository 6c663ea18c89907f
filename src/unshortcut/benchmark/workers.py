"""Where cells run: in this process, in local worker processes, or on a Ray cluster."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from unshortcut.errors import InputError, first_line

Work = Callable[[Any], Any]


@dataclass(frozen=True)
class Workers:
    # Starts `work(argument)`.
    submit: Callable[[Work, Any], Future[Any]]
    # How many cells to hand over at once.
    width: int


@contextmanager
def this_process() -> Iterator[Workers]:
    def submit(work: Work, argument: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(work(argument))
        return future

    yield Workers(submit, 1)


@contextmanager
def local_processes(count: int) -> Iterator[Workers]:
    # Forked processes cannot use CUDA.
    context = multiprocessing.get_context("spawn")
    stop, keep_going = context.Pipe(duplex=False)
    threads = max(1, torch.get_num_threads() // count)
    pools = [ProcessPoolExecutor(count, context, _start_worker, (threads, stop))]

    def submit(work: Work, argument: Any) -> Future[Any]:
        try:
            return pools[-1].submit(work, argument)
        except BrokenExecutor:
            # A worker was killed, usually for memory. The cells in flight fail, and the rest go on.
            pools.append(ProcessPoolExecutor(count, context, _start_worker, (threads, stop)))
            return pools[-1].submit(work, argument)

    with stop, keep_going:
        yield Workers(submit, count)
        pools[-1].shutdown()


def _start_worker(threads: int, stop: Connection) -> None:
    def leave_with_parent() -> None:
        # The pipe closes when the run ends, even by SIGKILL. An orphan would hold its GPU memory for good.
        stop.poll(None)
        os._exit(1)

    torch.set_num_threads(threads)
    threading.Thread(target=leave_with_parent, daemon=True).start()


@contextmanager
def ray_cluster(address: str, device: str) -> Iterator[Workers]:
    import ray

    if ray.is_initialized():
        raise InputError("Ray is already connected in this process. Call ray.shutdown() first.")
    try:
        # Workers' output would reach standard output, which --json owns.
        ray.init(address=address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Ray cluster at {address}: {first_line(error)}. Start one with `ray start --head`."
        ) from error
    try:
        remote = ray.remote(num_cpus=1, num_gpus=int(device == "cuda"))(_call)
        yield Workers(lambda work, argument: remote.remote(work, argument).future(), sys.maxsize)
    finally:
        ray.shutdown()


def _call(work: Work, argument: Any) -> Any:
    return work(argument)
