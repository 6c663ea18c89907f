from pathlib import Path
from typing import Any

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.audit_display import show_audit
from unshortcut.cli.display import line, number
from unshortcut.cli.running import show


def demo(
    out: flags.Out = "unshortcut-demo",
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Find and remove a shortcut, then forget a class and audit that, on embedded images with no download."""
    result = unshortcut.demo(out, seed=seed, device=device, overwrite=overwrite)
    show(result, as_json, lambda: _show(result, Path(out)))


def _show(result: dict[str, Any], out: Path) -> None:
    shortcut = result["shortcut"]
    line("The shortcut")
    for finding in shortcut["findings"][:1]:
        line(f"{finding['status'].capitalize()}: {finding['description']}")
    before, after = (number(shortcut["worst_group_accuracy"][role]) for role in ("original", "model"))
    line(f"The worst group's test accuracy, in percent, was {before} before debias and {after} after.")
    line(f"The report is in {out / 'shortcut/found/report.html'}")
    line("")
    line(f"Forgetting the class {result['classes'][0]}")
    show_audit(result, out)
