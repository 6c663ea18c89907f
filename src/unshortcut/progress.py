"""Progress bars and the logger, both on standard error."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Item = TypeVar("Item")

log = logging.getLogger("unshortcut")
_console = Console(stderr=True)
_bars = Progress(console=_console, transient=True, redirect_stdout=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Iterate under a progress bar, when a terminal is there to show it. Bars may nest."""
    if not _console.is_terminal:
        yield from items
        return
    if total is None and hasattr(items, "__len__"):
        total = len(items)  # type: ignore[arg-type]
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
