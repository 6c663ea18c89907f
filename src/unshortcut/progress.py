"""Progress and the logger, both on standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Item = TypeVar("Item")

# A pipe or a log gets a line this often, for work that takes longer.
LINE_SECONDS = 15

log = logging.getLogger("unshortcut")
_console = Console(stderr=True)
_bars = Progress(console=_console, transient=True, redirect_stdout=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Iterate under a progress bar in a terminal, and with a line now and then anywhere else. Loops may nest."""
    total = len(items) if total is None and isinstance(items, Sized) else total
    return (_with_bar if _console.is_terminal else _with_lines)(items, description, total)


def _with_bar(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    task = _bars.add_task(escape(description), total=total)
    _bars.start()
    try:
        for item in items:
            yield item
            _bars.advance(task)
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            _bars.stop()


def _with_lines(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    start = last_line = time.monotonic()
    # Under torchrun, only rank 0 prints.
    is_silent = os.environ.get("RANK", "0") != "0"
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_line >= LINE_SECONDS and done != total and not is_silent and log.isEnabledFor(logging.WARNING):
            last_line, spent = now, now - start
            if total and done < total:
                state = f"{done:,} of {total:,}, about {_duration(spent / done * (total - done))} left"
            else:
                state = f"{done:,} done in {_duration(spent)}"
            print(f"{description}: {state}.", file=sys.stderr, flush=True)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
