"""The user's own functions. They are imported only where a command, a call or a suite names them."""

import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from unshortcut.datasets.decoder import random_states_kept, seed_all
from unshortcut.datasets.pictures import WHOLE, as_seen
from unshortcut.errors import InputError, UserCodeError, first_line
from unshortcut.models import computed
from unshortcut.models.classifier import Classifier
from unshortcut.models.loading import unwrapped
from unshortcut.models.torch_flags import callers_flags, using_flags

# The modules that `load` imported from the user's folder, each with the hash of its file at that time.
_imported: dict[str, tuple[Path, str]] = {}


@dataclass(frozen=True)
class UserCode:
    name: str
    function: Callable[..., Any]
    # Of its source, and of the user's other modules that it imports.
    digest: str

    def model_from(self, *arguments: Any, like: Classifier) -> Classifier:
        """Call it under the caller's flags, and check that it returns a model of the same classes as `like`."""
        try:
            with using_flags(callers_flags()), torch.enable_grad(), chdir(Path.cwd()):
                module = self.function(*arguments)
        except (Exception, SystemExit) as error:
            raise UserCodeError(f"{self.name} raised {type(error).__name__}: {first_line(error)}.") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.name} must return the model, an nn.Module, and returned {type(module).__name__}.")
        try:
            # The function may share layers with its next call's result, as it does a frozen backbone.
            module = unwrapped(module)
            model = Classifier(computed.deep_copy(module, module), like.example)
        except InputError as error:
            raise UserCodeError(f"The model that {self.name} returned cannot be used. {error}") from error
        if model.class_count != like.class_count:
            raise InputError(
                f"{self.name} returned a model with {model.class_count} outputs, and MODEL has {like.class_count}. "
                "Keep every output in its place, also that of a class without images."
            )
        return model

    def picture_from(self, picture: Image.Image, generator: torch.Generator) -> Image.Image:
        """Call it as an edit, on a copy. What it draws at random follows from `generator`."""
        try:
            with random_states_kept():
                seed_all(int(torch.randint(2**31, (), generator=generator)))
                edited = self.function(picture.copy())
        except (Exception, SystemExit) as error:
            raise UserCodeError(f"{self.name} raised {type(error).__name__}: {first_line(error)}.") from error
        if not isinstance(edited, Image.Image) or not min(edited.size):
            what = "an empty image" if isinstance(edited, Image.Image) else type(edited).__name__
            raise InputError(f"{self.name} must return the edited image, a PIL.Image, and returned {what}.")
        return as_seen(edited, WHOLE)


Code = str | Callable[..., Any] | UserCode


def is_code(method: object) -> bool:
    """Whether a method is the user's function, and not the name of one of ours."""
    return method is not None and (not isinstance(method, str) or ":" in method)


def load(code: Code, folder: Path | None = None) -> UserCode:
    """Take a function, or import `package.module:function` from `folder`, the current folder or the environment."""
    if isinstance(code, UserCode):
        return code
    if callable(code):
        named = code if hasattr(code, "__qualname__") else getattr(code, "func", type(code))
        return UserCode(f"{named.__module__}:{named.__qualname__}", code, _digest([_source(named)]))
    module_name, _, attribute = code.partition(":") if isinstance(code, str) else ("", "", "")
    if not (module_name and attribute):
        raise InputError(f"{code!r} names no function. Write package.module:function.")
    module_name = module_name.removesuffix(".py").replace(os.sep, ".")
    with _importing_from([path.resolve() for path in (folder, Path.cwd()) if path]):
        try:
            module = function = importlib.import_module(module_name)
            for part in attribute.split("."):
                function = getattr(function, part)
        except (Exception, SystemExit) as error:
            raise UserCodeError(
                f"Cannot import {code}: {first_line(error)}. Run from the folder that holds it, or install its package."
            ) from error
    if not callable(function):
        raise InputError(f"{code} is {type(function).__name__}, and a function is needed.")
    return UserCode(code, function, _digest([_source(each) for each in _own_modules(module)]))


def as_sequence(edits: Code | Sequence[Code] | None) -> Sequence[Code]:
    return [] if edits is None else [edits] if isinstance(edits, str) or not isinstance(edits, Sequence) else edits


def load_edits(edits: Code | Sequence[Code] | None) -> list[UserCode]:
    """Two lambdas have one name, so a repeated name gets a number."""
    codes = [load(each) for each in as_sequence(edits)]
    names = [each.name for each in codes]
    return [
        replace(each, name=f"{each.name} ({place + 1})") if each.name in names[:place] else each
        for place, each in enumerate(codes)
    ]


@contextmanager
def _importing_from(folders: list[Path]) -> Iterator[None]:
    """Python keeps a module once it is imported, so after an edit the user's modules are dropped and read again."""
    if any(_hash_of(file) != was or not _lies_in(file, folders) for file, was in _imported.values()):
        for name, (file, _) in _imported.items():
            sys.modules.pop(name, None)
            # Bytecode is trusted by the second and the size, which a quick edit can leave as they were.
            Path(cache_from_source(str(file))).unlink(missing_ok=True)
        _imported.clear()
    # They stay on the path, for what the function imports when it runs and for a DataLoader's workers.
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            if (own := _own_file(sys.modules[name])) and _lies_in(own, folders):
                _imported[name] = (own, _hash_of(own))


def _own_modules(start: Any) -> list[Any]:
    """`start`, and the modules of the user's own that it holds anything of, however indirectly."""
    found = [start]
    for module in found:
        for value in list(vars(module).values()):
            is_code = inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)
            if is_code and (home := inspect.getmodule(value)) not in found and _own_file(home):
                found.append(home)
    # A module that gives only constants leaves no other trace.
    names = {name for module in found for name in _source(module).replace(",", " ").split()}
    return found + [sys.modules[name] for name in sorted(names & _imported.keys()) if sys.modules[name] not in found]


def _own_file(module: Any) -> Path | None:
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    is_installed = _lies_in(file, [Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]])
    return file if file.suffix == ".py" and file.is_absolute() and not is_installed else None


def _lies_in(file: Path, folders: list[Path]) -> bool:
    return any(map(file.is_relative_to, folders))


def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def _hash_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _digest(sources: list[str]) -> str:
    return hashlib.sha256("\0".join(sorted(sources)).encode()).hexdigest()
