"""The search for cues in the pixels: each class against the rest, or the rows of an attribute against the rest."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.discovery.cues import surroundings
from unshortcut.discovery.cues.borders import Border, find_border
from unshortcut.discovery.cues.casts import Cast, find_cast
from unshortcut.discovery.cues.looks import Look, find_looks
from unshortcut.discovery.cues.marks import Mark, find_mark
from unshortcut.discovery.cues.traits import Trait
from unshortcut.discovery.experiment import run_experiment
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.pixels import has_background
from unshortcut.discovery.scene import Detect, Scene
from unshortcut.discovery.separation import split_at
from unshortcut.progress import track

COMPARED_IMAGES = 192
MIN_IMAGES = 12
SURROUND_IMAGES = 1000
TESTED_CARRIERS = 64


def find_in_classes(scene: Scene) -> list[Finding]:
    """Tested findings. One that only mirrors a stronger one, as with two classes, is left out."""
    train, findings = scene.train, []
    rest = train.sample_evenly(train.labels, 2 * COMPARED_IMAGES, scene.generator)
    for output in track(train.labels.unique().tolist(), "Searching the classes"):
        findings += find_between(scene, train.of_classes([output]), rest[rest.labels != output], output)
    # A mark or a tint reaches the surroundings too, and is the better account.
    explained = {finding.output for finding in findings if finding.is_confirmed}
    if len(explained) < len(train.labels.unique()) - 1 or not explained:
        around = find_around(scene, train.labels, lambda label: None if label in explained else label)
        findings += [finding for _, finding in around]
    return _without_mirrors(findings, rest)


def find_between(scene: Scene, ours: Images, theirs: Images, output: int) -> list[Finding]:
    """What sets `ours` apart: at most one thing laid over them, and one quality of the whole picture."""
    ours, theirs = (each.sample(COMPARED_IMAGES, scene.generator) for each in (ours, theirs))
    if min(len(ours), len(theirs)) < MIN_IMAGES:
        return []
    marked, plain = scene.pictures(ours), scene.pictures(theirs)

    def tested(trait: Mark | Border | Cast | Look) -> Finding:
        return _tested(scene, trait, scene.detector(trait.shown_by), ours, theirs, output)

    mark, findings = find_mark(marked, plain, scene.generator), []
    exact, loose = (mark, None) if mark and mark.is_exact else (None, mark)
    if overlays := [(each, tested(each)) for each in (exact, find_border(marked, plain)) if each]:
        # A frame is both. Bars that differ from image to image pass for a mark too, but one that carries nothing.
        overlay, finding = overlays[0] if overlays[0][1].is_confirmed else overlays[-1]
        findings.append(finding)
        if (carries := overlay.shown_by(marked)).any():
            marked[carries] = overlay.remove(marked[carries])
    # A tint also lowers contrast, and grain passes for a loose mark. The one that the model follows most explains it.
    rivals = [tested(each) for each in (find_cast(marked, plain), *find_looks(marked, plain), loose) if each]
    return findings + sorted(rivals, key=lambda finding: finding.rank)[-1:]


def find_around(scene: Scene, targets: Tensor, output_of: Callable[[int], int | None]) -> Iterator[tuple[int, Finding]]:
    """The values of `targets`, one for each train image, that the surroundings alone give away.

    `output_of` names the class that a value stands for, or None to pass it over.
    """
    train = scene.train
    by_row = torch.zeros(train.total_rows, dtype=torch.long).index_put((train.rows,), targets)
    known = train.sample_evenly(targets, SURROUND_IMAGES, scene.generator)
    # On a plain background, all that lies outside the middle is the subject's own edge.
    if len(known) < 4 * MIN_IMAGES or not has_background(scene.pictures(known[:TESTED_CARRIERS])):
        return
    guess = surroundings.Guesser(scene, known, by_row[known.rows])
    guesses = guess(known)
    for value in targets.unique().tolist():
        is_ours, is_guessed, output = by_row[known.rows] == value, guesses == value, output_of(value)
        if output is None or not 0 < is_ours.sum() < len(known):
            continue
        if split_at(0.5, is_guessed[is_ours], is_guessed[~is_ours]).is_wider_than(surroundings.MIN_SHARE):
            sides = (known[side][:TESTED_CARRIERS] for side in (is_ours & is_guessed, ~is_ours & ~is_guessed))
            trait = surroundings.Surround(*map(scene.pictures, sides))
            yield value, _tested(scene, trait, partial(guess.gives, value), known[is_ours], known[~is_ours], output)


def _tested(scene: Scene, trait: Trait, detect: Detect, ours: Images, theirs: Images, output: int) -> Finding:
    carries, name = detect(ours), scene.name(output)
    shares = 100 * carries.float().mean().item(), 100 * detect(theirs).float().mean().item()
    description = f"{shares[0]:.0f}% of the images of {name} {trait.words}, against {shares[1]:.0f}% of the others"
    finding = Finding(trait.kind, output, name, "", trait.name, shares, detect, ours[carries][:TESTED_CARRIERS], trait)
    if carries.any():
        run_experiment(scene, finding)
    if finding.is_confirmed:
        carried = finding.evidence["carried"]
        outcome = f"with this added, the model says {name} for {carried['with_cue']:.0f}% of other classes' images"
        finding.description = f"{description}, and {outcome}, up from {carried['untouched']:.0f}%."
    else:
        finding.description = f"{description}, but the model does not clearly follow it."
    return finding


def _without_mirrors(findings: list[Finding], sample: Images) -> list[Finding]:
    """If one of two classes is grainy, the other seems blurred. The more specific account is kept."""
    kept: list[tuple[Finding, Tensor]] = []
    vague = ("blur", "surround")
    for finding in sorted(findings, key=lambda each: (each.is_confirmed, each.column not in vague, each.rank))[::-1]:
        assert finding.detect
        shown = finding.detect(sample)
        if isinstance(finding.trait, Mark) or all((shown == other).float().mean() > 0.25 for _, other in kept):
            kept.append((finding, shown))
    return [finding for finding, _ in kept]
