"""The search that `discover` and `debias` share: each class against the rest, for every kind of cue."""

from collections.abc import Callable, Collection
from functools import partial

import torch

from unshortcut.caveats import Notes, caveat
from unshortcut.datasets.images import Images
from unshortcut.discovery.conclusions import concluded
from unshortcut.discovery.cues.registry import COMPARED_IMAGES, CUE_KINDS, CueKind, Sides, VisualCue
from unshortcut.discovery.experiment import run_experiment
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.properties import find_properties
from unshortcut.discovery.scene import Scene
from unshortcut.numerics.linear_models import standardised
from unshortcut.progress import track

NO_PICTURES = caveat("inputs-are-no-pictures")
SMALL_CLASSES = caveat("classes-too-small-to-search")
SCREENED = caveat("classes-screened")

MIN_IMAGES = 12
# The images that pass through a network, over all classes.
FEATURED_IMAGES = 800
MAX_CLASSES, SCREENED_IMAGES = 50, 24


def find_shortcuts(scene: Scene, notes: Notes) -> list[Finding]:
    """Tested findings, strongest first. Those that part the same images are one."""
    findings, train = list(find_properties(scene)), scene.train
    pool = train.sample_evenly(train.labels, FEATURED_IMAGES, scene.generator)
    if scene.scale is None:
        notes.add(NO_PICTURES, "The inputs are no pictures, so nothing was sought in their pixels.")
        return concluded(scene, findings, pool)
    outputs = classes_to_search(scene, notes)
    sides = {output: _class_sides(scene, pool, output) for output in outputs}
    exact = [kind for kind in CUE_KINDS.values() if kind.is_exact]
    found = {
        output: find_between(sides[output](), output, exact) for output in track(outputs, "Seeking marks and tints")
    }
    explained = [output for output in outputs if any(each.is_confirmed for each in found[output])]
    for output in track(outputs, "Seeking styles and surroundings"):
        # A mark or a tint reaches the surroundings and the frame too, and with two classes its lack marks the other.
        is_explained = output in explained or (explained and len(train.present) == 2)
        kinds = [kind for kind in CUE_KINDS.values() if not (kind.is_exact or (is_explained and kind.name != "style"))]
        findings += [*found[output], *find_between(sides[output](), output, kinds, found[output])]
    conclusions = concluded(scene, findings, pool)
    # Files from another source may look different in a way that is no plain style.
    for source in conclusions:
        if source.kind == "source" and not source.confirmed_cues and source.output in sides:
            between = sides_of(scene, pool, source.detect(pool), is_known=True)
            findings += find_between(between, source.output, [CUE_KINDS["style"]])
    return concluded(scene, findings, pool)


