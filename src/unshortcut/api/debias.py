from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from unshortcut.algorithms.registry import find_method
from unshortcut.api.result import Result
from unshortcut.datasets.filters import parse_filter
from unshortcut.datasets.masks import with_masks
from unshortcut.discovery.stored import Found
from unshortcut.errors import InputError
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.options import build_options
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.bias import Bias
from unshortcut.pipeline.debiasing import debiased, rows_for
from unshortcut.pipeline.finish import finish
from unshortcut.pipeline.requests import removal_of
from unshortcut.pipeline.unlabelled import list_unlabelled, teacher_for
from unshortcut.pipeline.unlearning import Run
from unshortcut.session import DataSource, Names, Session, as_names
from unshortcut.session.shared import Shared, takes_shared
from unshortcut.user.code import Code, load_edits


@takes_shared
def debias(
    model: ModelSource,
    data: DataSource,
    attributes: Names = None,
    *,
    forget: str | None = None,
    out: PathLike | None = None,
    private: PathLike | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    base: ModelSource | None = None,
    masks: PathLike | None = None,
    unlabelled: PathLike | None = None,
    teacher: ModelSource | None = None,
    suspect: str | Sequence[str] | None = None,
    edits: Code | Sequence[Code] | None = None,
    **shared: Unpack[Shared],
) -> Result:
    """Return a copy of `model` that leans less on a shortcut. Given no attribute, find it first, as `discover` does.

    The record's `evidence` says what the claim rests on, and `collect` which images would make it firmer.

    Args:
        model: A folder, a checkpoint, a hub id or a module.
        data: A folder, a manifest, a DataFrame or Datasets by split. Test rows are not read.
        attributes: The columns that say which images have the shortcut.
        forget: A filter for the biased rows, such as "label=bird,patch=red", for the methods that unlearn them.
        out: The folder to write the model to.
        private: Where to write the model's private store, if not beside `out`.
        method: A method's name. By default it is chosen by what is known of the shortcut, and by trial.
        options: The method's options, by name.
        base: The weights that `model` was fine-tuned from, if they cannot be found automatically.
        masks: A folder with a picture for some or all images that shows where the subject is.
        unlabelled: A folder of images from where the model is used, without labels.
        teacher: The network that labels those. By default DINOv2-small, and with "none" the base.
        suspect: Descriptions such as "a man|a woman". An image-text model sorts the images by them into groups.
        edits: Functions from a PIL image to an edited one of the same class. The model learns to ignore them.

    Example:
        >>> result = unshortcut.debias(model, data, "colour", method="reweight")
        >>> result.record["evidence"] in ("real", "edited", "none")
        True
    """
    chosen = find_method(method or "auto", "debias")
    settings: Any = build_options(chosen.options, options, chosen.name)
    if unlabelled is None and teacher is not None:
        raise InputError("--teacher labels the images of --unlabelled. Name that folder too.")
    if unlabelled is not None and chosen.name != "auto" and "unlabelled" not in chosen.needs:
        raise InputError(f"Method {chosen.name} has no use for --unlabelled. Use distil, or leave --method out.")
    if edits and chosen.name != "auto" and "cue" not in chosen.needs:
        raise InputError(f"Method {chosen.name} cannot train against --edit. Use transplant, or leave --method out.")
    session = Session(data, shared, out=out, private=private, other_inputs=[model, base, masks, unlabelled, teacher])
    if unlabelled is not None:
        session.data.unlabelled = list_unlabelled(unlabelled, session.notes)
        session.output.reserve_store()
    session.data.listing = with_masks(session.data.listing, masks)
    conditions = None if forget is None else parse_filter(forget)
    bias = Bias.given(session, as_names(attributes), conditions, Found.behind(data), load_edits(edits), suspect)
    with repeatable(session.seed, session.device):
        bound = session.open(model)
        session.data.listing.verify()
        images = rows_for(session, bound, bias)
        run = Run(session, bound, removal_of(session, bound), chosen, settings, BaseFinder(session, bound, base))
        taught_by = None if unlabelled is None else teacher_for(session, bound, run.base, teacher)
        made = debiased(run, images, bias, taught_by)
        return Result(*finish(session, bound, made))
