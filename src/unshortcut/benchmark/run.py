"""`bench`: find the study, check its data, run it and write the results."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from unshortcut import records
from unshortcut.benchmark import studies, workers  # noqa: F401 (registers the studies)
from unshortcut.benchmark.experiments import manifests
from unshortcut.benchmark.folder import Destination, Folder, file_name
from unshortcut.benchmark.grid import of_suite
from unshortcut.benchmark.output.formats import view, write_tables
from unshortcut.benchmark.output.plots import write_plots
from unshortcut.benchmark.output.results import gather
from unshortcut.benchmark.study import STUDIES, Run, Study
from unshortcut.benchmark.suite_file import find_suite, read_suite
from unshortcut.errors import InputError, require_extra, unknown
from unshortcut.models.hardware import choose_device
from unshortcut.models.loading import PathLike
from unshortcut.outputs import OutputFolder
from unshortcut.progress import log
from unshortcut.session import Names, as_names
from unshortcut.views import View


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
) -> View:
    """Run the cells of `suite` that `out` lacks, and return what results.json holds.

    `table(name)` of the result gives one of the suite's tables as a DataFrame.

    Args:
        suite: The name of a packaged suite or study, or a TOML file. Given a results.json, its tables and plots
            are written again and nothing runs.
        out: The folder to create, or to go on with. A cell runs again if its options, inputs or code have changed.
        seeds: How many seeds. By default the suite's own.
        profile: One of the suite's profiles. By default its first.
        data: The manifest of each dataset, by the suite's name for it.
        only: Run just these datasets. A study also takes "DATASET/PART".
        jobs: Run this many cells at once, in local processes.
        ray: The address of a Ray cluster to spread the cells over.
        seed: The first seed.
        device: By default, a CUDA GPU if there is one.
        overwrite: Start over, replacing what an earlier run wrote to `out`.

    Example:
        >>> from pathlib import Path
        >>> suite = Path(out).with_name("mine.toml")
        >>> _ = suite.write_text(f"model = '{model}'\\ndatasets.mine.class = 'coat'\\nmethods.mask-logit = {{}}")
        >>> results = unshortcut.bench(suite, data={"mine": data}, out=out)
        >>> results.table("results")["method"].tolist()
        ['original', 'mask-logit']
    """
    if Path(suite).suffix == ".json":
        return _redraw(Path(suite).expanduser(), out, overwrite)
    _check_arguments(seeds, seed, jobs, ray)
    # A cluster's GPUs need not be on this machine.
    chosen = "cuda" if ray and str(device) == "cuda" else str(choose_device(device))
    kind, data = torch.device(chosen).type, data or {}
    file = None if str(suite) in STUDIES else find_suite(suite)
    study = of_suite(read_suite(file, profile, seeds), seed) if file else STUDIES[str(suite)]
    if not study.is_grid and (jobs > 1 or ray):
        raise InputError(f"The study {suite} compares times, so it runs in one process. Drop --jobs and --ray.")
    profile = study.profile(None if file else profile)
    picks = [(each, "") if file else each.partition("/")[::2] for each in as_names(only)]
    sources = _sources(study, data, [name for name, _ in picks])
    # It draws the embedded images and the rows that `limit` keeps.
    data_seed = seed if file else 0
    options = {"suite": {"name": study.name, "profile": profile}, "seed": data_seed, "device": kind}
    models = (path for each in study.datasets.values() for path in (each.model, each.base, *each.hints.values()))
    destination = Destination(out, options, overwrite, [file, *sources.values(), *models])
    if ray:
        pool, chosen = workers.ray_cluster(ray, kind), kind
    else:
        pool = workers.local_processes(jobs) if jobs > 1 else workers.this_process()
    with destination, pool as running:
        folder = _prepare(study, sources, destination, data_seed)
        held = {title: each for title, each in study.datasets.items() if folder.load_data(each.name)}
        runs = {
            title: Run(
                dataset=each.name,
                manifest=sources.get(each.name) or folder.manifest(each.name),
                seeds=list(range(seed, seed + (seeds or each.seeds))),
                classes=[part for name, part in picks if name == each.name and part],
                profile=profile or "",
                device=chosen,
                folder=folder,
                inputs=study.inputs(each, folder),
                is_selected=each.name in sources,
            )
            for title, each in held.items()
        }
        for progress in study.program(runs, running):
            results = gather(study, progress, folder, options)
            write_tables(results, folder.path)
        return view(results, write_plots(results, folder, folder.path))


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


def _sources(study: Study, data: Mapping[str, PathLike], only: list[str]) -> dict[str, Path | None]:
    """The datasets to run now, each with its manifest unless it is embedded."""
    datasets = study.data
    if study.defaults:
        only = only or list(data or study.defaults)
    for name in [*data, *only]:
        if name not in datasets:
            raise unknown(f"dataset of {study.name}", name, datasets)
    given = {name: data.get(name, each.manifest) for name, each in datasets.items() if name in only or not only}
    lacking = [name for name, path in given.items() if path is None and not datasets[name].embedded]
    if len(lacking) == len(given):
        raise InputError(f"No manifest was given for {', '.join(lacking)}. Pass --data {lacking[0]}=MANIFEST.")
    for name in lacking:
        log.warning("Skipping %s: no manifest was given. Pass --data %s=MANIFEST to run it.", name, name)
    return {name: Path(path).expanduser() if path else None for name, path in given.items() if name not in lacking}


def _prepare(study: Study, sources: dict[str, Path | None], destination: Destination, seed: int) -> Folder:
    """Check every dataset, and only then touch `--out`."""
    datasets = study.data
    with TemporaryDirectory() as scratch:
        checked = {
            name: manifests.read_rows(datasets[name], source, Path(scratch, file_name(name)), seed)
            for name, source in sources.items()
        }
        if not destination.resumes:
            destination.output.protect(file for rows in checked.values() for file in rows.listing.files)
        folder = destination.open()
        for name, rows in checked.items():
            manifests.keep(rows, name, folder)
    return folder


def _redraw(file: Path, out: PathLike, overwrite: bool) -> View:
    results = records.read(file)
    if not {"tables", "cells", "options"} <= results.keys():
        raise InputError(f"{file} is not the {records.RESULTS_FILE} of a benchmark.")
    with OutputFolder(out, overwrite, [file]).writing() as new:
        write_tables(results, new)
        return view(results, write_plots(results, Folder(file.parent), new))
