from pathlib import Path

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.audit_display import show_audit
from unshortcut.cli.running import show


def demo(
    out: flags.Out = "unshortcut-demo",
    seed: flags.Seed = 0,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Train, forget, retrain and audit on embedded images, with no download."""
    result = unshortcut.demo(out, seed=seed, device=device, overwrite=overwrite)
    show(result, as_json, lambda: show_audit(result, Path(out)))
