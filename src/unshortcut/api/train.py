from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Unpack

from unshortcut.api.result import Result
from unshortcut.caveats import caveat
from unshortcut.datasets.filters import format_filter, parse_filter, rows_meeting, split_by_filter
from unshortcut.datasets.named_images import ImageNames
from unshortcut.engine.recipe import Recipe
from unshortcut.errors import InputError
from unshortcut.models.bases.search import is_from_scratch, with_published_weights
from unshortcut.models.formats.timm import new_timm
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.options import build_options
from unshortcut.pipeline.bases import BaseFinder
from unshortcut.pipeline.finish import finish
from unshortcut.pipeline.removable import RemovableOptions
from unshortcut.pipeline.requests import removal_of
from unshortcut.pipeline.training import adopted, trained_by_recipe, trained_by_trainer
from unshortcut.records import Record
from unshortcut.records.provenance import BasePin
from unshortcut.session import BoundModel, DataSource, Names, Session, as_names
from unshortcut.session.shared import Shared, takes_shared

UNSCORED = caveat("trained-without-val")

DEFAULT_ARCH = "resnet18.a1_in1k"
# For a backbone that no row tunes. Its own size, 518 px, takes over five times as long.
FROZEN_ARCH, FROZEN_SIZE = "vit_small_patch14_dinov2.lvd142m", 224


@takes_shared
def train(
    data: DataSource,
    *,
    out: PathLike | None = None,
    private: PathLike | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    weight_decay: float | None = None,
    pretrained: bool | None = None,
    augment: bool | None = None,
    mirror: bool | None = None,
    warmup: float | None = None,
    depth_decay: float | None = None,
    fit_head: bool | None = None,
    like: ModelSource | None = None,
    base: ModelSource | None = None,
    without: Names = None,
    without_images: ImageNames = None,
    trainer: str | Callable[..., Any] | None = None,
    removable: bool | None = None,
    balance: Names = None,
    core: str | None = None,
    attributes: Names = None,
    **shared: Unpack[Shared],
) -> Result:
    """Train a timm classifier, or with `like`, another model's architecture by its recipe.

    Args:
        data: A folder of class folders, a manifest, a DataFrame, or Datasets.
        out: The folder to write. A run that was killed goes on from its last epoch when it is repeated.
        private: Where the private store goes. By default beside `out`.
        epochs: By default 10.
        lr: The peak learning rate. By default it suits the scale of pretrained weights, and is 1e-3 from scratch.
        batch_size: By default 64.
        weight_decay: AdamW's, by default 1e-3.
        pretrained: Start from timm's weights (the default) or from random ones.
        augment: Random crops. By default on for pictures, and off for a Dataset's tensors.
        mirror: Random flips with the crops. By default on unless the classes have a handedness, as digits do.
        warmup: The share of the steps over which the learning rate rises, by default 0.05.
        depth_decay: The first layer's share of the last one's learning rate. By default 1 with BatchNorm, else 0.1.
        fit_head: Fit the head on a pretrained model's features first. On by default.
        like: A model whose architecture and recipe to use. What was removed from it stays out.
        base: The weights that `like` was fine-tuned from, where they cannot be found unasked.
        without: Classes, or filters whose rows are left out with their copies. A class keeps its output.
        without_images: Images to leave out, with their copies.
        trainer: Your own `trainer(train, seed[, val])`, which trains in place of the recipe of `like`.
        removable: Fit only the head, in closed form, so that `forget` can take images out of it exactly.
        balance: For a removable model, columns whose groups get equal weight, also after every removal.
        core: For a removable model, a filter for rows that nobody can ask to remove. They fine-tune the backbone.
        attributes: Columns to break the learning curves down by.

    Example:
        >>> reference = unshortcut.train(data, like=model, without="coat", epochs=1, out=out)
        >>> reference.record["forgotten_classes"]
        ['coat']
    """
    session = Session(
        data,
        shared,
        out=out,
        private=private,
        other_inputs=[like, base, without_images],
        multi_label=True,
        trainer=trainer,
    )
    given = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "weight_decay": weight_decay}
    given |= {"pretrained": pretrained, "augment": augment, "mirror": mirror, "warmup": warmup}
    given |= {"depth_decay": depth_decay, "fit_head": fit_head}
    changes = {key: value for key, value in given.items() if value is not None}
    recipe = build_options(Recipe, changes, "train")
    if base is not None and like is None:
        raise InputError("--base names what the model in --like started from. To choose new weights, use --arch.")
    if trainer is not None and like is None:
        raise InputError("--trainer needs --like, the model whose classes, format and removals the result takes.")
    if trainer is not None and (idle := [*changes, *["removable"] * bool(removable)]):
        raise InputError(f"The trainer has its own settings, so --{idle[0].replace('_', '-')} does not apply.")
    if attributes is None:
        columns = [c for c in session.data.listing.likely_attributes() if (session.data.listing.table[c] != "").all()]
    else:
        columns = session.data.listing.attribute_columns(as_names(attributes))
    with repeatable(session.seed, session.device):
        is_frozen = bool(removable) and core is None and recipe.pretrained
        bound = _new(session, recipe, is_frozen=is_frozen) if like is None else session.open(like)
        if pretrained and base is None and is_from_scratch(bound.stored):
            bound = _pretrained_twin(session, bound)
        settings = _removable(session, bound, False if trainer else removable, as_names(balance), core)
        if settings and not settings.core and (idle := sorted(changes.keys() - {"pretrained"})):
            flag = idle[0].replace("_", "-")
            raise InputError(f"--removable solves the head without steps, so --{flag} applies only with --core.")
        classes, filters = _exclusions(bound, as_names(without))
        if not (settings and bound.history.removable_head):
            session.data.listing.verify()
        removal, finder = removal_of(session, bound, classes, without_images, filters), BaseFinder(session, bound, base)
        if settings or removal.request.hashes:
            session.output.reserve_store()
        if session.trainer:
            made = trained_by_trainer(session, bound, removal, finder, session.seed)
            made = replace(made, model=adopted(bound, made.model, session.trainer.code.name))
        else:
            made = trained_by_recipe(
                session, bound, removal, finder, session.seed, changes, removable=settings, curves_by=columns
            )
        if not len(removal.kept.in_split("val")):
            session.notes.add(
                UNSCORED, "DATA has no val rows and nothing was held out, so accuracy on unseen images is not known."
            )
        return Result(*finish(session, bound, made))


