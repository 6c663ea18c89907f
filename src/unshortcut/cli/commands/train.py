from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.running import for_api, show_model


@flags.takes_shared
def train(
    data: flags.Data,
    out: flags.Out,
    arch: Annotated[
        str | None, Option(metavar="NAME", help="A timm name. By default ResNet-18, or if frozen DINOv2.")
    ] = None,
    size: Annotated[int | None, Option(metavar="PX", help="By default the architecture's own.")] = None,
    epochs: Annotated[int | None, Option(help="By default 10.")] = None,
    lr: Annotated[float | None, Option(help="By default it suits the starting weights.")] = None,
    batch_size: Annotated[int | None, Option(help="By default 64.")] = None,
    weight_decay: Annotated[float | None, Option(help="By default 1e-3.")] = None,
    pretrained: Annotated[bool | None, Option(help="Start from timm's weights (default) or random ones.")] = None,
    augment: Annotated[bool | None, Option(help="Random crops. On by default.")] = None,
    mirror: Annotated[bool | None, Option(help="Flips too. By default unless the classes have a handedness.")] = None,
    warmup: Annotated[float | None, Option(metavar="SHARE", help="Of the steps. By default 0.05.")] = None,
    depth_decay: Annotated[
        float | None, Option(metavar="SHARE", help="Layer-wise decay: the first layer's share of --lr.")
    ] = None,
    fit_head: Annotated[bool | None, Option(help="Fit a pretrained model's head first. On by default.")] = None,
    like: Annotated[str | None, Option(metavar="MODEL", help="Reuse this model's architecture and recipe.")] = None,
    base: Annotated[str | None, Option(metavar="WEIGHTS", help="What --like was fine-tuned from.")] = None,
    without: Annotated[list[str] | None, Option(metavar="CLASS|FILTER", help="Rows to leave out. Repeatable.")] = None,
    without_images: Annotated[
        list[str] | None, Option(metavar="FILE|FOLDER", help="Images to leave out, with their copies. Repeatable.")
    ] = None,
    trainer: flags.Trainer = None,
    removable: Annotated[bool | None, Option(help="Fit only the head, so that forget is exact and instant.")] = None,
    balance: Annotated[
        list[str] | None, Option(metavar="COL", help="With --removable: equal weight for its groups. Repeatable.")
    ] = None,
    core: Annotated[
        str | None, Option(metavar="FILTER", help="With --removable: rows that stay for good, and tune the backbone.")
    ] = None,
    attributes: flags.Attributes = None,
    private: flags.Private = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Train a classifier, or a reference that never saw some rows."""
    arguments = for_api(locals())
    show_model(unshortcut.train(**arguments), as_json)
