from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.audit_display import show_audit
from unshortcut.cli.commands.discover import Edits
from unshortcut.cli.running import for_api, show


@flags.takes_shared
def audit(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="The class that should be gone. Repeatable.")
    ] = None,
    attributes: flags.Attributes = None,
    images: Annotated[
        list[str] | None,
        Option(metavar="FILE|FOLDER", help="The images that should be gone: a folder, or a list of paths. Repeatable."),
    ] = None,
    forget: Annotated[
        str | None,
        Option(metavar="FILTER", help="The rows that should be gone. With --attribute, the biased rows."),
    ] = None,
    replay: Annotated[
        bool, Option("--replay", help="Prove an exact removal by running it again. Alone, it covers all on record.")
    ] = False,
    original: Annotated[str | None, Option(metavar="MODEL", help="The model before the change.")] = None,
    retrained: Annotated[
        list[str] | None, Option(metavar="MODEL", help="A reference: a model that never saw the rows. Repeatable.")
    ] = None,
    retrain: Annotated[int, Option(metavar="N", help="Train N references, and keep them in --out.")] = 0,
    trainer: flags.Trainer = None,
    base: flags.Base = None,
    access: Annotated[
        str | None, Option(metavar="outputs|weights", help="What the attacker has. By default both are audited.")
    ] = None,
    shortcuts: Annotated[
        str | None, Option(metavar="FOUND", help="A folder from discover: test its confirmed findings on test images.")
    ] = None,
    edits: Edits = None,
    training_seconds: Annotated[
        float | None, Option(metavar="S", help="How long retraining takes, for Co-BUM, if no record says.")
    ] = None,
    unlearning_seconds: Annotated[
        float | None, Option(metavar="S", help="How long unlearning took, for Co-BUM, if no record says.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="CONDITION", help="Exit 3 unless it holds: forgotten, or 'accuracy>=90'. Repeatable."),
    ] = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Measure a model on test images, attack it, and write audit.json and report.html."""
    arguments = for_api(locals())
    result = unshortcut.audit(**arguments)
    show(result, as_json, lambda: show_audit(result, Path(out)), goal_met=result["goal_met"])
