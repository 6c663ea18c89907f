"""Turning what the user names into a request for the record, and into the rows that stay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from unshortcut.caveats import Notes
from unshortcut.datasets.image_lists import some_of
from unshortcut.datasets.images import Images
from unshortcut.datasets.named_images import ImageNames, NamedImages, name_images
from unshortcut.errors import InputError
from unshortcut.progress import log
from unshortcut.records import Record
from unshortcut.records.record import File, Request
from unshortcut.session import BoundModel, Session
from unshortcut.session.coverage import Coverage, coverage, removed_by_name
from unshortcut.session.data import Data


@dataclass(frozen=True)
class Removal:
    """One command's request, which may be empty, and what follows from it together with the earlier ones."""

    request: Request
    # The earlier requests that stay on record. The `inherited` ones are those of the output that is being replaced.
    earlier: list[Request]
    inherited: list[Request]
    coverage: Coverage
    # The outputs to forget now, and those together with the ones that were forgotten earlier.
    classes: list[int]
    forgotten: list[int]
    # What was named by image or by filter, with its copies: in every split, and as train and val rows.
    named: NamedImages | None
    rows: Images
    # The train and val rows that stay.
    kept: Images

    def require_honoured(self, inputs: Collection[str] | None) -> None:
        """Refuse to replace a model by one that has its removed images back. An edit has no list of `inputs`."""
        if any(inputs is None or any(each in inputs for each in request.images) for request in self.inherited):
            raise InputError(
                "--overwrite would bring back images that were removed from the model in --out, and that MODEL still "
                "holds. Name that model as MODEL, with another --out."
            )


def removal_of(
    session: Session,
    bound: BoundModel,
    classes: Sequence[int] = (),
    images: ImageNames = None,
    filters: Sequence[str] = (),
    ticket: str | None = None,
) -> Removal:
    data, record = session.data, bound.record
    forgotten = list(dict.fromkeys([*bound.forgotten_earlier, *classes]))
    request, named = image_request(data, record, images, filters, session.notes)
    request = replace(request, ticket=ticket, classes=list(map(bound.classes.name, classes)))
    if classes:
        labels = sorted({*bound.labels_of(classes, data), *(f"#{index}" for index in classes)})
        request = replace(request, labels=labels, class_images=_class_images(data, bound, classes))
    # Running a command again gives the same request, and that needs only one entry.
    repeated = [each for each in bound.history.inherited if each.hashes <= request.hashes]
    repeated = [each for each in repeated if {*each.filters} <= {*request.filters}]
    earlier = [each for each in record.history if each not in repeated]
    after = replace(record, history=earlier, forgotten_classes=list(map(bound.classes.name, forgotten)))
    covered = coverage_with(request, after, bound.coverage, data, bound.labels_of(forgotten, data))
    if covered.waiting:
        log.warning(
            "These may be copies of removed images: %s. To settle that before any training, stop now, and put each "
            "among the images to remove or in --not-copies.",
            some_of(sorted(covered.unsettled[each] for each in covered.waiting)),
        )
    # A possible copy stays until the user decides. One that was held out before stays out.
    kept = bound.images - bound.images.of_classes(forgotten) - bound.rows_at(covered.removed)
    rows = bound.rows_at(named.rows.rows.tolist() if named else ())
    inherited = [each for each in bound.history.inherited if each not in repeated]
    return Removal(request, earlier, inherited, covered, list(classes), forgotten, named, rows, kept)


def coverage_with(request: Request, record: Record, before: Coverage, data: Data, labels: Collection[str]) -> Coverage:
    """What is covered once `request` is on record too."""
    if not request:
        return before
    screened = before.screened
    if request.hashes:
        # The request was searched for in DATA, and in nothing else.
        searched = frozenset(data.hashes(data.files)) - {*request.doubtful}
        screened = searched & screened if record.has_removed_rows else searched
    after = replace(record, history=[*record.history, request], found_later=before.found_later, screened=screened)
    covered = coverage(after, data, labels)
    return replace(covered, doubts=list(dict.fromkeys([*before.doubts, *covered.doubts])))


def image_request(
    data: Data, record: Record, names: ImageNames, filters: Sequence[str], notes: Notes
) -> tuple[Request, NamedImages | None]:
    """It may name files that were removed earlier and then deleted."""
    if names is None and not filters:
        return Request(when=_now()), None
    removed = removed_by_name(record) | {name: content for name, content in data.deleted.items() if content}
    # The images of `debias --unlabelled` are in no DATA, and are known by their content alone.
    removed |= {content: content for content in record.provenance.unlabelled}
    named = name_images(data.files, names, filters, notes, prints=data.prints, removed=removed, spared=data.not_copies)
    named.note_unhashed(notes)
    request = request_for(data, named.rows)
    return replace(
        request,
        filters=named.filters,
        images=sorted({*request.images, *({*named.hashes} - request.hashes)}),
        copies=named.copies,
        perceptual=named.perceptual,
        doubtful=named.doubtful,
        not_copies=named.not_copies,
    ), named


def request_for(data: Data, rows: Images) -> Request:
    """These rows' files, with no search for their copies."""
    tests = rows.in_split("test")
    files, test_files = (list(map(File, each.table["file_name"], data.hashes(each))) for each in (rows - tests, tests))
    has_files = not (data.listing.items and files) or isinstance(data.listing.original(str(files[0].name)), bytes)
    return Request(
        when=_now(),
        images=sorted({each.sha256 for each in files}),
        hashed="files" if has_files else "items",
        count=len(files),
        files=files,
        test_files=test_files,
    )


def _class_images(data: Data, bound: BoundModel, classes: Sequence[int]) -> list[str]:
    """The files that have one of these labels now, or had it when they trained the model."""
    if bound.images.task.is_multi_label:
        # Without the label, such a file may train the model again.
        return []
    now = data.files[data.files.table["label"].isin(bound.labels_of(classes, data)).to_numpy()]
    rows, outputs = bound.record.provenance.rows, set(map(str, classes))
    return sorted(
        {*data.hashes(now), *(content for content, label, _ in (rows.rows if rows else ()) if label in outputs)}
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
