"""Slices: images of one class that look alike, and that the model often gets wrong."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cache import RowCache
from unshortcut.datasets.images import Images
from unshortcut.discovery.experiment import compare_real, held_out
from unshortcut.discovery.findings import SHOWN_IMAGES, Exhibit, Finding
from unshortcut.discovery.probes import Probe
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.separation import best_split
from unshortcut.engine.network import map_images
from unshortcut.models.stages import cut_at
from unshortcut.models.taps import channels_first

SCORED_IMAGES = 1000
MIN_IMAGES = 8
MIN_SHARE = 0.4
MAX_SLICES = 3


def find_slices(scene: Scene) -> list[Finding]:
    """Where the features foretell the mistakes, on images that the forecast was not fitted on."""
    pool = scene.val if len(scene.val) else scene.train
    pool = pool.sample_evenly(pool.labels, SCORED_IMAGES, scene.generator)
    features_of = _feature_reader(scene)

    def detect(images: Images, output: int, probe: Probe, threshold: float) -> Tensor:
        members = images.labels == output
        if members.any():
            members[members.clone()] = probe(features_of(images[members]), images.rows[members])[:, 0] > threshold
        return members

    findings = []
    for output in pool.labels.unique().tolist():
        images = pool.of_classes([output])
        if len(images) < 2 * MIN_IMAGES:
            continue
        predictions = scene.logits(images).argmax(1)
        wrong = predictions != output
        if min(wrong.sum(), (~wrong).sum()) < MIN_IMAGES:
            continue
        probe = Probe(features_of(images), images.rows, wrong[:, None])
        scores = probe(features_of(images), images.rows)[:, 0]
        split = best_split(scores[wrong], scores[~wrong])
        if not split.is_wider_than(MIN_SHARE):
            continue
        inside, name = scores > split.threshold, scene.name(output)
        ours, rest = (100 * (~wrong)[side].float().mean().item() for side in (inside, ~inside))
        description = (
            f"The model is right on {ours:.0f}% of {int(inside.sum())} images of {name} that look alike, "
            f"and on {rest:.0f}% of the class's other images."
        )
        shares = 100 * inside.float().mean().item(), 0.0
        found = partial(detect, output=output, probe=probe, threshold=split.threshold)
        order = scores.argsort(descending=True)
        finding = Finding("slice", output, name, description, "slice", shares, found, images[order[inside[order]]])
        finding.evidence["accuracy"] = {"count": int(inside.sum()), "inside": round(ours, 1), "outside": round(rest, 1)}
        compare_real(scene, finding, held_out(scene, output))
        if scene.scale:
            ends = {"The slice": order[inside[order]][:SHOWN_IMAGES], "The rest": order[~inside[order]][-SHOWN_IMAGES:]}
            finding.exhibits = [Exhibit(k, scene.pictures(images[v]).cpu(), predictions[v]) for k, v in ends.items()]
        findings.append((rest - ours, finding))
    return [finding for _, finding in sorted(findings, key=lambda pair: -pair[0])[:MAX_SLICES]]


def _feature_reader(scene: Scene) -> Callable[[Images], Tensor]:
    """The base's last features, or else the model's own from halfway: its last ones would only restate its answer."""
    cut, cache = cut_at(scene.model, 0.5), RowCache()

    @torch.no_grad()
    def compute(images: Images) -> Tensor:
        if scene.onlooker is not scene.model:
            return scene.onlooker(images.inputs(), fast=True).features
        maps = cut.before(images.inputs(), fast=True).float()
        if maps.ndim == 4:
            maps = maps if cut.block is None else channels_first(cut.block, maps)
            return F.adaptive_avg_pool2d(maps, 2).flatten(1)
        return maps.mean(1) if maps.ndim == 3 else maps.flatten(1)

    return lambda images: map_images(images, lambda chunk: cache.fetch(chunk.keys, lambda new: compute(chunk[new])))
