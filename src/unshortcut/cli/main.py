"""The commands. Exit status: 0 done, 2 bad input, 3 ran but missed the goal."""

import logging
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.errors import InputError
from unshortcut.options import parse_assignments
from unshortcut.progress import log
from unshortcut.records import to_json

BAD_INPUT, GOAL_MISSED = 2, 3

app = typer.Typer(
    help="Make an image classifier forget a class or drop a bias, and check whether it did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Required(StrEnum):
    forgotten = "forgotten"


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(display.NoteFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO if display.is_leader() else logging.ERROR)
    log.propagate = False
    try:
        app(prog_name="unshortcut")
    except InputError as error:
        print(f"Error: {display.printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    finally:
        log.removeHandler(handler)
        log.propagate = True


def _show(content: Any, as_json: bool, show: Callable[[], None], *, goal_met: bool = True) -> None:
    if display.is_leader():
        if as_json:
            sys.stdout.write(to_json(content))
        else:
            show()
    if not goal_met:
        raise typer.Exit(GOAL_MISSED)


def _show_model(result: "unshortcut.Result", as_json: bool) -> None:
    for reason in result.record["missed"]:
        log.warning("Goal not met. %s", reason)
    _show(result.record, as_json, lambda: display.record(result.record, result.out), goal_met=result.goal_met)


@app.command()
def demo(
    out: flags.Out = "unshortcut-demo",
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Train, forget, retrain and audit on embedded images, with no download."""
    result = unshortcut.demo(out, seed=seed, device=device, overwrite=overwrite)
    _show(result, as_json, lambda: display.audit(result, Path(out)))


@app.command()
def train(
    data: flags.Data,
    out: flags.Out,
    arch: Annotated[str | None, Option(metavar="NAME", help="A timm name. By default resnet18.a1_in1k.")] = None,
    size: Annotated[int | None, Option(metavar="PX", help="By default the architecture's own.")] = None,
    epochs: Annotated[int | None, Option(help="By default 6.")] = None,
    lr: Annotated[float | None, Option(help="By default 1e-3, or 3e-5 for a pretrained transformer.")] = None,
    batch_size: Annotated[int | None, Option(help="By default 64.")] = None,
    weight_decay: Annotated[float | None, Option(help="By default 1e-3.")] = None,
    pretrained: Annotated[bool | None, Option(help="Start from timm's weights (default) or random ones.")] = None,
    augment: Annotated[bool | None, Option(help="Random crops and flips. Off by default.")] = None,
    like: Annotated[str | None, Option(metavar="MODEL", help="Reuse this model's architecture and recipe.")] = None,
    without: Annotated[list[str] | None, Option(metavar="CLASS|FILTER", help="Rows to leave out. Repeatable.")] = None,
    attributes: flags.Attributes = None,
    labels: flags.Labels = None,
    preprocess: flags.Preprocess = None,
    label_map: flags.LabelMap = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Train a classifier, or a reference that never saw some rows."""
    arguments = _for_api(locals())
    _show_model(unshortcut.train(**arguments), as_json)


@app.command()
def forget(
    model: flags.Model,
    data: flags.Data,
    classes: Annotated[list[str], Option("--class", metavar="NAME", help="The class to forget. Repeatable.")],
    out: flags.Out,
    method: flags.Method = None,
    options: flags.Set = None,
    arch: flags.Arch = None,
    labels: flags.Labels = None,
    size: flags.Size = None,
    preprocess: flags.Preprocess = None,
    label_map: flags.LabelMap = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Make a model forget a class. DATA may hold only that class."""
    arguments = _for_api(locals())
    _show_model(unshortcut.forget(**arguments), as_json)


@app.command()
def debias(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    attributes: flags.Attributes = None,
    forget: flags.Filter = None,
    method: flags.Method = None,
    options: flags.Set = None,
    arch: flags.Arch = None,
    labels: flags.Labels = None,
    size: flags.Size = None,
    preprocess: flags.Preprocess = None,
    label_map: flags.LabelMap = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Make a model treat groups alike and stay accurate."""
    arguments = _for_api(locals())
    _show_model(unshortcut.debias(**arguments), as_json)


@app.command()
def audit(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="The class that should be gone. Repeatable.")
    ] = None,
    attributes: flags.Attributes = None,
    forget: flags.Filter = None,
    original: Annotated[str | None, Option(metavar="MODEL", help="The model before the change.")] = None,
    retrained: Annotated[str | None, Option(metavar="MODEL", help="A model that never saw the rows.")] = None,
    require: Annotated[Required | None, Option(help="Exit 3 on any other verdict.")] = None,
    arch: flags.Arch = None,
    labels: flags.Labels = None,
    size: flags.Size = None,
    preprocess: flags.Preprocess = None,
    label_map: flags.LabelMap = None,
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Measure a model on test images, attack it, and write audit.json and report.html."""
    arguments = _for_api(locals())
    if require and not classes:
        raise InputError("--require needs --class, since the verdict is about a class.")
    result = unshortcut.audit(**arguments)
    _show(
        result,
        as_json,
        lambda: display.audit(result, Path(out)),
        goal_met=require in (None, result["verdict"]),
    )


@app.command()
def data(
    name: Annotated[
        str, Argument(metavar="NAME", help="waterbirds, bar, nico, cub-pose, cifar10-patch, celeba or fashion.")
    ],
    out: flags.Out,
    source: Annotated[
        str | None, Argument(metavar="SOURCE", help="The release's folder. fashion is embedded and needs none.")
    ] = None,
    options: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option, such as ratio=99.5:0.5. Repeatable.")
    ] = None,
    seed: flags.Seed = 0,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Turn a dataset's release into DIR/manifest.csv, and print its group counts."""
    arguments = _for_api(locals())
    summary = unshortcut.data(**arguments)
    _show(summary, as_json, lambda: display.dataset(summary))


@app.command()
def bench(
    suite: Annotated[
        str, Argument(metavar="SUITE", help="cupid, bias-aware, smoke, a TOML file, or a results.json to redraw.")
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
    arguments = _for_api(locals())
    arguments["data"] = _manifests(data or [])
    results = unshortcut.bench(**arguments)
    _show(results, as_json, lambda: display.benchmark(results, Path(out)), goal_met=not results["counts"]["failed"])


@app.command()
def methods(as_json: flags.Json = False) -> None:
    """List the methods, what each needs, and with --json their options."""
    listed = unshortcut.methods()
    _show(listed, as_json, lambda: display.methods(listed))


def _for_api(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters carry the API's names, so they pass straight through."""
    passed = {name: value for name, value in arguments.items() if name not in ("as_json", "require")}
    if "options" in passed:
        passed["options"] = parse_assignments(passed["options"] or [])
    return passed


def _manifests(assignments: list[str]) -> dict[str, str]:
    manifests: dict[str, str] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path:
            raise InputError(f"--data takes NAME=MANIFEST, such as bar=bar/manifest.csv, but got {assignment!r}.")
        if manifests.setdefault(name, path) != path:
            raise InputError(f"--data gives {name!r} two manifests. Keep one.")
    return manifests
