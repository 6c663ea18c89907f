"""The audit's `reliance`: each finding's experiment on test images, edits, and the sources of DATA's files."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from unshortcut.auditing.exhibits import Exhibits
from unshortcut.audits.edits import SHOWN_IMAGES, Edited, Row, held_to_original, logits_of, try_edits
from unshortcut.audits.result import Audit
from unshortcut.datasets.cues import ABSENT, PRESENT, PixelScale
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.images import Images
from unshortcut.datasets.masks import MASK, subject_columns, with_masks
from unshortcut.datasets.readers.csv_table import read_csv
from unshortcut.discovery.cues.registry import CUE_KINDS, CueKind
from unshortcut.discovery.experiment import (
    MIN_REAL_GAP,
    TESTED_CARRIERS,
    TESTED_IMAGES,
    TITLES,
    RealImages,
    Swap,
    edited_versions,
    real_sample,
)
from unshortcut.discovery.facts import FILE_FACTS
from unshortcut.discovery.properties import find_properties
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.search import MIN_IMAGES, sides_of
from unshortcut.discovery.stored import MANIFEST_FILE, Found
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.errors import InputError
from unshortcut.models.classifier import Classifier
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.session import BoundModel, Session
from unshortcut.user.code import UserCode

# With fewer images of other classes to put a cue on, a low effect may be luck.
MIN_TESTED = 20
# Facts that show how a file was made. Its name, folder and size in bytes follow its class in sound data too.
SOURCE_FACTS = FILE_FACTS.keys() - {"file_size", "folder", "name_pattern"}
# Class and source coincide if such a fact is this many points more common in the class than elsewhere.
MIN_SOURCE_GAP = 80.0

read_found = Found.read


@dataclass
class Tested:
    """`rows` are for the report: a title, pictures, and each model's answers for them by its role."""

    finding: dict[str, Any]
    untested: str | None = None
    count: int = 0
    effects: dict[str, float] = field(default_factory=dict)
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @property
    def described(self) -> dict[str, Any]:
        effects = {role: round(max(effect, 0.0), 1) for role, effect in self.effects.items()}
        named = {key: self.finding[key] for key in ("column", "label", "kind", "description")}
        named |= {"effect": effects.get("model"), "original_effect": effects.get("original")}
        return named | {"count": self.count, "untested": self.untested, "evidence": self.evidence}


@dataclass(frozen=True)
class Reliance:
    """Every test of whether the model's answers follow something other than the class."""

    # None without a discovery.
    shortcuts: list[Tested] | None
    edits: list[Edited]
    sources: list[dict[str, Any]]
    # Why the edits show nothing, if they do not.
    unedited: str | None = None

    def add_to(self, audit: Audit) -> None:
        audit.shortcuts = None if self.shortcuts is None else [each.described for each in self.shortcuts]
        audit.edits, audit.sources = [each.described for each in self.edits], self.sources
        effects = (each["effect"] for each in (*(audit.shortcuts or ()), *audit.edits, *audit.sources))
        audit.reliance = max((each for each in effects if each is not None), default=None)
        audit.reliance_unclear = self.unclear

    @property
    def unclear(self) -> list[str]:
        """Why a low figure would not clear the model."""
        reasons = [
            f"Class and source coincide, so this data cannot clear the model. {each['description']} "
            f"{each['conflicting']} test images break that pattern, and {MIN_TESTED} are needed."
            for each in self.sources
            if each["effect"] is None
        ]
        reasons += [
            f"The finding {each.finding['column']!r} could not be tested. {each.untested}"
            for each in self.shortcuts or ()
            if each.untested
        ]
        return [*reasons, self.unedited] if self.unedited else reasons

    def shown_in(self, exhibits: Exhibits) -> Exhibits:
        shortcuts = [each.rows for each in self.shortcuts or ()]
        return replace(exhibits, shortcuts=shortcuts, edits=[each.row for each in self.edits])


