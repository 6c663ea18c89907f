"""`forget` on a removable model. Its head lists which images trained it, whatever DATA's splits and labels say now."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from unshortcut.algorithms.registry import METHODS
from unshortcut.caveats import Caveat, caveat
from unshortcut.datasets.copies import find_copies
from unshortcut.datasets.decoder import Decoder
from unshortcut.datasets.image_lists import some_of
from unshortcut.engine.removable import RemovableHead
from unshortcut.engine.verdict import judged
from unshortcut.errors import InputError
from unshortcut.models.bases.published import is_published
from unshortcut.options import build_options
from unshortcut.pipeline.claims import BASE_SAW_THEM, DOUBTFUL_COPIES
from unshortcut.pipeline.provenance import Made
from unshortcut.pipeline.removable import stored_head
from unshortcut.pipeline.requests import Removal
from unshortcut.pipeline.unlearning import Run
from unshortcut.removal import classes, images
from unshortcut.removal.jobs import Settings, class_job, image_job
from unshortcut.session import BoundModel, Session

METHOD, VAL_IMAGES = METHODS["subtract"], 200

UNACCOUNTED = caveat("sums-unaccounted", "missed")

_FIX = "Run it on all the training images, unchanged, or use --method retrain."


def removable_head_for(bound: BoundModel, settings: Settings) -> RemovableHead | None:
    return stored_head(bound) if settings.method in (None, METHOD) else None


def covers_core(head: RemovableHead, removal: Removal) -> bool:
    """Those rows trained the backbone, so no subtraction takes them out."""
    core = head.entries[head.entries["is_core"]]
    return bool(core["label"].isin(removal.forgotten).any()) or not removal.coverage.hashes.isdisjoint(core["content"])


def subtract(session: Session, bound: BoundModel, head: RemovableHead, removal: Removal, settings: Settings) -> Made:
    """Only the images that leave go through the model, and their features are checked against the head's list."""
    data, earlier, ours = session.data, bound.record.provenance, bound.images.decoder
    contents, trained_as = head.contents, torch.tensor(head.entries["label"].to_numpy())
    at = {content: place for place, content in enumerate(data.hashes(data.files))}
    rows = torch.tensor([at.get(content, -1) for content in contents])
    of_classes = torch.isin(trained_as, torch.tensor(removal.forgotten, dtype=torch.long))
    if lacking := int((of_classes & (rows < 0)).sum()):
        raise InputError(
            f"DATA lacks {lacking:,} of the class's {int(of_classes.sum()):,} training images, and exact removal needs "
            "them all, unchanged. Add them, or name another --method."
        )
    leaves = (of_classes | torch.tensor([each in removal.coverage.hashes for each in contents])) & (rows >= 0)
    if not leaves.any():
        names = some_of([each.name or "" for each in (*removal.request.files, *removal.request.test_files)])
        raise InputError(
            f"None of these images is in the removable model: {names or 'those of the class'}. They were removed "
            "already, it never learned from them, or the files have changed since."
        )
    decoder = Decoder(data.files.decoder.listing, ours.preprocessing, ours.device, ours.decoding)
    labels = data.files.all_labels.index_put((rows[leaves],), trained_as[leaves])
    options: object = build_options(METHOD.options, settings.options, METHOD.name)
    run = Run(session, bound, removal, METHOD, options, settings.base)
    if removal.named:
        job = image_job(session, bound, removal, removal.rows, settings, is_retrained=True)
    else:
        job = class_job(session, bound, removal, settings)
    job.to_forget = replace(data.files, decoder=decoder, all_labels=labels, rows=rows[leaves])
    job.removable_head, job.head_rows, job.lacking_rows = head, rows, None
    outcome = METHOD.run(job, options)
    # Reading training images only to score the result would take far longer than the subtraction.
    if len(val := job.val.in_split("val")):
        # The result is training's own, so these figures decide nothing unless --max-loss is given.
        job.val = val if settings.limits.max_loss is not None else val.sample(VAL_IMAGES, job.generator)
        outcome = judged(job, outcome, METHOD.strict)
    made = run.made(job, outcome, images.report(removal, job) if removal.named else classes.report(job))
    absent = [content for content in contents if content not in at]
    doubts = list(_doubts(session, bound, removal, {*contents}, absent))
    if removal.named and not doubts:
        # Their fingerprints were searched for this request.
        removal.coverage.screened |= bound.record.screened & {*absent} if bound.record.has_removed_rows else {*absent}
    # timm's weights, or random ones. Fetching and checking those would cost far more than the subtraction too.
    name = (made.base.name or "").removeprefix("hf-hub:").removeprefix("timm/")
    # The result is what the model's training gives on fewer rows.
    started_from = settings.base if name and not is_published(name) else None
    return replace(made, plan=earlier.plan, seed=earlier.seed, started_from=started_from, doubts=doubts)


def _doubts(
    session: Session, bound: BoundModel, removal: Removal, trained: set[str], absent: list[str]
) -> Iterator[Caveat]:
    """Only a training image that is `absent` from DATA can be one that should have been removed, under other bytes."""
    record, prints, named = bound.record, session.data.prints, removal.named
    # The backbone stays as it is, and with it any doubt about it.
    yield from (each for each in record.caveats if each.kind == BASE_SAW_THEM.name)
    if not absent:
        return
    lacking = f"DATA lacks {len(absent):,} of the removable model's training images"
    if strangers := len({each.sha256 for each in removal.request.files} - trained - record.removed_hashes):
        cause = f"{strangers:,} of the images are not in the removable model as these files, and may have changed"
        yield UNACCOUNTED.says(f"{cause} since training, for {lacking}. {_FIX}")
    elif removal.request.filters:
        yield UNACCOUNTED.says(f"{lacking}, and the filter may cover some of those. {_FIX}")
    elif not record.exact or removal.inherited:
        yield UNACCOUNTED.says(f"An earlier removal may be incomplete, and {lacking}. {_FIX}")
    elif named and len(stored := prints.stored(absent)) < len(set(absent)):
        yield UNACCOUNTED.says(f"{lacking}, and the store has no fingerprints to search those for copies. {_FIX}")
    elif named and (alike := {each.second for each in find_copies(prints.of(named.rows), stored)}):
        yield DOUBTFUL_COPIES.says(f"{lacking}, and {len(alike):,} of those look like the removed images. {_FIX}")
