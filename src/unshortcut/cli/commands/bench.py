from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.running import for_api, show
from unshortcut.errors import InputError


def bench(
    suite: Annotated[
        str,
        Argument(
            metavar="SUITE",
            help="A suite or a study (see docs/benchmarks.md), a TOML file, or a results.json to redraw.",
        ),
    ],
    out: Annotated[str, Option("--out", metavar="DIR", help="The folder to create, or to go on with.")],
    seeds: Annotated[int | None, Option(metavar="N", help="How many seeds. By default the suite's own.")] = None,
    profile: Annotated[str | None, Option(metavar="NAME", help="small (the default), or paper for a GPU.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="NAME=MANIFEST", help="Where a dataset of the suite is. Repeatable.")
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="DATASET", help="Run just this dataset. Repeatable.")] = None,
    jobs: Annotated[int, Option(metavar="N", help="Run this many cells at once, in local processes.")] = 1,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the cells over this Ray cluster.")] = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Run a suite of experiments, and write its tables and plots. A killed run resumes."""
    arguments = for_api(locals())
    arguments["data"] = _manifests(data or [])
    results = unshortcut.bench(**arguments)
    show(results, as_json, lambda: display.benchmark(results, Path(out)), goal_met=not results["counts"]["failed"])


def _manifests(assignments: list[str]) -> dict[str, str]:
    manifests: dict[str, str] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path:
            raise InputError(f"--data takes NAME=MANIFEST, such as bar=bar/manifest.csv, but got {assignment!r}.")
        if manifests.setdefault(name, path) != path:
            raise InputError(f"--data gives {name!r} two manifests. Keep one.")
    return manifests
