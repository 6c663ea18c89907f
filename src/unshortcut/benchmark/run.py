import os
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from unshortcut import records
from unshortcut.api.session import Names, as_names
from unshortcut.benchmark import studies, workers  # noqa: F401 (registers the studies)
from unshortcut.benchmark.experiments import manifests
from unshortcut.benchmark.experiments.cells import Cell, plan
from unshortcut.benchmark.experiments.measure import Measured, Task, failure
from unshortcut.benchmark.folder import Destination, Folder, file_name
from unshortcut.benchmark.output.formats import write_tables
from unshortcut.benchmark.output.plots import write_plots
from unshortcut.benchmark.output.results import gather
from unshortcut.benchmark.study import STUDIES
from unshortcut.benchmark.study_run import run_study
from unshortcut.benchmark.suite import ORIGINAL, Suite
from unshortcut.benchmark.suite_file import find_suite, read_suite
from unshortcut.errors import InputError, require_extra, unknown
from unshortcut.models.hardware import choose_device
from unshortcut.models.loading import PathLike
from unshortcut.outputs import OutputFolder
from unshortcut.progress import log


def bench(
    suite: PathLike,
    *,
    out: PathLike,
    seeds: int | None = None,
    profile: str | None = None,
    data: Mapping[str, PathLike] | None = None,
    only: Names = None,
    jobs: int = 1,
    ray: str | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run the cells of `suite` that `out` lacks, and return what results.json holds.

    Given a results.json instead of a suite, write its tables and plots again and run nothing.
    """
    if Path(suite).suffix == ".json":
        return _redraw(Path(suite).expanduser(), out, overwrite)
    _check_arguments(seeds, seed, jobs, ray)
    # A cluster's GPUs need not be on this machine.
    chosen = "cuda" if ray and str(device) == "cuda" else str(choose_device(device))
    kind = torch.device(chosen).type
    if study := STUDIES.get(str(suite)):
        if jobs > 1 or ray:
            raise InputError(f"The study {suite} compares times, so it runs in one process. Drop --jobs and --ray.")
        drawn = range(seed, seed + (seeds or study.seeds))
        return run_study(study, out, data or {}, as_names(only), drawn, profile, chosen, overwrite)
    file = find_suite(suite)
    settled, named = read_suite(file, profile, seeds)
    sources = _sources(settled, named, data or {}, as_names(only))
    options = {"suite": asdict(settled), "seed": seed, "device": kind}
    destination = Destination(out, options, overwrite, [file, *filter(None, sources.values())])
    if ray:
        pool, chosen = workers.ray_cluster(ray, kind), kind
    else:
        pool = workers.local_processes(jobs) if jobs > 1 else workers.this_process()
    with destination, pool as running:
        folder = _prepare(settled, sources, destination, seed)
        cells = plan(settled, list(sources), seed)
        waiting = [cell for cell in cells if (folder.load(cell) or {}).get("status") != "done"]
        if len(waiting) < len(cells):
            log.info("%d of %d cells are already done.", len(cells) - len(waiting), len(cells))
        tasks = [Task(settled, cell, folder, chosen, cell.seed == seed) for cell in waiting]
        for count, (cell, measured) in enumerate(_run(tasks, running), len(cells) - len(waiting) + 1):
            folder.store(cell, *measured)
            _announce(f"{count}/{len(cells)} {cell}", measured.content)
            # Whenever the run is killed, the tables hold every finished cell.
            write_tables(gather(settled, folder, options), folder.path)
        results = gather(settled, folder, options)
        write_tables(results, folder.path)
        write_plots(results, folder, folder.path)
    return results


def _check_arguments(seeds: int | None, seed: int, jobs: int, ray: str | None) -> None:
    for flag, value, least, most in (("--seeds", seeds, 1, 1000), ("--jobs", jobs, 1, 256), ("--seed", seed, 0, 2**31)):
        if value is not None and not least <= value <= most:
            raise InputError(f"{flag} must be from {least} to {most}, but got {value}.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("bench does not run under torchrun. Spread its cells with --jobs or --ray.")
    if ray:
        require_extra("ray", "ray", "--ray")
        if jobs > 1:
            raise InputError("Give --jobs or --ray, not both: a cluster decides how many cells run at once.")


def _sources(
    suite: Suite, named: dict[str, Path], data: Mapping[str, PathLike], only: list[str]
) -> dict[str, Path | None]:
    """The datasets to run now, each with its manifest unless it is embedded."""
    for name in [*data, *only]:
        if name not in suite.datasets:
            raise unknown(f"dataset of the suite {suite.name}", name, suite.datasets)
    given = named | {name: Path(path).expanduser() for name, path in data.items()}
    wanted = [name for name in suite.datasets if name in only or not only]
    lacking = [name for name in wanted if name not in given and not suite.datasets[name].embedded]
    if lacking == wanted:
        raise InputError(f"No manifest was given for {', '.join(lacking)}. Pass --data {lacking[0]}=MANIFEST.")
    for name in lacking:
        log.warning("Skipping %s: no manifest was given. Pass --data %s=MANIFEST to run it.", name, name)
    return {name: given.get(name) for name in wanted if name not in lacking}


def _prepare(suite: Suite, sources: dict[str, Path | None], destination: Destination, seed: int) -> Folder:
    """Check every dataset, and only then touch `--out`."""
    with TemporaryDirectory() as scratch:
        checked = {
            name: manifests.read_rows(suite.datasets[name], source, Path(scratch, file_name(name)), seed)
            for name, source in sources.items()
        }
        if not destination.resumes:
            destination.output.protect(file for rows in checked.values() for file in rows.listing.files)
        folder = destination.open()
        for name, rows in checked.items():
            manifests.keep(rows, suite.datasets[name], folder)
    return folder


def _run(tasks: list[Task], pool: workers.Workers) -> Iterator[tuple[Cell, Measured]]:
    """Hand out the tasks in order, each once its original is trained, and yield them as they end."""
    waiting = list(tasks)
    running: dict[Future[Measured], Cell] = {}
    while waiting or running:
        unfinished = {*running.values(), *(task.cell for task in waiting)}
        ready = [task for task in waiting if task.cell.row == ORIGINAL or task.cell.original not in unfinished]
        for task in ready[: pool.width - len(running)]:
            waiting.remove(task)
            running[pool.submit(task)] = task.cell
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            # A cell reports its own errors. This one is the death of its worker.
            error = future.exception()
            yield running.pop(future), failure(error) if error else future.result()


def _announce(name: str, content: dict[str, Any]) -> None:
    if content["status"] == "failed":
        log.warning("%s failed: %s", name, content["error"])
    else:
        log.info("%s: %.1f s, and %.1f s to measure.", name, content["record"]["seconds"], content["measuring_seconds"])


def _redraw(file: Path, out: PathLike, overwrite: bool) -> dict[str, Any]:
    results = records.read(file)
    if not {"tables", "cells", "options"} <= results.keys():
        raise InputError(f"{file} is not the {records.RESULTS_FILE} of a benchmark.")
    with OutputFolder(out, overwrite, [file]).writing() as new:
        write_tables(results, new)
        write_plots(results, Folder(file.parent), new)
    return results
