from typing import Annotated

from typer import Option

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.running import for_api, show_model


def forget(
    model: flags.Model,
    data: flags.Data,
    classes: Annotated[list[str], Option("--class", metavar="NAME", help="The class to forget. Repeatable.")],
    out: flags.Out,
    drop_output: Annotated[
        bool, Option("--drop-output", help="Also take the class's output out of the model.")
    ] = False,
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
    arguments = for_api(locals())
    show_model(unshortcut.forget(**arguments), as_json)
