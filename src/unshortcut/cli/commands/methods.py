import unshortcut
from unshortcut.cli import display, flags
from unshortcut.cli.running import show


def methods(as_json: flags.Json = False) -> None:
    """List the methods, what each needs, and with --json their options."""
    listed = unshortcut.methods()
    show(listed, as_json, lambda: display.methods(listed))