def reliance(
    session: Session,
    found: Found | None,
    model: BoundModel,
    original: BoundModel | None,
    withheld: Images,
    base: Callable[[], Classifier | None] | None = None,
    edits: Sequence[UserCode] = (),
    attributes: Sequence[str] = (),
) -> Reliance:
    """Both models see the same edits of the same test images.

    A concept is tested if it is among `attributes`, or if the model was debiased against it.
    """
    leading = original or model
    models = ({"original": original} if original else {}) | {"model": model}
    removed_rows = model.removed + model.images.of_classes(model.forgotten_earlier)
    train, test = (
        leading.images.in_split("train") - removed_rows,
        leading.images.in_split("test") - removed_rows - withheld,
    )
    find_base, has_pictures = base or BaseFinder(session, leading, None), PixelScale.of(leading.images) is not None

    def scene_of(train: Images) -> Scene:
        return Scene(leading.model, train, test, find_base, torch.Generator().manual_seed(session.seed))

    if edits and not has_pictures:
        raise InputError("--edit needs pictures, and DATA's inputs are none. Leave it out.")
    shortcuts: list[Tested] | None = None if found is None else []
    named = {*attributes, *(model.record.report.get("attributes") or ())}
    if found and (findings := [*found.confirmed, *(each for each in found.concepts if each["column"] in named)]):
        hidden = {os.path.realpath(name) for each in (withheld, model.removed) for name in each.table["file_name"]}
        marked = _marked_rows(session, found, leading)
        marked = marked[
            [place for place, name in enumerate(marked.table["file_name"]) if os.path.realpath(name) not in hidden]
        ]
        # Each cue is learned again from the train rows that its column marks.
        scene = scene_of(marked.in_split("train"))
        kinds = found.kinds(findings, scene, scene.train) if len(scene.train) else [[] for _ in findings]
        shortcuts = [_tested(scene, marked, *each, models) for each in zip(findings, kinds, strict=True)]
    for finding in found.findings if found and shortcuts is not None else ():
        name = finding["evidence"]["edit"] if finding["kind"] == "edit" else None
        if name and finding["status"] == "confirmed" and name not in [each.name for each in edits]:
            shortcuts = [*(shortcuts or ()), Tested(finding | {"column": name}, f"Pass --edit {name}.")]
    if not has_pictures:
        return Reliance(shortcuts, [], [], "The inputs are no pictures, so no edit could be tried.")
    if not len(test):
        return Reliance(shortcuts, [], [], "DATA has no test rows, so no edit could be tried.")
    is_few = len(test) - test.labels.bincount().max() < MIN_TESTED
    too_few = f"Fewer than {MIN_TESTED} test images lie outside the largest class, too few to judge an edit by."
    tried, sources = try_edits(scene_of(train), models, edits), _sources(scene_of(train), model)
    return Reliance(shortcuts, tried, sources, too_few if is_few else None)


def _sources(scene: Scene, model: BoundModel) -> list[dict[str, Any]]:
    """The classes that a fact about their files gives away. Only test images that break the tie can clear a model."""
    sources: dict[str, dict[str, Any]] = {}
    for finding in sorted(find_properties(scene), key=lambda each: each.shares[1] - each.shares[0]):
        is_tied = finding.shares[0] - finding.shares[1] >= MIN_SOURCE_GAP
        if not is_tied or finding.evidence.get("fact") not in SOURCE_FACTS or finding.label in sources:
            continue
        shown = finding.detect(scene.val)
        conflicts = shown != (scene.val.labels == finding.output)
        source = {"label": finding.label, "description": finding.description, "conflicting": int(conflicts.sum())}
        sources[finding.label] = source | {"effect": None}
        if conflicts.sum() >= MIN_TESTED:
            test = scene.val.sample_each(2 * shown + conflicts, TESTED_IMAGES, scene.generator)
            logits = torch.cat([logits_of(model, scene.pictures(each)) for each in test.chunks(CHUNK_SIZE)])
            gap = _real(model, logits, test, finding.detect(test), finding.label).gap
            sources[finding.label]["effect"] = round(gap, 1) if gap >= MIN_REAL_GAP else 0.0
    return list(sources.values())


def _real(bound: BoundModel, logits: Tensor, test: Images, shown: Tensor, label: str) -> RealImages:
    labels = torch.tensor([bound.classes.index(name) for name in test.table["label"]])
    return RealImages(logits.argmax(1), labels, shown, bound.classes.index(label))


def _marked_rows(session: Session, found: Found, bound: BoundModel) -> Images:
    """The rows of the discovery's manifest that can still be read."""
    table = read_csv(found.folder / MANIFEST_FILE, ("file_name", "label", "split"))
    listing = replace(bound.images.decoder.listing, table=table, origin=str(found.folder / MANIFEST_FILE))
    if listing.fetch_item:
        table = table[table["file_name"].isin(session.data.listing.table["file_name"])]
    else:
        for column in ["file_name", *{MASK} & set(subject_columns(listing))]:
            paths = [found.folder / name for name in table[column]]
            table[column] = pd.Series([str(path) if path.is_file() else "" for path in paths], table.index, object)
        table = table[table["file_name"] != ""]
    decoder = bound.images.decoder
    listing = with_masks(replace(listing, table=table), None)
    return Images.bind(Decoder(listing, decoder.preprocessing, decoder.device, decoder.decoding), bound.classes)


