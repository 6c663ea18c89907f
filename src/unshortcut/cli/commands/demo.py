from pathlib import Path
from typing import Any

import unshortcut
from unshortcut.catalogue import value_at
from unshortcut.cli import flags
from unshortcut.cli.display import line, number, table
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
    line("Finding and removing a shortcut")
    for finding in shortcut["findings"][:1]:
        line(f"{finding['status'].capitalize()}: {finding['description']}")
    before, after = (number(shortcut["worst_group_accuracy"][role]) for role in ("original", "model"))
    line(f"The worst group's test accuracy was {before}% before debias and {after}% after.")
    line(f"The report is in {out / 'shortcut/found/report.html'}")
    line("")
    line(f"Forgetting the class {result['classes'][0]}")
    line(f"Verdict: {result['verdict']}. {result['reason']}")
    table(["On test images, %", "Original", "After forget", "Retrained"], _figures(result))
    line(f"The report is in {out / 'report.html'}")


def _figures(audit: dict[str, Any]) -> list[list[str]]:
    original, _, retrained = models = [audit["models"][role] for role in ("original", "model", "retrained")]
    # Chosen without the audited model's scores, to avoid selection bias.
    attack = max(
        (each["name"] for each in audit["attacks"]),
        key=lambda name: (original["recovery"][name] or 0) - (retrained["recovery"][name] or 0),
    )
    keys = {
        "Accuracy on the class": "forget_accuracy",
        "Accuracy on the other classes": "retain_accuracy",
        "Recovered by the most telling attack": f"recovery.{attack}",
    }
    return [[title, *(number(value_at(figures, key)) for figures in models)] for title, key in keys.items()]
