"""Every figure that an audit gives: its key, names, direction and unit. The terminal, the page, `--require` and
the benchmarks all read this one list."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

HIGHER, LOWER, AS_RETRAINED, NEAR_HALF = "higher", "lower", "as retrained", "near 0.5"
PERCENT, POINTS, RATIO = "%", "points", ""
CO_BUM_PARTS = ("utility", "fairness", "privacy", "quality", "efficiency")


class Figure(NamedTuple):
    """`key` is a dotted path into a model's figures. `short` heads a benchmark's column."""

    key: str
    title: str
    short: str
    better: str
    unit: str = PERCENT
    # What the page says under the title, if not the direction.
    note: str = ""

    @property
    def digits(self) -> int:
        return 2 if self.unit == RATIO else 1


_ON_ANY_SPLIT = (
    Figure("accuracy", "Accuracy", "Accuracy", HIGHER),
    Figure("balanced_accuracy", "Accuracy, mean of the classes", "Balanced accuracy", HIGHER),
    Figure("retain_accuracy", "Accuracy on what stays", "RA", HIGHER),
    Figure("forget_accuracy", "Accuracy on the forget set", "FA", AS_RETRAINED),
    Figure("forget_aligned_accuracy", "The class's aligned images", "FA aligned", LOWER),
    Figure("forget_conflicting_accuracy", "The class's conflicting images", "FA conflicting", LOWER),
    Figure("forget_gap", "Gap between those two", "Gap", LOWER, POINTS),
    Figure("forget_max_group_accuracy", "Higher of the two (CUPID's WGA)", "WGA", LOWER),
    Figure("aligned_accuracy", "Aligned images", "Aligned", HIGHER),
    Figure("conflicting_accuracy", "Conflicting images", "Conflicting", HIGHER),
    Figure("worst_group_accuracy", "Worst group", "Worst group", HIGHER),
    Figure("demographic_parity", "Demographic parity gap", "DP gap", LOWER, POINTS),
    Figure("equalized_odds", "Equalized odds gap", "EO gap", LOWER, POINTS),
    Figure("accuracy_gap", "Accuracy gap between attribute values", "Accuracy gap", LOWER, POINTS),
    Figure("mia_auc", "Membership AUC, by loss", "MIA AUC", NEAR_HALF, RATIO),
    Figure("mia_attacker_auc", "Membership AUC, trained attacker", "MIA attacker AUC", NEAR_HALF, RATIO),
    Figure("mia_member_rate", "Taken for members", "MIA member rate", AS_RETRAINED),
)
_OTHERS = (
    Figure("val.accuracy", "Accuracy, validation rows", "Accuracy, val", HIGHER),
    Figure("accuracy_without_duplicates", "Accuracy without the duplicates", "Accuracy, no duplicates", HIGHER),
    Figure("recovery.rebias_auc", "Rebias AUC", "Rebias AUC", AS_RETRAINED, RATIO),
    Figure("drops.demographic_parity", "Drop in the parity gap", "DP drop", HIGHER),
    Figure("drops.equalized_odds", "Drop in the odds gap", "EO drop", HIGHER),
    Figure("drops.accuracy_gap", "Drop in the accuracy gap", "Accuracy gap drop", HIGHER),
    Figure("biased_class.demographic_parity", "Parity gap, biased class", "Class DP gap", LOWER, POINTS),
    Figure("biased_class.equalized_odds", "Odds gap, biased class", "Class EO gap", LOWER, POINTS),
    Figure("drops.biased_class_demographic_parity", "Drop in that parity gap", "Class DP drop", HIGHER),
    Figure("drops.biased_class_equalized_odds", "Drop in that odds gap", "Class EO drop", HIGHER),
    Figure("co_bum.score", "Co-BUM (our components)", "Co-BUM", HIGHER, RATIO),
    *(Figure(f"co_bum.components.{part}", f"Co-BUM's {part}", part.title(), HIGHER, RATIO) for part in CO_BUM_PARTS),
    Figure("attribute_probe", "Probe reads the attribute", "Attribute probe", AS_RETRAINED),
    Figure("class_attribute_probe", "The same, on the class to forget", "Attribute probe, class", AS_RETRAINED),
    Figure("sensitivity.attribute", "Response to the attribute", "Attribute response", LOWER, RATIO),
    Figure("sensitivity.class", "Response to the class", "Class response", HIGHER, RATIO),
    Figure("sensitivity.ratio", "Attribute over class", "Response ratio", LOWER, RATIO),
)


def catalogue(attacks: Iterable[Mapping[str, str]] = ()) -> dict[str, Figure]:
    """By key. `attacks` are as audit.json lists them, each with a `name` and a `summary`."""
    on_train = (
        each._replace(key=f"train.{each.key}", title=f"{each.title}, training rows", short=f"{each.short}, train")
        for each in _ON_ANY_SPLIT
    )
    recovered = (
        Figure(f"recovery.{each['name']}", f"Attack: {each['name']}", each["name"].capitalize(), AS_RETRAINED)._replace(
            note=each["summary"]
        )
        for each in attacks
    )
    return {each.key: each for each in (*_ON_ANY_SPLIT, *recovered, *on_train, *_OTHERS)}


def section_of(figures: Any, key: str) -> tuple[Mapping[str, Any], str]:
    """The object that holds a dotted key's last part, and that part. It is empty if the path leads nowhere."""
    *sections, last = key.split(".")
    for section in sections:
        figures = figures.get(section) if isinstance(figures, Mapping) else None
    return figures if isinstance(figures, Mapping) else {}, last


def value_at(figures: Any, key: str) -> Any:
    section, last = section_of(figures, key)
    return section.get(last)
