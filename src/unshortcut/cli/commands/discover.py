from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.running import for_api, show

Base = Annotated[
    str | None,
    Option("--base", metavar="MODEL", help="The weights that MODEL was fine-tuned from, if it does not name them."),
]


@flags.takes_shared
def discover(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    describe: Annotated[
        bool, Option("--describe", help="Let an image-text model propose words for slices. Downloads 800 MB.")
    ] = False,
    base: Base = None,
    all_rows: Annotated[
        bool, Option("--all-rows", help="Fill in the new columns for every row, test rows too, as `audit` needs.")
    ] = False,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Find the shortcuts that a model leans on, with no labels for them."""
    result = unshortcut.discover(**for_api(locals()))
    show(result, as_json, lambda: show_findings(result, Path(out)))


def show_findings(discovery: dict[str, Any], out: Path) -> None:
    for number, finding in enumerate(discovery["findings"], 1):
        effect = "" if finding["effect"] is None else f", effect {finding['effect']:.0f} points"
        display.line(f"{number}. {finding['status']} {finding['kind']} ({finding['column']}{effect})")
        display.line(f"   {finding['description']}")
    display.line(
        f"To remove what is confirmed: {discovery['command']}" if discovery["command"] else "No shortcut was confirmed."
    )
    display.line(f"The report is in {out / 'report.html'}")
