"""A destination: what is checked before the work, and how the finished work takes its place."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from unshortcut.errors import InputError, first_line
from unshortcut.outputs import inventory
from unshortcut.outputs.scratch import Scratch

PathLike = str | os.PathLike[str]
# Processes that start together, as under torchrun, each try the lock for a moment.
_LOCK_SECONDS = 0.3


class OutputFolder:
    """Checks the destination at once, so that a bad `--out` costs no work.

    With `resumes`, the caller goes on in the folder that is there, and replaces nothing.
    A `private` folder can be read by its owner alone. Any other keeps the permissions of the one it replaces.
    """

    def __init__(
        self,
        path: PathLike,
        overwrite: bool,
        inputs: Iterable[object] = (),
        resumes: bool = False,
        *,
        private: bool = False,
    ) -> None:
        self.path = Path(os.path.realpath(Path(path).expanduser()))
        self.overwrite, self.is_private = overwrite, private
        self._resumes, self._is_locked = resumes, False
        self._name = f"{'the private store' if private else '--out'} {self.path}"
        self._key = inventory.OUR_PREFIX + hashlib.sha256(os.fsencode(self.path.name.casefold())).hexdigest()[:16]
        with self._reaching():
            # Such a folder cannot be renamed, so its entries are replaced one by one.
            self._in_place = self.path.is_dir() and (_is_mount(self.path) or not os.access(self.path.parent, os.W_OK))
            self._workplace = self.path if self._in_place else self.path.parent
            self._found = self._state()
            self._check(inputs)

    def private_store(self, path: PathLike | None = None, inputs: Iterable[object] = ()) -> "OutputFolder":
        """The private folder that goes with this one: at `path`, or by default `OUT.private` beside it."""
        if path is None and self._in_place:
            raise InputError(
                f"--out {self.path} is a mount point, or its parent is read-only, so the private store cannot be kept "
                f"beside it. Use --out {self.path / 'model'}, or name a lasting folder with --private."
            )
        store = OutputFolder(f"{self.path}.private" if path is None else path, self.overwrite, inputs, private=True)
        if store.path.is_relative_to(self.path) or self.path.is_relative_to(store.path):
            raise InputError(
                f"--out {self.path} may be published and the private store {store.path} may not, so neither can be "
                "inside the other. Name two separate folders."
            )
        return store

    def protect(self, inputs: Iterable[object]) -> None:
        """Refuse a destination that holds any of these paths, even with `overwrite`. Lists are looked into."""
        if not self.path.exists():
            return
        for given in inputs:
            if isinstance(given, list | tuple):
                self.protect(given)
            # Unlike Path.exists, this is also false for text that can be no path.
            elif isinstance(given, str | os.PathLike) and os.path.exists(path := Path(given).expanduser()):  # noqa: PTH110
                places = (path.resolve(), path.parent.resolve()) if path.is_symlink() else (path.resolve(),)
                if any(place.is_relative_to(self.path) for place in places):
                    raise self._refusal(
                        f"is or holds the input {given}, and inputs are never changed. Name another folder."
                    )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when its process ends, even by SIGKILL."""
        if self._is_locked:
            yield
            return
        with self._reaching():
            self._workplace.mkdir(parents=True, exist_ok=True)
            lock = self._acquire()
        self._is_locked = True
        try:
            # Only a run that held this lock made these, and only a power cut or a killed container leaves them.
            for stale in self._workplace.glob(f"{self._key}.new-*"):
                shutil.rmtree(stale, ignore_errors=True)
            yield
        finally:
            self._is_locked = False
            with suppress(OSError):
                self._own("lock").unlink()
            lock.release()

    @property
    def resume_folder(self) -> Path:
        """Where `resuming` keeps a run's state. It need not exist."""
        return self._own("resume")

    @contextmanager
    def resuming(self) -> Iterator[Path]:
        """Keep other runs out, and yield a private folder that outlasts a kill. It goes when the output is written."""
        with self.locked():
            with self._reaching():
                self.resume_folder.mkdir(0o700, exist_ok=True)
            try:
                yield self.resume_folder
            finally:
                with suppress(OSError):
                    self.resume_folder.rmdir()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder that becomes the destination if the block succeeds."""
        with writing_together(self) as (folder,):
            yield folder

    def _own(self, suffix: str) -> Path:
        return self._workplace / f"{self._key}.{suffix}"

    def _acquire(self) -> FileLock:
        lock = FileLock(self._own("lock"), timeout=_LOCK_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise self._refusal("is in use by another run. Wait for it, or name another folder.") from None
        return lock

    def _check(self, inputs: Iterable[object]) -> None:
        self.protect(inputs)
        if Path.cwd().is_relative_to(self.path):
            raise self._refusal("holds the current folder. Name a new folder.")
        if self._own("lock").exists():
            self._acquire().release()
        if not self._resumes:
            self._refuse_existing()
        nearest = next(folder for folder in (self._workplace, *self._workplace.parents) if folder.exists())
        for folder in (nearest, self.path) if self.path.is_dir() else (nearest,):
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"Cannot write {self._name}: {folder} is not a writable folder.")

    def _state(self) -> tuple[int, int] | None:
        """What changes whenever a run writes the destination."""
        listed = self.path / inventory.LIST_FILE
        return (listed.stat().st_ino, listed.stat().st_mtime_ns) if listed.is_file() else None

    def _refuse_existing(self) -> None:
        if not self.path.exists():
            return
        # A file may be a part of an input, such as the weights in a model's folder.
        if not self.path.is_dir():
            raise self._refusal("is a file, and only a folder is ever replaced. Name a new folder.")
        if self._state() not in (self._found, None):
            raise self._refusal("was written by another run after this one began. Name another folder.")
        # A mount point cannot help existing.
        if not self.overwrite and (not self._in_place or self._entries()):
            raise self._refusal("exists. Name a new folder, or pass --overwrite.")
        if theirs := inventory.foreign(self.path):
            listed = ", ".join(map(repr, theirs[:5])) + (f" and {len(theirs) - 5:,} more" if len(theirs) > 5 else "")
            raise self._refusal(
                f"holds what no earlier run wrote there, or what has changed since: {listed}. "
                "Your files are never changed, even with --overwrite. Move those away, or name another folder."
            )

    def _entries(self) -> list[Path]:
        """What a swap in place takes away."""
        found = self.path.iterdir()
        return [each for each in found if not each.name.startswith(self._key) and not inventory.is_system(each)]

    def _prepare(self, scratch: Path) -> Path:
        new = scratch / "new"
        new.mkdir(0o700 if self.is_private else 0o777)
        if self.path.exists() and not self.is_private:
            with suppress(PermissionError):
                os.chown(new, -1, self.path.stat().st_gid)
            # This copies access control lists too.
            shutil.copystat(self.path, new)
        return new

    def _seal(self, new: Path) -> None:
        inventory.start(new, inventory.contents(new))
        usual = (new / inventory.LIST_FILE).stat().st_mode
        for file in (each for each in new.rglob("*") if each.is_file() and not each.is_symlink()):
            # safetensors makes its files private, and a server under another account could not load them.
            mode = usual if file.suffix == ".safetensors" else file.stat().st_mode
            old = self.path / file.relative_to(new)
            allowed = 0o600 if self.is_private else old.stat().st_mode | 0o600 if old.is_file() else mode
            if mode & allowed != file.stat().st_mode:
                file.chmod(mode & allowed & 0o777)

    def _swap_in(self, new: Path, undo: ExitStack) -> Path:
        """Returns the folder that now holds what was replaced. `undo` can put that back."""

        def move(source: Path, target: Path) -> None:
            source.rename(target)
            undo.callback(target.rename, source)

        present = self._entries() if self._in_place else filter(Path.exists, [self.path])
        # Not in the scratch folder, so that a kill between two of these moves deletes nothing.
        old = Path(tempfile.mkdtemp(prefix=f"{inventory.OUR_PREFIX}replaced-", dir=self._workplace))
        undo.callback(old.rmdir)
        for entry in present:
            move(entry, old / entry.name)
        if self.is_private and not any(inventory.contents(new)):
            return old
        if not self._in_place:
            move(new, self.path)
            return old
        if self.is_private:
            self.path.chmod(0o700)
        for entry in list(new.iterdir()):
            move(entry, self.path / entry.name)
        return old

    def _refusal(self, text: str) -> InputError:
        return InputError(f"{self._name[0].upper()}{self._name[1:]} {text}")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self._name}: {error.strerror}. Name another folder.") from error


@contextmanager
def writing_together(*outputs: OutputFolder) -> Iterator[list[Path]]:
    """Yield an empty folder for each output. If the block succeeds they all become their destinations, or none does.

    A private folder that is left empty is not made, and with `overwrite` the earlier one goes.
    """
    try:
        with ExitStack() as stack:
            staged = {}
            for output in outputs:
                stack.enter_context(output.locked())
                output._refuse_existing()
                staged[output] = output._prepare(stack.enter_context(Scratch(output._workplace, f"{output._key}.new-")))
            yield list(staged.values())
            for output, new in staged.items():
                if not output.is_private or any(new.iterdir()):
                    output._seal(new)
                output._refuse_existing()
            with ExitStack() as undo:
                replaced = [output._swap_in(new, undo) for output, new in staged.items()]
                undo.pop_all()
            for (output, new), old in zip(staged.items(), replaced, strict=True):
                old.rename(new.with_name("old"))
                shutil.rmtree(output.resume_folder, ignore_errors=True)
                output._found = output._state()
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Could not write {outputs[0].path}: {first_line(error)}. Free some space or name another folder."
        ) from error


def _is_mount(folder: Path) -> bool:
    """`os.path.ismount` misses a bind mount within one file system. No rename may cross one, even of a missing file."""
    missing = f"{inventory.OUR_PREFIX}{os.urandom(16).hex()}"
    try:
        (folder / missing).rename(folder.parent / missing)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return os.path.ismount(folder)
