"""The one error that users are meant to see, and helpers that word it."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class UserCodeError(InputError):
    """The user's own function failed. The command line prints the traceback of the cause."""


def unknown(kind: str, name: str, known: Iterable[str], fix: str = "") -> InputError:
    """An error for a name that is not among `known`, offering the nearest ones."""
    names = list(dict.fromkeys(known))
    if not names:
        return InputError(f"Unknown {kind} {name!r}: there are none to choose from. {fix}".strip())

    def likeness(other: str) -> float:
        ours, theirs = name.casefold(), other.casefold()
        return (ours in theirs) + difflib.SequenceMatcher(None, ours, theirs).ratio()

    nearest = ", ".join(map(repr, sorted(names, key=likeness, reverse=True)[:6]))
    return InputError(f"Unknown {kind} {name!r}. Nearest: {nearest}. {fix}".strip())


def require_extra(package: str, extra: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise InputError(
            f"{purpose} needs {package}, from the extra unshortcut[{extra}]. "
            f"In the project's folder, run: pip install '.[{extra}]'"
        )


def first_line(error: BaseException) -> str:
    """A library's error message, cut to one line."""
    if refusal := _hub_refusal(error):
        return refusal
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".:") if lines else type(error).__name__


def _hub_refusal(error: BaseException | None) -> str | None:
    """The hub's client begins with a status code, and says what to do further down. Libraries wrap its errors."""
    while error is not None:
        if type(error).__name__ == "GatedRepoError":
            return "the repository is gated, so accept its terms on the hub and log in with `hf auth login`"
        if type(error).__name__ == "RepositoryNotFoundError":
            return "the hub has no such repository; if it is private, log in with `hf auth login`"
        error = error.__cause__
    return None


def impostor(start: bytes) -> str | None:
    """What a file is, when its first bytes show a download that went wrong."""
    text = start.lstrip().lower()
    if not start:
        return "it is empty"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer (run `git lfs pull`)"
    if text.startswith((b"<!doctype html", b"<html")):
        return "it is an HTML page (download it again from the direct link)"
    return None
