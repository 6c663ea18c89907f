from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.running import for_api, show

Masks = Annotated[
    Path | None,
    Option("--masks", metavar="FOLDER", help="Pictures that show where each subject is. By default that is estimated."),
]
SHOWN_SUSPICIONS = 3


@flags.takes_shared
def discover(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    describe: Annotated[
        bool, Option("--describe", help="Let an image-text model propose words for slices. Downloads 800 MB.")
    ] = False,
    base: flags.Base = None,
    masks: Masks = None,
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
    confirmed = [each for each in discovery["findings"] if each["status"] == "confirmed"]
    suspected = [each for each in discovery["findings"] if each["status"] != "confirmed" and not each["weak"]]
    shown = confirmed + suspected[:SHOWN_SUSPICIONS]
    for number, finding in enumerate(shown, 1):
        effect = "" if finding["effect"] is None else f", effect {finding['effect']:.0f} points"
        display.line(f"{number}. {finding['status']} {finding['kind']} ({finding['column']}{effect})")
        display.line(f"   {finding['description']}")
    if folded := len(discovery["findings"]) - len(shown):
        display.line(f"The report also lists {folded} weaker suspicion{'s' * (folded > 1)}.")
    display.line(
        f"To remove what is confirmed: {discovery['command']}" if discovery["command"] else "No shortcut was confirmed."
    )
    display.line(f"The report is in {out / 'report.html'}")