def _tested(
    scene: Scene, marked: Images, finding: dict[str, Any], kinds: list[CueKind], models: dict[str, BoundModel]
) -> Tested:
    column, train = finding["column"], scene.train
    if finding["kind"] == "suspicion":
        return _tested_on_real(scene, marked, finding, models)
    if not len(scene.val):
        return Tested(finding, "DATA has no test rows.")
    if column not in train.table:
        return Tested(finding, f"The discovery's manifest has no column {column}.")
    train = train[train.table[column].isin([PRESENT, ABSENT]).to_numpy()]
    carries = torch.tensor((train.table[column] == PRESENT).to_numpy())
    if min(carries.sum(), (~carries).sum()) < MIN_IMAGES:
        return Tested(finding, "Too few of the train images in the discovery's manifest can be read to learn it from.")
    sides = sides_of(scene, train, carries, is_known=True)
    cues = [kind.find(sides) for kind in kinds or [CUE_KINDS["style"]]] if scene.scale else [None]
    learned = [cue for cue in cues if cue]
    if len(learned) < len(cues):
        return Tested(finding, "It could not be learned again from the images that its column marks.")
    leading = models.get("original", models["model"])
    test = real_sample(scene.val, leading.classes.index(finding["label"]), scene.generator)
    labels = finding.get("labels", [finding["label"]])
    is_ours = test.has(*map(leading.classes.index, labels))
    shown = _marks_of(marked, column, test)
    shown = scene.detector(learned[0].shown_by)(test) if shown is None else shown
    others = test[~is_ours & ~shown].sample(2 * TESTED_IMAGES, scene.generator)
    carriers = test[is_ours & shown].sample(TESTED_CARRIERS, scene.generator)
    if len(others) < MIN_TESTED:
        return Tested(finding, f"Only {len(others)} test images of other classes lack it, and {MIN_TESTED} are needed.")
    tested, plain = Tested(finding, count=len(others)), scene.pictures(test)
    batches = scene.batch(others), scene.batch(carriers) if len(carriers) else None
    for role, bound in models.items():
        real = _real(bound, logits_of(bound, plain), test, shown, finding["label"])
        tested.effects[role], tested.evidence[role] = real.gap, {"real": real.described}
    strongest = -torch.inf
    for cue in learned:
        versions = edited_versions(cue, *batches)
        swaps = {
            role: Swap(
                {name: logits_of(bound, each) for name, each in versions.items()}, [*map(bound.classes.index, labels)]
            )
            for role, bound in models.items()
        }
        effects = {role: swap.effect for role, swap in swaps.items()}
        if "original" in swaps:
            worsening = swaps["model"].baseline - swaps["original"].baseline
            effects["model"] = held_to_original(effects["model"], worsening, effects["original"])
        tested.effects = {role: max(effect, effects[role]) for role, effect in tested.effects.items()}
        # The report shows the cue that the models follow most.
        if (effect := max(swap.effect for swap in swaps.values())) > strongest:
            strongest = effect
            tested.evidence = {role: each | swaps[role].described for role, each in tested.evidence.items()}
            tested.rows = [
                (
                    title,
                    versions[name][:SHOWN_IMAGES].to("cpu", copy=True),
                    {role: _names(models[role], swap.logits[name]) for role, swap in swaps.items()},
                )
                for name, title in TITLES.items()
                if name in versions
            ]
    return tested


def _tested_on_real(scene: Scene, marked: Images, finding: dict[str, Any], models: dict[str, BoundModel]) -> Tested:
    """Words give no edit, so only the real images that have each value can be compared."""
    label = next(iter(models.values())).classes.index(finding["label"])
    test = real_sample(scene.val, label, scene.generator)
    words = finding["evidence"]["words"]
    values = [words["value"], *words["values"]]
    shown = _marks_of(marked, finding["column"], test, values) if finding["column"] in marked.table else None
    if shown is None or not len(test):
        return Tested(finding, "Its column lacks the test rows. Run discover with --all-rows.")
    sides = (test.labels == label, test.labels != label)
    if (rare := sum(min(int((side & shown).sum()), int((side & ~shown).sum())) for side in sides)) < MIN_TESTED:
        return Tested(finding, f"Only {rare} test images break the pattern, and {MIN_TESTED} are needed.")
    tested, plain = Tested(finding, count=len(test)), scene.pictures(test)
    for role, bound in models.items():
        real = _real(bound, logits_of(bound, plain), test, shown, finding["label"])
        tested.effects[role], tested.evidence[role] = real.gap, {"real": real.described}
    return tested


def _marks_of(marked: Images, column: str, test: Images, values: Sequence[str] = (PRESENT, ABSENT)) -> Tensor | None:
    """Whether the manifest gives each image the first of `values`, if it gives them all one of those."""
    cells = dict(zip(map(os.path.realpath, marked.table["file_name"]), marked.table[column], strict=True))
    said = [cells.get(os.path.realpath(name)) for name in test.table["file_name"]]
    return torch.tensor([each == values[0] for each in said]) if set(said) <= set(values) else None


def _names(bound: BoundModel, logits: Tensor) -> list[str]:
    return [bound.classes.name(index) for index in logits[:SHOWN_IMAGES].argmax(1).tolist()]
