from operator import itemgetter
from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.commands.discover import Edits, Masks, Suspect
from unshortcut.cli.running import for_api, show_model

SHOWN_GROUPS = 3


@flags.takes_shared
def debias(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    attributes: flags.Attributes = None,
    suspect: Suspect = None,
    edits: Edits = None,
    forget: flags.Filter = None,
    method: flags.Method = None,
    options: flags.Set = None,
    base: flags.Base = None,
    masks: Masks = None,
    unlabelled: Annotated[
        str | None, Option(metavar="FOLDER", help="Images from where the model is used, without labels.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL|none", help="The network that labels those. By default DINOv2-small.")
    ] = None,
    private: flags.Private = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Remove a shortcut or a bias. With no --attribute, find it first."""
    arguments = for_api(locals())
    result = unshortcut.debias(**arguments)
    if not as_json and display.is_rank_zero():
        _show_weakest_groups(result.record["details"].get("groups", []))
    show_model(result, as_json)
    if not as_json and display.is_rank_zero():
        display.line(_claim(result.record))
        if count := len(result.record.get("unlabelled", {}).get("to_label", ())):
            display.line(f"For firmer evidence, label the {count} images in the private store's to-label.csv.")


def _claim(record: dict[str, Any]) -> str:
    gain = record["gain"]
    low, high = gain["interval"]
    change = f"from {gain['before']:.0f}% to {gain['after']:.0f}% (a gain of {low:.0f} to {high:.0f} points)"
    if gain.get("cross_validated"):
        return (
            f"On {gain['count']} real images that the bias worked against, cross-validated accuracy went {change}. "
            "For those of train, the first figure is that of the same method without groups."
        )
    if record["evidence"] == "real":
        return f"On {gain['count']} real validation images that the bias worked against, accuracy went {change}."
    edited = f"Only edited images could show this: on {gain['count']} of them, accuracy went {change}."
    return edited + " The record's `collect` lists the real images that would confirm it." * bool(record["collect"])


def _show_weakest_groups(groups: list[dict[str, Any]]) -> None:
    """Those that were worst before, and those that are worst now."""
    ends = [sorted(groups, key=itemgetter(key))[:SHOWN_GROUPS] for key in ("original_accuracy", "accuracy")]
    rows = [
        [
            group["label"] + (f" with {group['column']}={group['value']}" if group["column"] else ""),
            group["count"],
            f"{group['original_accuracy']:.1f}",
            f"{group['accuracy']:.1f}",
        ]
        for group in ends[0] + [each for each in ends[1] if each not in ends[0]]
    ]
    if rows:
        display.table(["Weakest validation groups", "Images", "Before, %", "After, %"], rows)
