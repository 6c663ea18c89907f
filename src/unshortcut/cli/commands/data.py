from typing import Annotated

from typer import Argument, Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.running import for_api, show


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
    arguments = for_api(locals())
    summary = unshortcut.data(**arguments)
    show(summary, as_json, lambda: display.dataset(summary))
