"""What a run assumed, left unchecked or missed. Each kind is declared once, and its effect decides the exit status."""

from typing import Any, Literal, NamedTuple

from unshortcut.errors import InputError
from unshortcut.progress import log

# Information leaves the status at 0, a missed goal makes it 3, and a refusal 2.
Effect = Literal["info", "missed", "refused"]


class Kind(NamedTuple):
    name: str
    effect: Effect


KINDS: dict[str, Kind] = {}


def caveat(name: str, effect: Effect = "info") -> Kind:
    """Declare a kind, beside the code that raises it. Whatever admits a wrong result is never `info`."""
    if name in KINDS:
        raise ValueError(f"Two kinds of caveat are named {name!r}.")
    KINDS[name] = Kind(name, effect)
    return KINDS[name]


class Notes(dict[str, Kind]):
    """A run's caveats, as sentences with their kinds. Each is told to the user at once, and kept for the record."""

    def add(self, kind: Kind, text: str) -> None:
        if kind.effect == "refused":
            raise InputError(text)
        if text not in self:
            self[text] = kind
            # A missed goal is told with the result.
            if kind.effect == "info":
                log.warning(text)

    @property
    def missed(self) -> list[str]:
        return [text for text, kind in self.items() if kind.effect == "missed"]

    @property
    def described(self) -> dict[str, Any]:
        """The keys `notes` and `caveats` of a record, an audit or a discovery."""
        caveats = [{"kind": kind.name, "effect": kind.effect, "text": text} for text, kind in self.items()]
        return {"notes": list(self), "caveats": caveats}
