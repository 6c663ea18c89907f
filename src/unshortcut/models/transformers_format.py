"""transformers folders and hub models."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from unshortcut.errors import InputError, first_line, require_extra
from unshortcut.models.stored import Format, StoredModel, unreadable
from unshortcut.preprocessing import Preprocessing
from unshortcut.progress import Notes

# From this size up, ConvNeXt's processor squashes the picture and ignores crop_pct.
_CONVNEXT_SQUASH_SIZE = 384
# Mean differences from the processor's pixels, which run from 0 to 1.
_NOTED_DIFFERENCE, _REFUSED_DIFFERENCE = 0.005, 0.08


@dataclass
class TransformersFormat(Format):
    processor: Any

    def save(self, module: Any, folder: Path) -> dict[str, Any]:
        module.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        return {}

    def untrained(self, module: Any, class_count: int, pretrained: bool) -> nn.Module:
        return type(module)(module.config)


def load_transformers(address: str, notes: Notes | None = None) -> StoredModel:
    require_extra("transformers", "transformers", f"The model {address}")
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        module, report = transformers.AutoModelForImageClassification.from_pretrained(
            address, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # transformers passes on whatever its many loaders raise.
        raise unreadable(Path(address), error) from error
    if report["missing_keys"]:
        raise InputError(
            f"{address} has no weights for {sorted(report['missing_keys'])[0]}, so it is not a trained "
            "image classifier. Fine-tune it first."
        )
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(address, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read the image processor of {address}: {first_line(error)}. "
            "Save it beside the model with processor.save_pretrained()."
        ) from error
    names = [str(module.config.id2label[index]) for index in range(module.config.num_labels)]
    settings = _as_timm_settings(processor.to_dict(), getattr(module.config, "num_channels", 3))
    preprocessing = Preprocessing.from_config(settings, f"The image processor of {address}")
    difference = _difference(processor, preprocessing)
    if difference > _REFUSED_DIFFERENCE:
        raise InputError(
            f"The {type(processor).__name__} of {address} does more than resize, crop and normalise. "
            "Use the Python API, with the model and a Dataset of tensors that the processor made."
        )
    if difference > _NOTED_DIFFERENCE and notes is not None:
        notes.add(f"Pictures are prepared a little differently from the image processor of {address}.")
    return StoredModel(module, TransformersFormat(processor), names, preprocessing)


def _difference(processor: Any, preprocessing: Preprocessing) -> float:
    """Try both on a smooth picture, since a processor's settings do not show all that it does."""
    ramp = Image.linear_gradient("L")
    bands = [ramp, ramp.transpose(Image.Transpose.ROTATE_90), Image.radial_gradient("L")]
    picture = Image.merge("RGB", bands).resize((400, 300))
    ours = preprocessing.to_pixels(picture) / 255
    given = picture.convert("L") if len(ours) == 1 else picture
    theirs = processor(given, return_tensors="pt")["pixel_values"][0]
    return (preprocessing.to_unit(theirs) - ours).abs().mean().item() if theirs.shape == ours.shape else math.inf


def _as_timm_settings(processor: dict[str, Any], channels: int) -> dict[str, Any]:
    if "data_config" in processor:
        return dict(processor["data_config"])
    size, crop = processor.get("size") or {}, processor.get("crop_size")
    edge = size.get("shortest_edge")
    height, width = (edge, edge) if edge else (size.get("height"), size.get("width"))
    crop_pct, squash = 1.0, not edge
    if height and crop and processor.get("do_center_crop"):
        crop_pct = crop["height"] / (height + 1e-6)  # The nudge keeps floor(crop / crop_pct) at `height`.
        height, width = crop["height"], crop["width"]
    elif edge and processor.get("crop_pct"):
        squash = edge >= _CONVNEXT_SQUASH_SIZE
        crop_pct = 1.0 if squash else processor["crop_pct"]
    normalises = processor.get("do_normalize")
    return {
        "input_size": (channels, height, width),
        "mean": processor["image_mean"] if normalises else 0.0,
        "std": processor["image_std"] if normalises else 1.0,
        "crop_pct": crop_pct,
        "crop_mode": "squash" if squash else "center",
        "interpolation": Image.Resampling(int(processor.get("resample", 2))).name,
    }
