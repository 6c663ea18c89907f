"""Output folders that appear whole or not at all, and never over an input or a file of the user's."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from unshortcut.errors import InputError, first_line
from unshortcut.outputs import inventory


class OutputFolder:
    """Checks the destination at once, so that a bad `--out` costs no work.

    With `resumes`, the caller goes on in the folder that is there, and replaces nothing.
    """

    def __init__(
        self, path: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object] = (), resumes: bool = False
    ) -> None:
        self.path = Path(os.path.realpath(Path(path).expanduser()))
        self.overwrite = overwrite
        self._resumes = resumes
        self._is_locked = False
        try:
            self._check(inputs)
        except OSError as error:
            raise InputError(f"Cannot write --out {self.path}: {error.strerror}. Name another folder.") from error

    def _check(self, inputs: Iterable[object]) -> None:
        self.protect(inputs)
        if Path.cwd().is_relative_to(self.path):
            raise InputError(f"--out {self.path} holds the current folder. Name a new folder.")
        if not self._resumes:
            self._refuse_existing()
        parent = next(folder for folder in self.path.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Cannot write --out {self.path}: {parent} is not a writable folder.")

    def protect(self, inputs: Iterable[object]) -> None:
        """Refuse a destination that holds any of these paths, even with `overwrite`."""
        if not self.path.exists():
            return
        for given in inputs:
            if not isinstance(given, str | os.PathLike):
                continue
            path = Path(given).expanduser()
            places = (path.resolve(), path.parent.resolve()) if path.is_symlink() else (path.resolve(),)
            if path.exists() and any(place.is_relative_to(self.path) for place in places):
                raise InputError(
                    f"--out {self.path} is or holds the input {given}, and inputs are never changed. "
                    "Name another folder."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when its process ends, even by SIGKILL."""
        if self._is_locked:
            yield
            return
        # Beside the folder, since the folder itself may be replaced.
        name = hashlib.sha256(os.fsencode(self.path.name.casefold())).hexdigest()[:16]
        file = self.path.with_name(f"{inventory.OUR_PREFIX}{name}.lock")
        lock = FileLock(file, timeout=0)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"--out {self.path} is in use by another run. Wait for it, or name another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write --out {self.path}: {error.strerror}. Name another folder.") from error
        self._is_locked = True
        try:
            yield
        finally:
            self._is_locked = False
            with suppress(OSError):
                file.unlink()
            lock.release()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder that becomes the destination if the block succeeds."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=inventory.OUR_PREFIX, dir=self.path.parent) as staging:
                new = Path(staging, "new")
                new.mkdir()
                yield new
                # safetensors makes its files private, and a server under another account could not load them.
                for file in new.rglob("*.safetensors"):
                    file.chmod(new.stat().st_mode & 0o666)
                inventory.start(new, inventory.contents(new))
                with self.locked():
                    self._swap_in(new, Path(staging, "old"))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Could not write {self.path}: {first_line(error)}. Free some space or name another folder."
            ) from error

    def _swap_in(self, new: Path, old: Path) -> None:
        self._refuse_existing()
        if self.path.exists():
            self.path.rename(old)
        try:
            new.rename(self.path)
        except BaseException:
            if old.exists():
                shutil.move(old, self.path)
            raise

    def _refuse_existing(self) -> None:
        # A file may be a part of an input, such as the weights in a model's folder.
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, and only a folder is ever replaced. Name a new folder.")
        if self.path.exists() and not self.overwrite:
            raise InputError(f"--out {self.path} exists. Name a new folder, or pass --overwrite.")
        if self.path.exists() and (theirs := inventory.foreign(self.path)):
            listed = ", ".join(map(repr, theirs[:5])) + (f" and {len(theirs) - 5:,} more" if len(theirs) > 5 else "")
            raise InputError(
                f"--out {self.path} holds what no earlier run wrote there, or what has changed since: {listed}. "
                "Your files are never changed, even with --overwrite. Move those away, or name another folder."
            )
