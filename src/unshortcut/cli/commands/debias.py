from operator import itemgetter
from typing import Any

import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.commands.discover import Base
from unshortcut.cli.running import for_api, show_model

SHOWN_GROUPS = 3


@flags.takes_shared
def debias(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    attributes: flags.Attributes = None,
    forget: flags.Filter = None,
    method: flags.Method = None,
    options: flags.Set = None,
    base: Base = None,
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


def _show_weakest_groups(groups: list[dict[str, Any]]) -> None:
    """Those that were worst before, and those that are worst now."""
    ends = [sorted(groups, key=itemgetter(key))[:SHOWN_GROUPS] for key in ("original_accuracy", "accuracy")]
    rows = [
        [
            group["label"] + (f" with {group['column']}={group['value']}" if group["column"] else ""),
            group["count"],
            group["copies"],
            f"{group['original_accuracy']:.1f}",
            f"{group['accuracy']:.1f}",
        ]
        for group in ends[0] + [each for each in ends[1] if each not in ends[0]]
    ]
    if rows:
        display.table(["Weakest validation groups", "Images", "Of them copies", "Before, %", "After, %"], rows)
