"""Findings that part the same images become one conclusion."""

from dataclasses import replace

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.discovery.experiment import MIN_REAL_GAP, compare_real, held_out
from unshortcut.discovery.facts import FILE_FACTS
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.scene import Scene

# The correlation from which two findings part the same images.
ALIKE = 0.7


def correlation(first: Tensor, second: Tensor) -> float:
    return torch.stack([first, second]).double().corrcoef()[0, 1].nan_to_num().item()


def concluded(scene: Scene, findings: list[Finding], sample: Images) -> list[Finding]:
    """Strongest first."""
    groups: list[tuple[Tensor, list[Finding]]] = []
    # Each member's images, turned to the side of its group's first, with that group.
    known: list[tuple[Tensor, list[Finding]]] = []
    for finding in sorted(findings, key=_precedence, reverse=True):
        shown = finding.detect(sample)
        alike = [(correlation(shown, other), members) for other, members in known]
        closeness, members = max(alike, key=lambda pair: abs(pair[0]), default=(0.0, []))
        # If one of two classes is grainy, the other seems blurred. But each may have a mark of its own.
        if closeness <= -ALIKE and finding.cue and finding.kind != "mark":
            continue
        if closeness >= ALIKE or (closeness <= -ALIKE and not finding.cue):
            members.append(finding)
            known.append((shown == (closeness > 0), members))
        elif not _is_the_rest(finding, shown, groups):
            groups.append((shown, [finding]))
            known.append(groups[-1])
    return sorted((_conclusion(scene, members) for _, members in groups), key=lambda each: each.rank, reverse=True)


def _precedence(finding: Finding) -> tuple[object, ...]:
    """Narrow kinds first. But bars that differ each time pass for a mark too, and for one that carries nothing."""
    kind = finding.cue_kind
    order = 100 if kind is None else kind.order if finding.is_confirmed or not kind.is_exact else -kind.order
    return finding.is_confirmed, -order, finding.rank


def _is_the_rest(finding: Finding, shown: Tensor, groups: list[tuple[Tensor, list[Finding]]]) -> bool:
    """If one class is drawn and one painted, the third has the style of being neither."""
    styles = [other for other, members in groups if members[0].kind == "style" and members[0].is_confirmed]
    return (
        bool(finding.cue and finding.kind != "mark" and styles)
        and correlation(shown, torch.stack(styles).any(0)) <= -ALIKE
    )


def _conclusion(scene: Scene, members: list[Finding]) -> Finding:
    facts = [each for each in members if "fact" in each.evidence]
    if len(facts) < 2:
        # A style that outlasts the removal of a mark or a tint, and has more effect, is the fuller account.
        styles = (each for each in members if each.kind == "style" and each.is_confirmed)
        lead = next((each for each in styles if (each.effect or 0) > (members[0].effect or 0)), members[0])
        conclusion = replace(lead, parts=[each for each in members if each is not lead])
        if "real" not in conclusion.evidence:
            compare_real(scene, conclusion, held_out(scene, conclusion.output))
        return conclusion
    lead = members[0]
    # A file's header tells its source more surely than its pixels do.
    surest = max(
        (each for each in members if each.output == lead.output and not each.is_column),
        key=lambda each: each.shares[0] - each.shares[1],
        default=facts[0],
    )
    names = [FILE_FACTS[each.evidence["fact"]].partition(" (")[0] for each in facts]
    description = (
        f"{surest.shares[0]:.0f}% of the images of {surest.label} seem to come from another source, against "
        f"{surest.shares[1]:.0f}% of the others: they differ in {', '.join(names[:-1])} and {names[-1]}."
    )
    source = Finding(
        "source", surest.output, surest.label, description, "source", surest.shares, surest.detect, surest.examples
    )
    source.parts, source.exhibits = members, lead.exhibits
    source.evidence = {key: value for key, value in lead.evidence.items() if key in ("carried", "removed")}
    gap = compare_real(scene, source, held_out(scene, source.output))
    effects = [each.effect for each in members if each.effect is not None] + [gap] * bool(gap)
    source.effect, source.is_confirmed = max(effects, default=None), lead.is_confirmed or gap >= MIN_REAL_GAP
    if lead.cue:
        source.description += f" {lead.description}"
    return source
