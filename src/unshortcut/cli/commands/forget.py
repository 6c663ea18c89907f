from typing import Annotated, Any

from typer import Option

import unshortcut
from unshortcut.cli import flags
from unshortcut.cli.running import for_api, show_model


@flags.takes_shared
def forget(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="The class to forget. Repeatable.")
    ] = None,
    images: Annotated[
        str | None, Option(metavar="FILE|FOLDER", help="The images to forget: a folder, or a list of paths.")
    ] = None,
    forget: Annotated[str | None, Option(metavar="FILTER", help="The rows to forget, such as owner=acme.")] = None,
    access: Annotated[
        str | None,
        Option(
            metavar="weights|outputs", help="What an attacker of the class holds. By default weights, if DATA allows."
        ),
    ] = None,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="What MODEL was fine-tuned from: a timm name, a hub id or a folder.")
    ] = None,
    drop_output: Annotated[
        bool, Option("--drop-output", help="Also take the class's output out of the model.")
    ] = False,
    method: flags.Method = None,
    options: flags.Set = None,
    private: flags.Private = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Make a model forget a class, or single images."""
    arguments = for_api(locals())
    show_model(unshortcut.forget(**arguments), as_json)
