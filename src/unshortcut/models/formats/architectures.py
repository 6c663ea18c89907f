"""What `--arch` names: a timm or torchvision constructor with its options."""

import ast
import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

import timm
import torchvision
from torch import nn

from unshortcut.errors import InputError, first_line, unknown
from unshortcut.models.formats.timm import create_timm, default_settings, require_architecture, size_arguments

TORCHVISION = "torchvision:"
_WIDTHS = [{"width_mult": width} for width in (0.25, 0.35, 0.5, 0.75, 1.25, 1.3, 1.4, 1.5, 2.0)]
# Constructor options that show in the weights, by the start of the name.
_VARIANTS: dict[str, list[dict[str, Any]]] = {
    "torchvision:googlenet": [{"aux_logits": False}],
    "torchvision:inception_v3": [{"aux_logits": False}],
    "torchvision:mobilenet_v2": _WIDTHS,
    "torchvision:mobilenet_v3": [{"reduced_tail": True}, *_WIDTHS],
    "torchvision:vit_": [{"representation_size": width} for width in (768, 1024, 1280)],
    "inception_v3": [{"aux_logits": True}],
    "vit_": [{"global_pool": "avg"}],
}
# With pretrained weights, these two change their input's normalisation inside the model.
_TRANSFORM_INPUT = ("torchvision:googlenet", "torchvision:inception_v3")
# Key names of older releases, which torchvision's own downloads still have.
_OLD_KEYS = (
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),
    (r"(encoder_layer_\d+\.mlp)\.linear_1\.", r"\1.0."),
    (r"(encoder_layer_\d+\.mlp)\.linear_2\.", r"\1.3."),
)


@dataclass(frozen=True)
class Architecture:
    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        """`NAME` or `NAME(option=value, ...)`, where the values are Python literals."""
        name, bracket, rest = text.partition("(")
        try:
            call: Any = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
            options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            if call.args or None in options:
                raise ValueError
        except (SyntaxError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"Cannot read --arch {text}. Write its options as in NAME(width_mult=0.5).") from error
        if not name.startswith(TORCHVISION):
            require_architecture(name)
        elif name not in (known := [TORCHVISION + each for each in torchvision.models.list_models(torchvision.models)]):
            raise unknown("architecture", name, known)
        return cls(name, options)

    @classmethod
    def called(cls, text: str) -> list[Self]:
        """Those that a name in a checkpoint may mean, such as `ResNet-18`."""

        def bare(name: str) -> str:
            return re.sub(r"[\W_]", "", name.lower())

        name = re.sub(r"^(torchvision(:|\.models\.)|(hf[-_]hub:)?timm[/:])", "", text.strip())
        known = [TORCHVISION + each for each in torchvision.models.list_models(torchvision.models)] + timm.list_models()
        found = [each for each in known if bare(each.removeprefix(TORCHVISION)) == bare(name)]
        if "." in name and name in timm.list_pretrained():
            return [cls(name)]
        return [cls(each) for each in (found[::-1] if "timm" in text else found)]

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self.options.items())
        return f"{self.name}({options})" if options else self.name

    @property
    def is_timm(self) -> bool:
        return not self.name.startswith(TORCHVISION)

    @property
    def settings(self) -> dict[str, Any]:
        """The preprocessing that the library uses by default."""
        if self.is_timm:
            return default_settings(self.name)
        side = self.options.get("image_size", 299 if self.name.endswith("inception_v3") else 224)
        return {"interpolation": "bilinear", "input_size": (3, side, side)}

    @property
    def assumed(self) -> dict[str, Any]:
        """Options that matter, were not given, and leave no sign in the weights."""
        is_open = self.name in _TRANSFORM_INPUT and "transform_input" not in self.options
        return {"transform_input": True} if is_open else {}

    def variants(self) -> list[Self]:
        """Itself, and then with each option that the weights may call for."""
        changes = next((each for start, each in _VARIANTS.items() if self.name.startswith(start)), [])
        unset = [change for change in changes if not change.keys() & self.options.keys()]
        return [replace(self, options=self.assumed | change | self.options) for change in [{}, *unset]]

    def present_key(self, key: str) -> str:
        for old, new in () if self.is_timm else _OLD_KEYS:
            key = re.sub(old, new, key)
        return key.replace("_orig_mod.", "")

    def build(self, class_count: int, size: tuple[int, int, int]) -> nn.Module:
        channels, side, _ = size
        if self.is_timm:
            arguments = size_arguments(self.name, side) | {"in_chans": channels} | self.options
            return create_timm(self.name, class_count, False, arguments)
        name = self.name.removeprefix(TORCHVISION)
        arguments = {"image_size": side} if name.startswith("vit_") else {}
        arguments |= {"init_weights": False} if self.name in _TRANSFORM_INPUT else {}
        try:
            return torchvision.models.get_model(name, **arguments | self.options | {"num_classes": class_count})
        except (AssertionError, TypeError, ValueError, NotImplementedError) as error:
            raise InputError(
                f"Cannot build {self} for {side} px: {first_line(error)}. Check --arch and --size."
            ) from error
