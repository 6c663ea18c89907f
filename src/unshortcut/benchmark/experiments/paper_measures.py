"""The measurements behind the papers' figures. Each compares a class's aligned and conflicting images."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from unshortcut.algorithms.forget.cupid import sharpest
from unshortcut.auditing.diagnosis.gradcam import grad_cam
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.filters import matching
from unshortcut.datasets.groups import group_ids, is_aligned, usual_values
from unshortcut.datasets.images import Images
from unshortcut.engine.network import Network, batch_mean
from unshortcut.engine.sharpness import sharpness
from unshortcut.engine.steps import Diverged, Stepper
from unshortcut.metrics import detection
from unshortcut.models.classifier import Classifier

SIDES = ("aligned", "conflicting")
PERCENTAGES = (1, 2, 5, 10, 20, 30, 50, 75, 100)
MAX_SHARPNESS_IMAGES = 1200
# Test images of each side that are followed.
WATCHED = 64
ASCENT_POINTS = 12
PICTURES = 4


def learning(subject: Subject) -> list[dict[str, Any]]:
    """Figure 1a: accuracy by epoch over all classes, from the training record. A user's own model has none."""
    if not subject.record.report.get("curves"):
        return []
    usual = usual_values(subject.train, subject.attributes)
    index_of = dict(zip(subject.train.table["label"], subject.train.labels.tolist(), strict=True))
    curves = pd.DataFrame(subject.record.report["curves"])
    aligned = curves["label"].map(index_of).map(usual) == curves["attribute"]
    return [
        {"epoch": int(epoch), "split": split, "side": side, "count": int(part["count"].sum())}
        | {key: float(np.average(part[key], weights=part["count"])) for key in ("loss", "accuracy")}
        for (epoch, split, side), part in curves.groupby(["epoch", "split", np.where(aligned, *SIDES)])
    ]


def ascent(subject: Subject, original: Classifier) -> list[dict[str, Any]]:
    """Figure 1b: NegGrad again at the rate that it chose, run half as long again, watched on test images."""
    options = subject.record.report["options"]
    if not options["steps"]:
        return []
    network = Network(original, options["layers"])
    watched = _watched(subject)
    sides = _sides(subject, watched)
    stepper = Stepper(options["lr"], math.ceil(1.5 * options["steps"]), options["optimizer"], options["weight_decay"])
    batches = subject.train.of_classes(subject.classes).batches(options["batch_size"], subject.generator())
    gradients = (network.gradient(-batch_mean(batch, network.cross_entropy)) for batch in batches)

    def evaluate(step: int) -> list[dict[str, Any]]:
        logits = network.predict(watched)
        if not logits.isfinite().all():
            raise Diverged
        losses, hits = F.cross_entropy(logits, watched.labels, reduction="none"), logits.argmax(1) == watched.labels
        return [
            {"step": step, "side": side, "loss": losses[members].double().mean().item()}
            | {"accuracy": 100 * hits[members].double().mean().item()}
            for side, members in sides.items()
            if members.any()
        ]

    points = evaluate(0)
    with suppress(Diverged):
        for step in stepper.descend(network.parameters, gradients):
            if step % math.ceil(stepper.steps / ASCENT_POINTS) == 0:
                points += evaluate(step)
    return points


def sharpness_by_side(subject: Subject) -> dict[str, Any]:
    """Figures 1d and 4. Training rows are what CUPID splits; test rows have enough conflicting images."""
    train = subject.train.of_classes(subject.classes).sample(MAX_SHARPNESS_IMAGES, subject.generator())
    studied = {}
    for split, images in {"train": train, "test": _watched(subject)}.items():
        omega, sides = sharpness(subject.model, images), _sides(subject, images)
        flat, sharp = (omega[sides[side]].numpy() for side in SIDES)
        area = detection.auc(sharp, flat, (np.ones(len(sharp)), np.ones(len(flat))))
        picked = {k: sides["conflicting"][sharpest(omega, k)] for k in PERCENTAGES}
        studied[split] = {
            **{side: [float(f"{value:.3g}") for value in omega[sides[side]]] for side in SIDES},
            # The chance that a conflicting image is sharper than an aligned one.
            "auc": area and area.value,
            "causal_set": [{"k": k, "images": len(of), "conflicting": int(of.sum())} for k, of in picked.items()],
        }
    return studied


def attention(subject: Subject, conditions: dict[str, str] | None) -> dict[str, np.ndarray]:
    """Grad-CAM of the label's logit on a few test images of the class or the biased group, alike for every model."""
    test = subject.test
    shown = test[matching(test.table, conditions)] if conditions else test.of_classes(subject.classes)
    if not len(shown):
        return {}
    if subject.classes and subject.attributes:
        strata = _sides(subject, shown)["conflicting"].long()
    else:
        strata = group_ids(shown, subject.attributes)
    shown = shown.sample_evenly(strata, PICTURES, subject.generator())
    inputs, preprocessing = shown.inputs(), shown.decoder.preprocessing
    heat = grad_cam(subject.model, inputs, shown.targets)
    if heat is None or preprocessing is None:
        return {}
    pictures = (255 * preprocessing.to_unit(inputs)).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
    return {"pictures": pictures.cpu().numpy(), "heat": heat.detach().float().nan_to_num(0, 0).numpy()}


def _watched(subject: Subject) -> Images:
    images = subject.test.of_classes(subject.classes)
    return images.sample_each(_sides(subject, images)["aligned"].long(), WATCHED, subject.generator())


def _sides(subject: Subject, images: Images) -> dict[str, torch.Tensor]:
    aligned = is_aligned(images, usual_values(subject.train, subject.attributes), subject.attributes)
    return {"aligned": aligned, "conflicting": ~aligned}
