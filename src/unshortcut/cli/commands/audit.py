from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.running import for_api, show
from unshortcut.errors import InputError


class Required(StrEnum):
    forgotten = "forgotten"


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
    arguments = for_api(locals())
    if require and not classes:
        raise InputError("--require needs --class, since the verdict is about a class.")
    result = unshortcut.audit(**arguments)
    show(
        result,
        as_json,
        lambda: display.audit(result, Path(out)),
        goal_met=require in (None, result["verdict"]),
    )
