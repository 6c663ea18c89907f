"""The verdict on a removal, from the replay, the attacks and the record, and audit.json's `receipt`."""

import hashlib
import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unshortcut.auditing.attacks.registry import Access
from unshortcut.auditing.comparison import attack_all
from unshortcut.auditing.images.membership import audit_by_image
from unshortcut.auditing.multilabel.labels import label_verdicts
from unshortcut.auditing.subject import Subject
from unshortcut.auditing.verdict import Findings, Verdict, accesses_within, judge, overall, summary, worst
from unshortcut.audits import references as referencing
from unshortcut.audits.models import Models
from unshortcut.audits.request import Scope
from unshortcut.audits.result import Audit
from unshortcut.audits.subjects import ScoredRows
from unshortcut.caveats import Caveat
from unshortcut.datasets.images import Images
from unshortcut.errors import InputError
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.claims import DOUBTFUL_COPIES, claims
from unshortcut.records import Record
from unshortcut.removal.replay import Replay, replay
from unshortcut.removal.subtraction import UNACCOUNTED
from unshortcut.session import BoundModel, Session
from unshortcut.session.coverage import UNRECOGNISED

# What a history entry holds about each image. The receipt lists the files, and the rest stays in the store.
_PER_IMAGE = ("files", "test_files", "copies", "class_images", "perceptual", "doubtful", "not_copies")
_OF_COPIES = (DOUBTFUL_COPIES.name, UNRECOGNISED.name, UNACCOUNTED.name)
_OF_REQUEST = ("when", "ticket", "classes", "filters", "count", "hashed", "method", "exact", "goal_met")


