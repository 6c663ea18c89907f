from pathlib import Path

import unshortcut
from unshortcut.cli import display, flags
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
    show(result, as_json, lambda: display.audit(result, Path(out)))
