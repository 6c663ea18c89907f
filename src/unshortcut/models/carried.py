"""What a returned `nn.Module` carries with it, as a folder carries its record."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from unshortcut.models.stored import StoredModel
from unshortcut.preprocessing import Preprocessing
from unshortcut.upgrade import upgraded

# Plain text, so that copying, pickling and scripting the module need nothing of ours.
_ATTRIBUTE = "_unshortcut_record"


@dataclass(frozen=True)
class Carried:
    record: dict[str, Any]
    # Of every output, dropped ones included.
    names: list[str]
    preprocessing: Preprocessing | None


def attach(module: Any, stored: StoredModel, record: dict[str, Any], names: list[str]) -> None:
    settings = asdict(stored.preprocessing) if stored.preprocessing else None
    for part in module.modules():
        vars(part).pop(_ATTRIBUTE, None)
    setattr(module, _ATTRIBUTE, json.dumps({"record": record, "names": names, "preprocessing": settings}))
    if settings and hasattr(module, "pretrained_cfg"):
        module.pretrained_cfg = module.pretrained_cfg | settings


def carried_by(module: nn.Module) -> Carried | None:
    """Also found inside a wrapper, such as a Sequential that adds a softmax."""
    text = next((vars(part)[_ATTRIBUTE] for part in module.modules() if _ATTRIBUTE in vars(part)), None)
    if text is None:
        return None
    content = json.loads(text)
    settings = content["preprocessing"]
    return Carried(
        upgraded(content["record"]), content["names"], settings and Preprocessing.from_config(settings, "The module")
    )
