"""The command line. Exit status: 0 done, 2 bad input, 3 ran but missed the goal."""

import logging
import sys
from importlib import import_module

import typer

from unshortcut.cli import display
from unshortcut.cli.running import BAD_INPUT
from unshortcut.errors import InputError
from unshortcut.progress import log

# In the order of --help. Each is the function of that name in its file under `commands`.
COMMANDS = ("demo", "train", "discover", "debias", "forget", "audit", "data", "bench", "methods")

app = typer.Typer(
    help="Find and remove an image classifier's shortcuts, make it forget, and check whether that worked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name in COMMANDS:
    app.command()(getattr(import_module(f"unshortcut.cli.commands.{_name}"), _name))


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(display.NoteFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO if display.is_rank_zero() else logging.ERROR)
    log.propagate = False
    try:
        app(prog_name="unshortcut")
    except InputError as error:
        print(f"Error: {display.printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    finally:
        log.removeHandler(handler)
        log.propagate = True
