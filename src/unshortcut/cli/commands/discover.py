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
Suspect = Annotated[
    str | None,
    Option(metavar="'A|B'", help="A suspicion in words, such as 'a man|a woman'. Downloads 800 MB."),
]
Edits = Annotated[
    list[str] | None,
    Option("--edit", metavar="MODULE:FUNCTION", help="Your own edit(image), which keeps the class. Repeatable."),
]
SHOWN_SUSPICIONS = 3


@flags.takes_shared
def discover(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    suspect: Suspect = None,
    edits: Edits = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Find concepts with this network, such as facebook/dinov2-small.")
    ] = None,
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
    asked = [each for each in suspected if each["kind"] in ("edit", "suspicion")]
    shown = confirmed + asked + [each for each in suspected if each not in asked][:SHOWN_SUSPICIONS]
    for number, finding in enumerate(shown, 1):
        effect = "" if finding["effect"] is None else f", effect {finding['effect']:.0f} points"
        name = finding["column"] or finding["evidence"]["edit"]
        display.line(f"{number}. {finding['status']} {finding['kind']} ({name}{effect})")
        display.line(f"   {finding['description']}")
    if folded := len(discovery["findings"]) - len(shown):
        display.line(f"The report also lists {folded} weaker suspicion{'s' * (folded > 1)}.")
    display.line(
        f"To remove what is confirmed: {discovery['command']}" if discovery["command"] else "No shortcut was confirmed."
    )
    concepts = f", with {len(discovery['concepts'])} concepts to decide on," if discovery["concepts"] else ""
    display.line(f"The report{concepts} is in {out / 'report.html'}")
