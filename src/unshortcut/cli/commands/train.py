from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.running import for_api, show_model


@flags.takes_shared
def train(
    data: flags.Data,
    out: flags.Out,
    arch: Annotated[str | None, Option(metavar="NAME", help="A timm name. By default resnet18.a1_in1k.")] = None,
    size: Annotated[int | None, Option(metavar="PX", help="By default the architecture's own.")] = None,
    epochs: Annotated[int | None, Option(help="By default 6.")] = None,
    lr: Annotated[float | None, Option(help="By default 1e-3, or 3e-5 for a pretrained transformer.")] = None,
    batch_size: Annotated[int | None, Option(help="By default 64.")] = None,
    weight_decay: Annotated[float | None, Option(help="By default 1e-3.")] = None,
    pretrained: Annotated[bool | None, Option(help="Start from timm's weights (default) or random ones.")] = None,
    augment: Annotated[bool | None, Option(help="Random crops and flips. Off by default.")] = None,
    like: Annotated[str | None, Option(metavar="MODEL", help="Reuse this model's architecture and recipe.")] = None,
    without: Annotated[list[str] | None, Option(metavar="CLASS|FILTER", help="Rows to leave out. Repeatable.")] = None,
    without_images: Annotated[
        str | None, Option(metavar="FILE|FOLDER", help="Images to leave out, with their copies.")
    ] = None,
    removable: Annotated[bool | None, Option(help="Fit only the head, so that forget is exact and instant.")] = None,
    attributes: flags.Attributes = None,
    private: flags.Private = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Train a classifier, or a reference that never saw some rows."""
    arguments = for_api(locals())
    show_model(unshortcut.train(**arguments), as_json)
