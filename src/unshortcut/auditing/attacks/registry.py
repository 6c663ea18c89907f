"""The one list of attacks, which feeds the verdict, the report, the benchmarks and the contract test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from unshortcut.auditing.classes.attack_inputs import AttackInputs

Access = Literal["outputs", "weights"]
ACCESSES: tuple[Access, ...] = ("outputs", "weights")
# Scores of shape (tries, scored images, classes to forget). Higher means more like the class.
Run = Callable[[AttackInputs], Tensor]


@dataclass(frozen=True)
class Attack:
    name: str
    access: Access
    run: Run
    # The standard deviation of its partial AUC between retrainings from random weights, in variance_stabilised points.
    spread: float

    @property
    def summary(self) -> str:
        return (self.run.__doc__ or "").partition("\n")[0]


ATTACKS: dict[str, Attack] = {}


def attack(name: str, access: Access, spread: float = 6.0) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        if name in ATTACKS:
            raise ValueError(f"Two attacks are named {name!r}.")
        ATTACKS[name] = Attack(name, access, run, spread)
        return run

    return register


def attacks_with(access: Access) -> list[Attack]:
    """The attacks open to this access, those on outputs first. Whoever holds the weights can query the model too."""
    open_to = ACCESSES[: ACCESSES.index(access) + 1]
    return [each for kind in open_to for each in ATTACKS.values() if each.access == kind]


def described_attacks(access: Access) -> list[dict[str, str]]:
    return [{"name": each.name, "access": each.access, "summary": each.summary} for each in attacks_with(access)]
