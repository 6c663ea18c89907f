"""The verdict on single images, with its reason. docs/forgetting-images.md explains the thresholds."""

from dataclasses import dataclass
from typing import Any

from unshortcut.metrics.estimates import Estimate

# How far from 0.5 an AUC may lie: this, or as far as chance takes it once in a hundred times.
AUC_ALLOWANCE, CHANCE = 0.05, 2.58
# Below these, chance alone moves the AUC as far as training does.
LEAST_IMAGES, LARGEST_ERROR = 20, 0.075
LEAST_TO_EXPOSE = 10
# Too many images stand out when they are this share of all, and chance is this unlikely to explain them.
TAIL_SHARE, TAIL_CHANCE = 0.05, 0.001
DAMAGE_ALLOWANCE = 5.0

Verdict = tuple[str, str]


@dataclass(frozen=True)
class MembershipResult:
    auc: Estimate
    # The AUC of the scores' sizes. It is high when some images lie above the references and others below.
    spread_auc: float
    tpr_at_1: float
    tpr_at_1_below: float
    exposed_count: int
    tail_chance: float

    def figures(self) -> dict[str, Any]:
        shown = ("spread_auc", "tpr_at_1", "tpr_at_1_below", "exposed_count")
        area, *interval = (round(each, 3) for each in self.auc)
        return {"auc": area, "auc_interval": interval} | {key: getattr(self, key) for key in shown}


@dataclass(frozen=True)
class ImageEvidence:
    count: int
    unjudged: int
    # The standard error of an AUC under chance.
    error: float
    references: int
    heals: bool
    is_original: bool = False
    now: MembershipResult | None = None
    healed: MembershipResult | None = None
    original: MembershipResult | None = None
    # Without the original: a reference's AUC by margin alone, on its own training images and on the removed ones.
    training_mark: float | None = None
    reference_mark: float = 0.5
    accuracy: float | None = None
    reference_accuracy: float | None = None
    accuracy_error: float = 0.0

    @property
    def allowance(self) -> float:
        return min(max(AUC_ALLOWANCE, CHANCE * self.error), 0.5)

    def figures(self) -> dict[str, Any]:
        now = self.now.figures() if self.now else {"auc": None, "tpr_at_1": None}
        others = {
            "healed": self.healed and self.healed.figures(),
            "original": self.original and self.original.figures(),
        }
        accuracies = {"accuracy": self.accuracy, "reference_accuracy": self.reference_accuracy}
        return {"count": self.count, **now, "allowance": self.allowance, **others, **accuracies}


def verdict_on(evidence: ImageEvidence) -> dict[str, Any]:
    verdict, reason = outputs = _for_outputs(evidence)
    if evidence.heals and verdict != "hidden" and evidence.count >= LEAST_TO_EXPOSE:
        if evidence.healed and (how := _exposure(evidence, evidence.healed)):
            verdict, reason = "hidden", f"After a short fine-tune on other images, {how}"
        elif verdict == "forgotten" and not evidence.healed:
            verdict, reason = "inconclusive", "The model's answers pass, but the test that fine-tunes it could not run."
    access = {"outputs": outputs[0], "weights": verdict if evidence.heals else None}
    return {"verdict": verdict, "reason": reason, "access": access}


def _for_outputs(evidence: ImageEvidence) -> Verdict:
    now = evidence.now
    if now and evidence.count >= LEAST_TO_EXPOSE and (how := _exposure(evidence, now)):
        return "hidden", how[0].upper() + how[1:]
    if not evidence.count:
        return "inconclusive", "DATA has no unseen images of the same classes to compare with. Add test rows."
    if evidence.count < LEAST_IMAGES or evidence.error > LARGEST_ERROR:
        return "inconclusive", (
            f"There are too few images to tell: it takes {LEAST_IMAGES} removed ones or more, and about as many "
            f"unseen ones of each of their classes. {evidence.count} were removed."
        )
    if not evidence.references:
        if evidence.is_original:
            return "hidden", "The model answers exactly as the original does, so nothing was removed."
        return "no-reference", "Only a model that never saw the images can show whether they are gone."
    assert now and evidence.accuracy is not None and evidence.reference_accuracy is not None
    if evidence.reference_accuracy - evidence.accuracy - 1.645 * evidence.accuracy_error > DAMAGE_ALLOWANCE:
        return "damaged", (
            f"The images do not stand out, but the model is right on {evidence.accuracy:.1f}% of test images, "
            f"against {evidence.reference_accuracy:.1f}% for a model that never saw them."
        )
    if doubt := _doubt(evidence, now):
        return "inconclusive", doubt
    return "forgotten", (
        f"The {evidence.count:,} images cannot be told from ones that the model never saw: the AUC is "
        f"{now.auc.value:.2f} ({now.auc.low:.2f} to {now.auc.high:.2f}), where guessing gives 0.50"
        + (f" and the original {evidence.original.auc.value:.2f}." if evidence.original else ".")
    )


def _exposure(evidence: ImageEvidence, attack: MembershipResult) -> str | None:
    area, allowance = attack.auc.value, evidence.allowance
    if abs(area - 0.5) > allowance:
        return (
            f"the model is {'more' if area > 0.5 else 'less'} sure of these images than a model that never saw them, "
            f"which gives them away: the AUC is {area:.2f} and should be within {allowance:.2f} of 0.50."
        )
    is_tail = attack.tail_chance < TAIL_CHANCE and attack.exposed_count > TAIL_SHARE * evidence.count
    if is_tail or attack.spread_auc - 0.5 > allowance + AUC_ALLOWANCE:
        return (
            "the model's answers on these images lie further from those of a model that never saw them than chance "
            f"explains: {attack.exposed_count} of {evidence.count:,} stand out."
        )
    return None


def _doubt(evidence: ImageEvidence, now: MembershipResult) -> str | None:
    """A test that would have passed the original too shows nothing."""
    if evidence.unjudged:
        return f"{evidence.unjudged:,} of the images could not be judged. Add test images of their classes."
    if evidence.original:
        before = evidence.original.auc.value
        if abs(before - 0.5) <= evidence.allowance:
            return (
                f"Even the original cannot be told from the reference on these images (AUC {before:.2f}), so the test "
                "cannot show a removal. Check that the original was trained on them, and the reference was not."
            )
        if abs(before - 0.5) - abs(now.auc.value - 0.5) < 1.645 * evidence.error:
            return f"The AUC, {now.auc.value:.2f}, is not clearly nearer to 0.50 than the original's {before:.2f}."
        return None
    if evidence.training_mark is None or evidence.training_mark - 0.5 <= evidence.allowance + evidence.error:
        return "Training leaves too faint a mark on images for this test to be sure of seeing it. Pass --original."
    if evidence.reference_mark - 0.5 > min(evidence.allowance, (evidence.training_mark - 0.5) * 2 / 3):
        return "The reference is so sure of these images that it may have been trained on them. Pass --original."
    return None
