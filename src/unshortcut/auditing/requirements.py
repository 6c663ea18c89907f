"""`--require`: conditions on an audit's result, for a gate in CI."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from unshortcut.auditing.attacks.registry import described_attacks
from unshortcut.catalogue import catalogue, value_at
from unshortcut.errors import InputError, unknown

FORGOTTEN = "forgotten"
# Figures of the audit as a whole, beside the audited model's.
OF_AUDIT = ("duplicates.count", "images.auc", "images.tpr_at_1", "reliance")
_OPERATORS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(rf"\s*([\w.]+)\s*({'|'.join(_OPERATORS)})\s*(\S+?)\s*%?\s*")

# Patterns of the figures' keys. The verdict weighs its own evidence, and `train.` figures ask for training rows.
EVERY_FIGURE = r"(?!verdict|duplicates).*"
ON_SCORED_ROWS = r"(?!verdict|duplicates|train\.|val\.).*"
GAPS = r".*(demographic_parity|equalized_odds|accuracy_gap)"
OF_GROUPS = (
    rf"(?!train\.)({GAPS}|.*(group|aligned|conflicting)_accuracy|forget_gap|co_bum.*|.*attribute_probe|sensitivity.*)"
)


class BlindSpot(NamedTuple):
    """Why the figures whose keys match a pattern cannot meet a condition, whatever their values."""

    keys: str
    reason: str


@dataclass(frozen=True)
class Requirement:
    text: str
    key: str = "verdict"
    relation: str = "=="
    bound: float | str = FORGOTTEN

    def checked(
        self, audit: dict[str, Any], blind_spots: Sequence[BlindSpot], without_copies: dict[str, Any] | None
    ) -> dict[str, Any]:
        """`without_copies` are the model's figures on the scored images that are no copies of training images."""
        figures = audit["models"]["model"]
        sources = (
            (audit,) if self.key in ("verdict", *OF_AUDIT) else (figures, value_at(audit, "diagnosis.models.model"))
        )
        value = next((found for source in sources if (found := value_at(source, self.key)) is not None), None)
        reason = next((each.reason for each in blind_spots if re.fullmatch(each.keys, self.key)), None)
        if self._holds(value) and (other := value_at(without_copies, self.key)) is not None and not self._holds(other):
            reason = reason or f"Without the copies of training images, it is {other}."
        return {"require": self.text, "value": value, "met": self._holds(value) and not reason, "reason": reason}

    def _holds(self, value: Any) -> bool:
        return value is not None and bool(_OPERATORS[self.relation](value, self.bound))


def parse_requirement(text: str) -> Requirement:
    if text.strip() == FORGOTTEN:
        return Requirement(text)
    wrong = InputError(
        f"--require takes {FORGOTTEN}, or a figure and a bound such as 'worst_group_accuracy>=70' "
        f"(in quotes, since a shell reads > itself), but got {text!r}."
    )
    if not (parts := _FORM.fullmatch(text)):
        raise wrong
    key, relation, number = parts.groups()
    known = [*catalogue(described_attacks("weights")), *OF_AUDIT]
    if key not in known:
        raise unknown("figure in --require", key, known)
    try:
        bound = float(number)
    except ValueError:
        raise wrong from None
    if not math.isfinite(bound):
        raise wrong
    return Requirement(text, key, relation, bound)
