"""What a table can show. A key is a dotted path into a cell's figures."""

from typing import NamedTuple


class Column(NamedTuple):
    title: str
    better: str
    # None for words, which are counted over the seeds instead of averaged.
    digits: int | None = 1


_ON_EITHER_SPLIT = {
    "accuracy": Column("Accuracy", "higher"),
    "balanced_accuracy": Column("Balanced accuracy", "higher"),
    "retain_accuracy": Column("RA", "higher"),
    "forget_accuracy": Column("FA", "as retrained"),
    "forget_aligned_accuracy": Column("FA aligned", "lower"),
    "forget_conflicting_accuracy": Column("FA conflicting", "lower"),
    "forget_gap": Column("Gap", "lower"),
    "forget_max_group_accuracy": Column("WGA", "lower"),
    "aligned_accuracy": Column("Aligned", "higher"),
    "conflicting_accuracy": Column("Conflicting", "higher"),
    "worst_group_accuracy": Column("Worst group", "higher"),
    "demographic_parity": Column("DP gap", "lower"),
    "equalized_odds": Column("EO gap", "lower"),
    "mia_auc": Column("MIA AUC", "near 0.5", 2),
    "mia_attacker_auc": Column("MIA attacker AUC", "near 0.5", 2),
    "mia_member_rate": Column("MIA member rate", "as retrained"),
}

COLUMNS = {
    **_ON_EITHER_SPLIT,
    **{f"train.{key}": each._replace(title=f"{each.title}, train") for key, each in _ON_EITHER_SPLIT.items()},
    **{
        f"recovery.{name}": Column(name.title(), "as retrained") for name in ("rebias", "prototype", "probe", "relearn")
    },
    "attribute_probe": Column("Attribute probe", "as retrained"),
    "drops.demographic_parity": Column("DP drop", "higher"),
    "drops.equalized_odds": Column("EO drop", "higher"),
    "co_bum.score": Column("Co-BUM", "higher", 2),
    **{
        f"co_bum.components.{name}": Column(name.title(), "higher", 2)
        for name in ("utility", "fairness", "privacy", "quality", "efficiency")
    },
    "seconds": Column("Seconds", "lower"),
    "verdict": Column("Verdict", "forgotten", None),
    "goal": Column("Goal", "met", None),
}