def sides_of(scene: Scene, images: Images, carries: torch.Tensor, *, is_known: bool = False) -> Sides:
    ours, theirs = images[carries].sample(FEATURED_IMAGES // 2, scene.generator), images[~carries]
    theirs = theirs.sample_evenly(theirs.labels, FEATURED_IMAGES // 2, scene.generator)
    return Sides(scene, ours, theirs, len(ours), is_known)


def find_between(
    sides: Sides, output: int, kinds: Collection[CueKind], earlier: Collection[Finding] = ()
) -> list[Finding]:
    """Tested cues of these kinds. One is left out if it goes when the narrower ones are taken off."""
    scene = sides.scene
    findings: list[Finding] = []
    if min(len(sides.ours), len(sides.theirs)) < MIN_IMAGES:
        return []
    for kind in sorted(kinds, key=lambda kind: kind.order):
        # A blurred picture looks enlarged, so a style can account for a framing too.
        narrower = [
            each
            for each in (*earlier, *findings)
            if each.cue_kind and (each.cue_kind.is_exact or (each.kind, kind.kind) == ("style", "framing"))
        ]
        if cue := kind.find(sides):
            finding = _suspected(sides, kind, cue, output)
            if sides.is_known or not _is_explained(scene, finding, narrower):
                run_experiment(scene, finding)
                finding.description += _outcome(finding)
                findings.append(finding)
    return findings


def classes_to_search(scene: Scene, notes: Notes) -> list[int]:
    outputs, sizes = scene.train.labels.unique(return_counts=True)
    if small := int((sizes < MIN_IMAGES).sum()):
        notes.add(
            SMALL_CLASSES, f"{small} classes have fewer than {MIN_IMAGES} train images, too few to find a cue in."
        )
    outputs = outputs[sizes >= MIN_IMAGES]
    if len(outputs) <= MAX_CLASSES:
        return outputs.tolist()
    images = scene.train.of_classes(outputs.tolist())
    # The same sample at every call, whose features are cached.
    images = images.sample_each(images.labels, SCREENED_IMAGES, torch.Generator().manual_seed(0))
    features, places = standardised(scene.textures(images).flatten(1)), torch.searchsorted(outputs, images.labels)
    sums = features.new_zeros(len(outputs), features.shape[1]).index_add(0, places, features)
    oddness = (sums / places.bincount()[:, None]).abs().topk(min(8, features.shape[1])).values.sum(1)
    notes.add(
        SCREENED,
        f"Of {len(outputs):,} classes, the {MAX_CLASSES} whose images differ most from the rest in their early "
        "features were searched for cues. To search others, give DATA with those classes alone.",
    )
    return outputs[oddness.topk(MAX_CLASSES).indices].sort().values.tolist()


def _class_sides(scene: Scene, pool: Images, output: int) -> Callable[[], Sides]:
    """Made anew for each use, so that one class's pictures are held at a time."""
    shared = pool.of_classes([output])
    more = (scene.train.of_classes([output]) - shared).sample(max(COMPARED_IMAGES - len(shared), 0), scene.generator)
    return partial(Sides, scene, shared + more, pool - shared, max(len(shared), 2 * MIN_IMAGES))


def _suspected(sides: Sides, kind: CueKind, cue: VisualCue, output: int) -> Finding:
    scene, name = sides.scene, sides.scene.name(output)
    detect, ours = scene.detector(cue.shown_by), sides.ours[: COMPARED_IMAGES if kind.is_exact else sides.featured]
    shares = (
        100 * detect(ours).float().mean().item(),
        100 * detect(sides.theirs[:COMPARED_IMAGES]).float().mean().item(),
    )
    description = f"{shares[0]:.0f}% of the images of {name} {cue.words}, against {shares[1]:.0f}% of the others"
    return Finding(
        kind.kind, output, name, description, kind.name, shares, detect, ours[detect(ours)], cue=cue, cue_kind=kind
    )


def _is_explained(scene: Scene, finding: Finding, narrower: list[Finding]) -> bool:
    cleaned = finding.examples[: 4 * MIN_IMAGES]
    # What the model does not follow cannot account for something that it may.
    narrower = [each for each in narrower if each.is_confirmed or finding.kind == "style"]
    if not narrower or not len(cleaned):
        return False
    assert scene.scale
    for each in narrower:
        assert each.cue
        cleaned = scene.scale.copies(each.cue.remove, cleaned)
    return bool(finding.detect(cleaned).float().mean() < 0.5)


def _outcome(finding: Finding) -> str:
    if not finding.is_confirmed:
        return ", but the model does not clearly follow it."
    carried, real, name = finding.evidence["carried"], finding.evidence["real"], finding.label
    swapped = (
        f". With it added, the model says {name} for {carried['with_cue']:.0f}% of other classes' images, "
        f"up from {carried['untouched']:.0f}%."
    )
    having, lacking = real["with_cue"], real["without_cue"]
    if not (having["count"] and lacking["count"]):
        return swapped
    return (
        f"{swapped} On unedited images of {name}, it is right for {having['accuracy']:.0f}% of the {having['count']} "
        f"that have it and for {lacking['accuracy']:.0f}% of the {lacking['count']} that lack it."
    )
