"""The one verdict on a removal, of a class, a label or single images. docs/audit.md explains it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

from unshortcut.auditing.attacks.registry import ACCESSES, Access

# From the worst to the best.
VERDICTS = ("remembered", "hidden", "damaged", "inconclusive", "no-reference", "forgotten")

# The accuracy on a class, in percent, above which the model still predicts it.
REMEMBERED_ABOVE = 10.0
# Points of accuracy that what stays may lose, beyond sampling error.
DAMAGE_ALLOWANCE = 5.0
# The chance that any of an audit's comparisons calls an honest retraining `hidden`.
FALSE_POSITIVES = 0.025
# Standard errors in a one-sided test at 5%, and so in half of a 90% interval.
ONE_SIDED = 1.645


class Verdict(NamedTuple):
    verdict: str
    reason: str


@dataclass(frozen=True)
class Lead:
    """How much more an attack finds in the model than in the references, which never saw what was removed."""

    attack: str
    points: float
    error: float
    # A lead above the margin exposes the model, and `finding` then says how.
    margin: float
    finding: str
    # Set where the lead must be shown to be absent: the original's lead, and the largest that counts as none.
    original: float | None = None
    tolerance: float = math.inf


@dataclass(frozen=True)
class Findings:
    """What an audit found about one removal under one access. Each text is a sentence, or None if it does not hold."""

    remembered: str | None = None
    # What a replay settles: `forgotten`, or the best verdict that it leaves possible.
    proof: Verdict | None = None
    unchanged: str | None = None
    leads: Sequence[Lead] = ()
    damage: str | None = None
    # Why the attacks cannot pass the model, whatever they find.
    obstacle: str | None = None


def judge(found: Findings) -> Verdict:
    if found.remembered:
        return Verdict("remembered", found.remembered)
    if found.proof and found.proof.verdict == "forgotten":
        return found.proof
    return worst(filter(None, (found.proof, _by_attacks(found))))


def _by_attacks(found: Findings) -> Verdict:
    if exposing := [lead for lead in found.leads if lead.points > lead.margin]:
        return Verdict("hidden", exposing[0].finding)
    for verdict, reason in (("hidden", found.unchanged), ("damaged", found.damage), ("inconclusive", found.obstacle)):
        if reason:
            return Verdict(verdict, reason)
    if not found.leads:
        return Verdict("no-reference", "Only a replay, or a model that never saw it, can show whether it is gone.")
    tested = [lead for lead in found.leads if lead.original is not None]
    if not tested:
        return Verdict("inconclusive", "No attack exposes it, but without the original nothing shows that one could.")
    if doubt := next(filter(None, map(_not_equivalent, tested)), None):
        return Verdict("inconclusive", doubt)
    return Verdict("forgotten", "Under attack, the model matches one that never saw it, and the original does not.")


def _not_equivalent(lead: Lead) -> str | None:
    """An equivalence test: the lead's 90% interval must reach 0, and end below the original's and the tolerance."""
    assert lead.original is not None
    half = ONE_SIDED * lead.error
    if lead.original <= half:
        return "Even the original cannot be told from the reference, so the attacks cannot show a removal."
    if lead.points > half:
        return "The attacks find more than in a model that never saw it, though not clearly."
    if lead.points + half >= min(lead.original, lead.tolerance):
        return "No attack exposes it, but the test is not precise enough to rule out a leak."
    return None


def margin(error: float, comparisons: int) -> float:
    """The lead that chance gives too rarely, when an audit makes this many comparisons."""
    return error * NormalDist().inv_cdf(1 - FALSE_POSITIVES / comparisons)


def damage(what: str, ours: float, theirs: float, error: float, role: str) -> str | None:
    if theirs - ours <= DAMAGE_ALLOWANCE + ONE_SIDED * error:
        return None
    return f"Accuracy on {what} is {ours:.1f}%, against {theirs:.1f}% for the {role} model."


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda each: VERDICTS.index(each.verdict))


def accesses_within(audited: Access) -> tuple[Access, ...]:
    return ACCESSES[: ACCESSES.index(audited) + 1]


def summary(found: Mapping[Access, Verdict]) -> dict[str, Any]:
    """audit.json's `verdict`, `reason`, `access` and `reasons`. Whoever holds the weights can query the model too."""
    # On a tie, the reason for the stronger access says more.
    found = {access: worst(found[each] for each in reversed(accesses_within(access))) for access in found}
    verdict, reason = found[max(found, key=ACCESSES.index)]
    by_access = {access: found[access].verdict if access in found else None for access in ACCESSES}
    reasons = {access: each.reason for access, each in found.items()}
    return {"verdict": verdict, "reason": reason, "access": by_access, "reasons": reasons}


def overall(parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The summary of several removals' summaries. Its reasons name the worst, unless all say the same."""
    found = {}
    for access in next(iter(parts.values()))["reasons"]:
        each = {name: Verdict(part["access"][access], part["reasons"][access]) for name, part in parts.items()}
        named = (Verdict(verdict, f"{name}: {reason}") for name, (verdict, reason) in each.items())
        found[access] = worst(named if len(set(each.values())) > 1 else each.values())
    return summary(found)
