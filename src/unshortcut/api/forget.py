import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from unshortcut.algorithms.registry import Method, find_method
from unshortcut.api.audit import audit
from unshortcut.api.result import Result
from unshortcut.datasets.named_images import ImageNames
from unshortcut.engine.job import Limits
from unshortcut.errors import InputError
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.options import build_options
from unshortcut.outputs import OutputFolder
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.removal.access import Access, check_access
from unshortcut.removal.forgetting import Asked, remove
from unshortcut.removal.jobs import Settings
from unshortcut.removal.user_methods import BY_TRAINER, trainer_method, user_method
from unshortcut.session import DataSource, Names, Session, as_names
from unshortcut.session.shared import Shared, takes_shared
from unshortcut.user.code import is_code, load


@takes_shared
def forget(
    model: ModelSource,
    data: DataSource,
    classes: Names = None,
    *,
    images: ImageNames = None,
    forget: str | None = None,
    access: Access | None = None,
    base: ModelSource | None = None,
    trainer: str | Callable[..., Any] | None = None,
    max_loss: float | None = None,
    budget: float | None = None,
    out: PathLike | None = None,
    private: PathLike | None = None,
    receipt: PathLike | None = None,
    ticket: str | None = None,
    drop_output: bool = False,
    method: str | Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **shared: Unpack[Shared],
) -> Result:
    """Return a copy of `model` that has forgotten classes or single images.

    Args:
        model: A model folder, a checkpoint, a hub id or an `nn.Module`. It is never changed.
        data: The images that it was trained on: a manifest, a folder, a DataFrame or Datasets.
        classes: The classes to forget, by name or by output index.
        images: The images to forget: a folder, a file that lists them, their paths, or positions in the Dataset.
        forget: A filter that names the rows to forget, such as "owner=acme".
        access: What an attacker of the class holds. By default the "weights"; "outputs" is weaker and quicker.
        base: The weights that `model` was fine-tuned from, if they cannot be found.
        trainer: Your own `trainer(train, seed[, val])`, which then trains the result on the rows that stay.
        max_loss: The points of validation accuracy that the classes which stay may lose. By default 2.
        budget: The most time to spend, as a share of retraining's.
        out: The folder to write the model to. It may be published whole.
        private: Where to keep the history of removed images. By default beside `out`, in `OUT.private`.
        receipt: A folder for an audit of everything that was ever removed, with a replay of an exact result.
        ticket: Your own name for the request, for the record and for the receipt's request.html.
        drop_output: Also take the class's output and name out of the model.
        method: One of `unshortcut.methods()`, or your own `method(model, forget, retain)`.
        options: The method's options.

    Example:
        >>> result = unshortcut.forget(model, data, "coat", out=out)
        >>> result.record["forgotten_classes"], result.record["access"]
        (['coat'], 'weights')
    """
    by_image = _is_by_image(as_names(classes), images, forget, drop_output)
    limits = _limits(max_loss, budget)
    code = load(method) if method is not None and is_code(method) else None
    named: Method | None = user_method(code) if code else None
    if isinstance(method, str) and not code:
        named = find_method(method, "forget", for_images=by_image)
    check_access(access, named, by_image)
    if named:
        build_options(named.options, options, named.name)
    inputs = [model, images, base]
    session = Session(
        data, shared, out=out, private=private, other_inputs=inputs, multi_label=not by_image, trainer=trainer
    )
    if receipt is not None:
        check_receipt(session, receipt, [data, *inputs, shared.get("not_copies")], shared.get("overwrite", False))
    if by_image:
        session.output.reserve_store()
    with repeatable(session.seed, session.device):
        bound = session.open(model)
        finder = BaseFinder(session, bound, base)
        if code:
            named = user_method(code, bound)
        elif session.trainer and method in (None, BY_TRAINER):
            named = trainer_method(session, bound, finder)
        asked = Asked(as_names(classes), images, forget, ticket, access, drop_output)
        finished = remove(session, bound, asked, Settings(named, options, finder, limits))
    result = Result(*finished)
    return result if receipt is None else with_receipt(session, result, model, data, base, access, receipt, shared)


def _is_by_image(classes: list[str], images: ImageNames, forget: str | None, drop_output: bool) -> bool:
    if bool(classes) == (images is not None or forget is not None):
        raise InputError("Name one of two things to forget: classes with --class, or rows with --images or --forget.")
    if drop_output and not classes:
        raise InputError("--drop-output takes out a class's output, so it needs --class.")
    return not classes


def _limits(max_loss: float | None, budget: float | None) -> Limits:
    if max_loss is not None and not 0 <= max_loss <= 100:
        raise InputError(f"--max-loss is in points of accuracy, from 0 to 100, but got {max_loss}.")
    if budget is not None and not 0 < budget < float("inf"):
        raise InputError(f"--budget is a share of retraining's time, such as 0.25, but got {budget}.")
    return Limits(max_loss, budget)


def check_receipt(session: Session, receipt: PathLike, inputs: list[object], overwrite: bool) -> None:
    """Before any work, so that a bad folder costs none."""
    path = OutputFolder(receipt, overwrite, [*inputs, *session.data.listing.files]).path
    outputs = [each.path for each in (session.output.folder, session.output.store) if each]
    if any(path.is_relative_to(each) or each.is_relative_to(path) for each in outputs):
        raise InputError(f"--receipt {receipt} names the removed files, so it must lie apart from --out. Move it.")


def with_receipt(
    session: Session,
    result: Result,
    original: ModelSource,
    data: DataSource,
    base: ModelSource | None,
    access: Access | None,
    receipt: PathLike,
    shared: Shared,
) -> Result:
    """An exact result is replayed. Any other is compared with one retrained model, if DATA can train one."""
    passed: Shared = {**shared, "history": None, "not_copies": None}
    cleaned: ModelSource = result.model
    if result.out and isinstance(original, str | os.PathLike):
        # The saved model is what ships, and it describes itself.
        cleaned, store = result.out, session.output.store if result.record["store"] else None
        passed |= {
            "arch": None,
            "labels": None,
            "size": None,
            "preprocess": None,
            "history": store.path if store else None,
        }
    is_replayed = result.record["replay"] is not None
    has_every_class = len(session.data.listing.label_names()) >= result.record["class_count"] - len(
        result.record["forgotten_classes"]
    ) + len(result.record["classes"])
    found = audit(
        cleaned,
        data,
        original=original,
        base=base,
        access=access,
        replay=is_replayed,
        retrain=0 if is_replayed or not has_every_class else 1,
        trainer=session.trainer.code if session.trainer else None,
        require="forgotten",
        out=Path(receipt),
        **passed,
    )
    return replace(result, receipt=found)