def _removable(
    session: Session, bound: BoundModel, removable: bool | None, balance: list[str], core: str | None
) -> RemovableOptions | None:
    """The flags, over what the model's record says."""
    recorded = RemovableOptions.recorded(bound.record)
    if not (recorded if removable is None else removable):
        if balance or core is not None:
            raise InputError(
                f"--{'balance' if balance else 'core'} is for a model that is built for removal. Add --removable."
            )
        return None
    settings = recorded or RemovableOptions()
    if core is not None:
        train = bound.images.in_split("train")
        if len(train[rows_meeting(train.table, parse_filter(core), "row of the train split")].present) < 2:
            raise InputError(f"--core {core} has rows of one class, and fine-tuning needs two or more. Widen it.")
        settings = replace(settings, core=format_filter(parse_filter(core)))
    return replace(settings, balance=session.data.listing.attribute_columns(balance) or settings.balance)


def _new(session: Session, recipe: Recipe, *, is_frozen: bool) -> BoundModel:
    """An untrained timm model whose record holds the recipe, so that it is trained as any other is trained again."""
    size, labels = session.hints.size, session.data.listing.label_names()
    if size is not None and size < 1:
        raise InputError(f"--size must be at least 1, but got {size}.")
    names = sorted({session.data.label_map.get(label, label) for label in labels}, key=_natural)
    if len(names) < 2:
        raise InputError(f"Training needs two classes or more, and DATA has only {names[0]!r}.")
    arch = session.hints.arch or DEFAULT_ARCH
    if is_frozen and not session.hints.arch:
        arch, size = FROZEN_ARCH, size or FROZEN_SIZE
    stored = new_timm(arch, names, size, recipe.pretrained, session.data.listing.multi_label)
    return session.join(replace(stored, record=Record(recipe=asdict(recipe))))


def _pretrained_twin(session: Session, bound: BoundModel) -> BoundModel:
    """The published weights of a model that itself began from random ones."""
    module = with_published_weights(bound.stored, bound.model.output_layers)
    recipe = (bound.record.recipe or asdict(Recipe())) | {"pretrained": True, "fit_head": True}
    record = replace(bound.record, recipe=recipe, provenance=replace(bound.record.provenance, base=BasePin()))
    return session.join(replace(bound.stored, module=module), replace(bound.history, record=record))


def _exclusions(bound: BoundModel, without: list[str]) -> tuple[list[int], list[str]]:
    """Sort `without` into classes and filters."""
    table = bound.every_row.in_split("train").table
    known = {*table["label"], *bound.classes.names}
    filters = [text for text in without if "=" in text and text not in known]
    classes = bound.outputs_named(text for text in without if text not in filters)
    for text in filters:
        split_by_filter(table, parse_filter(text))
    return classes, [format_filter(parse_filter(text)) for text in filters]


def _natural(name: str) -> tuple[bool, int, str]:
    """Puts 2 before 10, so that numbered classes keep their numbers as outputs."""
    digits = name.removeprefix("#")
    return (False, int(digits), name) if digits.isdecimal() else (True, 0, name)