@dataclass
class RemovalAudit:
    """Replay and train references first, since both add to `models`. Then ask for the verdict."""

    session: Session
    models: Models
    request: Scope
    base: BaseFinder
    access: Access
    replayed: Replay | None = None
    # Some references were trained here, from the base.
    has_trained: bool = False

    @cached_property
    def classes(self) -> list[int]:
        return self.models.audited.outputs_named(self.request.classes)

    @cached_property
    def base_doubt(self) -> str | None:
        return self.base.doubt(self.request.rows, self.classes)

    @property
    def reference_doubt(self) -> str | None:
        """A trainer initialises its own model, so the base that we found says nothing about its results."""
        if not self.session.trainer:
            return self.base_doubt
        missed = self.models.references[-1].record.missed if self.has_trained else []
        return " ".join(["The references may have seen what was removed.", *missed]) if missed else None

    @property
    def described_base(self) -> dict[str, Any] | None:
        """The base, where the model or the verdict rests on one."""
        is_used = self.request.classes or self.has_trained or self.models.audited.record.provenance.plan
        if self.models.audited.record.provenance.origin == "trainer" or not (is_used and self.base()):
            return None
        return {"name": self.base.name, "digest": self.base.digest, "doubt": self.base_doubt}

    @cached_property
    def untrainable(self) -> str | None:
        """Why no reference can be trained, if none can."""
        return referencing.obstacle(self.session, self.models.template, self._forgotten, self.base)

    def train_references(self, count: int, biased: Images) -> list[BoundModel]:
        if not count:
            return []
        audited = self.models.audited
        audited.history.require()
        if self.untrainable:
            raise InputError(f"--retrain cannot train a reference. {self.untrainable}")
        left_out = self.request.rows + (biased - self.request.rows)
        trained = referencing.train_references(
            self.session, self.models.template, audited, left_out, self._forgotten, self.base, count
        )
        self.models.references.extend(trained)
        self.has_trained = True
        return trained

    def replay(self) -> None:
        audited = self.models.audited
        of_classes = audited.images.of_classes([] if audited.images.task.is_multi_label else self.classes)
        self.replayed = replay(self.session, audited, self.base, self.request.rows + of_classes)
        if self.replayed.model and not self.replayed.matches and not self._replay_doubt:
            self.models.references.append(audited.with_model(self.replayed.model, Record()))

    def verdict(
        self, rows: ScoredRows, subjects: dict[str, Subject], figures: dict[str, Any], misfit: str | None
    ) -> dict[str, Any]:
        """audit.json's keys on the removal. It adds `recovery` to each model's `figures`."""
        audited, proof = self.models.audited, self._proof()
        references = [each for role, each in subjects.items() if role.startswith("retrained")]
        compared = {role: subjects[role] for role in figures}
        obstacle = misfit or (rows.seen if rows.split == "train" else None)
        obstacle = obstacle or (self.reference_doubt if self.has_trained else None)
        result: dict[str, Any] = {"by_class": {}}
        if rows.names and audited.images.task.is_multi_label:
            result["by_class"] = label_verdicts(compared, figures, self.access, proof)
        elif rows.names:
            base = self.base() if not self.base_doubt else None
            ancestor = rows.subject(replace(self.models.descendant, model=base)) if base else None
            result = attack_all(compared, references, ancestor, figures, self.access, proof, obstacle)
        unscored = judge(Findings(proof=proof, obstacle="DATA has no unseen image of the class to attack it with."))
        for name in (name for name in self.request.classes if name not in rows.names):
            result["by_class"][name] = summary(dict.fromkeys(accesses_within(self.access), unscored))
        parts = dict(result["by_class"])
        if self.request.has_images:
            # Training rows cannot stand for unseen ones.
            peers = [] if rows.split == "train" else references
            found = judge_images(self.session, audited, self.request, compared, peers, self.access, proof, obstacle)
            parts["The single images"] = result["images"] = found
        return result | overall(parts)

    @property
    def _forgotten(self) -> list[str]:
        audited = self.models.audited
        return [*self.request.classes, *map(audited.classes.name, audited.forgotten_earlier)]

    @property
    def _replay_doubt(self) -> str | None:
        return self.base_doubt if self.models.audited.record.provenance.starts_from_base else None

    @cached_property
    def _doubts(self) -> list[Caveat]:
        """What this DATA shows against the record's `exact`, such as a copy that only today's search finds."""
        audited = self.models.audited
        found = claims(audited.record.provenance, audited.coverage, audited.forgotten_earlier)
        return [] if found.exact else found.doubts

    def claims(self, audit: Audit) -> dict[str, str | None]:
        """The receipt's two claims, which rest on different evidence."""
        made, record = self.models.audited.record.provenance, self.models.audited.record
        is_open = any(each.kind in _OF_COPIES for each in (*record.caveats, *self._doubts))
        copies = "doubtful" if is_open else "none-found" if record.has_removed_rows and self._is_searched else None
        files = "proved" if audit.is_replayed else "tested"
        given = "base" if made.starts_from_base else "trainer" if made.origin == "trainer" else None
        return {"files": files if audit.verdict == "forgotten" else None, "given": given, "copies": copies}

    @property
    def covers_last_request(self) -> bool:
        last, scope = self.models.audited.record.history[-1], self.request
        held = {*self.session.data.hashes(scope.rows), *(each.sha256 for each in scope.deleted)}
        return {*last.classes} <= {*scope.classes} and {each.sha256 for each in last.listed} <= held

    @property
    def _is_searched(self) -> bool:
        return self.request.has_images and not len(self.request.rows - self.models.audited.removed)

    def _proof(self) -> Verdict | None:
        """None where no replay settles anything."""
        audited, replayed, record = self.models.audited, self.replayed, self.models.audited.record
        if not replayed:
            return None
        if replayed.matches is False:
            return Verdict("inconclusive", f"The replay does not prove the removal. {replayed.reason}")
        if self._replay_doubt:
            return Verdict("inconclusive", f"A replay from this base proves nothing. {self._replay_doubt}")
        if doubts := replayed.doubts or ([each.text for each in self._doubts] if record.exact else record.missed):
            return Verdict("inconclusive", " ".join(["No replay can prove this removal.", *doubts]))
        if not (replayed.matches and record.exact):
            return None
        # Multi-label rows stay when one label is forgotten, so a replay cannot prove that label's removal.
        if audited.images.task.is_multi_label and {*self.classes} - {*audited.forgotten_earlier}:
            return Verdict("inconclusive", "The replay matches, but the record does not list the label as forgotten.")
        given = ", given that the base never saw what was removed" if record.provenance.starts_from_base else ""
        given = ", given that the trainer read nothing else" if record.provenance.origin == "trainer" else given
        reason = f"Training again on only the rows that stay gives this model's weights. The removal is exact{given}."
        return Verdict("forgotten", reason)


