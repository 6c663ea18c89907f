"""What a model leans on: how well its features hold the attribute, and how much its output follows it."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from unshortcut.auditing.diagnosis.sharpness import sharpness_figures
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.groups import attribute_ids, balancing_weights, group_ids
from unshortcut.datasets.images import Images
from unshortcut.metrics.estimates import Estimate, percentage, with_intervals
from unshortcut.numerics.linear_models import ridge, standardiser

MAX_PROBED = 2000


class _Reading(NamedTuple):
    """Per probed image: whether the probe read its attribute, its group, and the odds of a guess."""

    hits: Tensor
    groups: Tensor
    chance: Tensor
    of_class: Tensor


def diagnose(subjects: dict[str, Subject], forget_filter: dict[str, str] | None, access: str) -> dict[str, Any]:
    """audit.json's `diagnosis`. Sharpness is the original's if there is one: it shows what was learned."""
    role = "original" if "original" in subjects else "model"
    sharpness = sharpness_figures(subjects[role], forget_filter) if access == "weights" else None
    models = {each: _attribute_figures(subject) for each, subject in subjects.items() if subject.attributes}
    return {"models": models, "sharpness": sharpness and {"model": role} | sharpness}


def attribute_probe(subject: Subject) -> Estimate | None:
    """How often a linear probe reads a test image's attribute from the features, in percent, averaged over groups."""
    reading = _read_attribute(subject)
    return reading and _over_groups(reading.hits, reading.groups)


def sensitivity(subject: Subject) -> dict[str, float | None]:
    """How far the logits move when the features move along the attribute's direction, and along the class's.

    A direction joins the mean features of two test groups that differ only in the attribute, or only in the
    class. The head is linear, so the response is the distance between those groups' mean centred logits.
    """
    logits = subject.test_outputs.logits.double()
    keys = {"class": subject.test.labels.numpy(), "attribute": attribute_ids(subject.test, subject.attributes).numpy()}
    groups = pd.DataFrame((logits - logits.mean(1, keepdim=True)).numpy()).groupby(list(keys.values()))
    usable = groups.size() > 1
    means, noise = groups.mean()[usable], (groups.var().sum(axis=1) / groups.size())[usable]

    def response(fixed: int) -> float | None:
        """The root mean square over pairs, less what sampling alone adds to the distance between two means."""
        spread = means.groupby(level=fixed).var().sum(axis=1, min_count=1) - noise.groupby(level=fixed).mean()
        return math.sqrt(max(2 * spread.mean(), 0)) if spread.notna().any() else None

    attribute, label = response(fixed=0), response(fixed=1)
    figures = {"attribute": attribute, "class": label, "ratio": attribute and (attribute / label if label else None)}
    return {key: value and round(value, 3) for key, value in figures.items()}


def _attribute_figures(subject: Subject) -> dict[str, Any]:
    reading = _read_attribute(subject)
    figures = {"attribute_probe": reading and _over_groups(reading.hits, reading.groups)}
    if subject.classes:
        figures["class_attribute_probe"] = reading and _over_groups(
            reading.hits[reading.of_class], reading.groups[reading.of_class]
        )
    chance = reading and round(100 * float(reading.chance @ balancing_weights(reading.groups)), 3)
    return with_intervals(**figures) | {"probe_chance": chance, "sensitivity": sensitivity(subject)}


def _read_attribute(subject: Subject) -> _Reading | None:
    """Two-fold cross-fitting on test images, so that no image is scored by a probe that saw it."""

    def groups_of(images: Images) -> Tensor:
        # Numbered by first appearance, so that models with other output orders draw the same images.
        return torch.tensor(pd.factorize(group_ids(images, subject.attributes).numpy())[0], dtype=torch.long)

    generator = subject.generator()
    images = subject.test.sample_evenly(groups_of(subject.test), MAX_PROBED, generator)
    groups = groups_of(images)
    images = images[groups.bincount()[groups] > 1]
    if not subject.attributes or not len(images):
        return None
    groups, values = groups_of(images), attribute_ids(images, subject.attributes)
    # The probe chooses among the values that the image's class has, so knowing the class is worth exactly chance.
    offered = torch.zeros(subject.model.class_count, int(values.max()) + 1, dtype=torch.bool)
    offered[images.labels, values] = True
    offered = offered[images.labels]
    has_choice = offered.sum(1) > 1
    if not has_choice.any():
        return None
    images, groups, values, offered = images[has_choice], groups[has_choice], values[has_choice], offered[has_choice]
    features = subject.outputs(images).features.double()
    hits = torch.zeros(len(images), dtype=torch.bool)
    for rows, _ in StratifiedKFold(2, shuffle=True, random_state=subject.seed).split(groups, groups):
        fitted = torch.isin(torch.arange(len(images)), torch.tensor(rows))
        mean, spread = standardiser(features[fitted])
        scaled = (features - mean) / spread
        weights = balancing_weights(groups[fitted]) * fitted.sum()
        targets = F.one_hot(values[fitted], offered.shape[1])
        matrix, bias = ridge(scaled[fitted], targets, math.sqrt(scaled.shape[1]), weights)
        scores = (scaled[~fitted] @ matrix + bias).masked_fill(~offered[~fitted], -torch.inf)
        hits[~fitted] = scores.argmax(1) == values[~fitted]
    return _Reading(hits, groups, 1 / offered.sum(1).double(), subject.is_forgotten(images))


def _over_groups(hits: Tensor, groups: Tensor) -> Estimate | None:
    """The mean of the groups' rates, with Wilson's interval at the effective sample size."""
    if not len(hits):
        return None
    weights = balancing_weights(groups)
    return percentage(np.full(round(1 / float(weights.square().sum())), float(hits.double() @ weights)))
