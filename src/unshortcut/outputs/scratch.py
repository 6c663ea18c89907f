"""Private temporary folders that go when the run ends, even if it is killed."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

# Its standard input ends when the run does, whatever ended the run.
_REMOVER = "import sys; sys.stdin.buffer.read(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"


class Scratch:
    """A folder of mode 700. It is removed by `remove`, at the end of a `with` block, or when this object is dropped.

    A killed process can remove nothing, so a small second process waits to do it, as in `multiprocessing`.
    """

    def __init__(self, parent: Path | None = None, prefix: str = "unshortcut-") -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
        remover = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REMOVER, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.remove = weakref.finalize(self, _remove, self.path, remover, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove(path: Path, remover: subprocess.Popen[bytes], owner: int) -> None:
    # A forked worker has a copy of the object, and its parent still needs the folder.
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
        with remover:
            remover.kill()