def judge_images(
    session: Session,
    audited: BoundModel,
    request: Scope,
    subjects: dict[str, Subject],
    references: list[Subject],
    access: Access,
    proof: Verdict | None = None,
    obstacle: str | None = None,
) -> dict[str, Any]:
    """audit.json's `images`, with their verdict."""
    record, rows = audited.record, request.rows
    if unrecorded := _unrecorded(session, audited, request):
        proof = worst(filter(None, (unrecorded, proof)))
    if request.deleted:
        obstacle = obstacle or f"No attack can test the {len(request.deleted):,} images that DATA no longer has."
    found = audit_by_image(
        subjects["model"], subjects.get("original"), references, rows, access, session.notes, proof, obstacle
    )
    hashes, recorded = dict(zip(rows.rows.tolist(), session.data.hashes(rows), strict=True)), audited.coverage.hashes
    for each in found["scores"]:
        each |= {"sha256": hashes[each["position"]], "recorded": hashes[each["position"]] in recorded}
    history = [
        {key: len(value) if key == "images" else value for key, value in vars(entry).items() if key not in _PER_IMAGE}
        for entry in record.history
    ]
    named = zip(rows.table["file_name"], hashes.values(), strict=True)
    files = [{"name": name, "sha256": each, "recorded": each in recorded} for name, each in named]
    counts = {
        "files": files + [asdict(each) | {"recorded": True} for each in request.deleted],
        "deleted": len(request.deleted),
    }
    return found | counts | {"history": history, "history_ends_here": ends_here(audited)}


def _unrecorded(session: Session, audited: BoundModel, request: Scope) -> Verdict | None:
    """If the record lists other images as removed and not these, the verdict fails whatever the attacks find."""
    rows = request.rows.in_split("train")
    strays = rows - audited.removed - rows.of_classes(audited.forgotten_earlier)
    if not (len(strays) and audited.record.has_removed_rows):
        return None
    listed, of_all = audited.record.provenance.rows, f"of the {len(rows):,} images"
    if listed and (count := listed.count_among(set(session.data.hashes(strays)))):
        return Verdict("remembered", f"{count:,} {of_all} were never removed, and trained the model.")
    return Verdict("inconclusive", f"The model's record does not list {len(strays):,} {of_all} as removed.")


def receipt(model: object, audited: BoundModel, base: dict[str, Any] | None, claims: dict[str, Any]) -> dict[str, Any]:
    history = [
        {key: getattr(request, key) for key in (*_OF_REQUEST, "weights_before", "weights_after")}
        | {"files": list(map(asdict, request.listed))}
        for request in audited.record.history
    ]
    return {
        "history": history,
        "history_ends_here": ends_here(audited),
        "claims": claims,
        "earlier_stores": audited.record.earlier_stores,
        "base": base,
        "consulted": list(audited.record.provenance.consulted),
        "trainer": audited.record.provenance.trainer,
        "model_files": [{"name": file.name, "sha256": _sha256(file)} for file in _files_of(model)],
    }


def ends_here(audited: BoundModel) -> bool:
    """Whether the model is the one that its last removal made."""
    history = audited.record.history
    return bool(history) and history[-1].weights_after == audited.weights


def _files_of(model: object) -> list[Path]:
    if not isinstance(model, str | os.PathLike):
        return []
    path = Path(model).expanduser()
    return [file for file in (sorted(path.glob("[!.]*")) if path.is_dir() else [path]) if file.is_file()]


def _sha256(file: Path) -> str:
    with file.open("rb") as raw:
        return hashlib.file_digest(raw, "sha256").hexdigest()
