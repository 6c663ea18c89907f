"""Ending a run that missed its goal, under torchrun.

torchrun answers any status but 0 with a traceback of its own, and restarts the work if it may. Status 0 would claim
success. So the launcher is ended by a signal that it leaves unhandled, which is silent and is not status 0.
"""

import os
import signal
import sys
from pathlib import Path

from unshortcut.progress import log


def leave(status: int) -> int:
    """The status for this process to exit with, once the output is written. One rank on each machine speaks for all."""
    if not _parent_is_torchrun():
        return status
    if os.environ.get("LOCAL_RANK") != "0":
        return 0
    log.warning("The output is written. Under torchrun, a missed goal is status %d.", 128 + signal.SIGUSR2)
    sys.stdout.flush()
    os.kill(os.getppid(), signal.SIGUSR2)
    return status


def _parent_is_torchrun() -> bool:
    """No other process is ever signalled, such as a script that lies between the two."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    try:
        words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")[:4]
    except OSError:
        return False
    return any(word.rpartition(b"/")[2] in (b"torchrun", b"torch.distributed.run") for word in words)
