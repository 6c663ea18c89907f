"""`--require`: conditions on an audit's result, for a gate in CI."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Any

from unshortcut.auditing.attacks.registry import described_attacks
from unshortcut.catalogue import catalogue, value_at
from unshortcut.errors import InputError, unknown

FORGOTTEN = "forgotten"
# Figures of the audit as a whole, beside the audited model's.
OF_AUDIT = ("duplicates.count", "images.auc", "images.tpr_at_1")
_OPERATORS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(rf"\s*([\w.]+)\s*({'|'.join(_OPERATORS)})\s*(\S+?)\s*%?\s*")
_GAPS = ("demographic_parity", "equalized_odds", "accuracy_gap")


@dataclass(frozen=True)
class Requirement:
    text: str
    key: str = "verdict"
    relation: str = "=="
    bound: float | str = FORGOTTEN

    def checked(self, audit: dict[str, Any]) -> dict[str, Any]:
        """An undefined figure never meets a requirement. Nor does a gap of a model that gives only one answer."""
        figures = audit["models"]["model"]
        sources = (
            (audit,) if self.key in ("verdict", *OF_AUDIT) else (figures, value_at(audit, "diagnosis.models.model"))
        )
        value = next((found for source in sources if (found := value_at(source, self.key)) is not None), None)
        is_hollow = self.key.endswith(_GAPS) and figures.get("only_answer") is not None
        met = value is not None and not is_hollow and _OPERATORS[self.relation](value, self.bound)
        return {"require": self.text, "value": value, "met": bool(met)}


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
