"""What the user suspects: an edit of their own, or words that sort the images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.cues import UNREAD
from unshortcut.datasets.groups import balancing_weights, most_telling_group
from unshortcut.datasets.images import Images
from unshortcut.discovery.cues.edits import OwnEdit
from unshortcut.discovery.experiment import MIN_REAL_GAP, TESTED_IMAGES, Answers, Swap, compare_real, held_out
from unshortcut.discovery.findings import SHOWN_IMAGES, Exhibit, Finding
from unshortcut.discovery.probes import Probe
from unshortcut.discovery.scene import Scene
from unshortcut.discovery.words import DESCRIBER, Describer
from unshortcut.engine.goals.validation import MIN_GROUP_SIZE
from unshortcut.engine.network import CHUNK_SIZE
from unshortcut.errors import InputError
from unshortcut.progress import track

SUSPECT_COLUMN = "suspect"
# On a CPU, the image-text model reads this many rounds of this many images. On a GPU it reads all.
ROUNDS, ROUND_IMAGES = 5, 96


def try_edit(scene: Scene, edit: OwnEdit) -> Finding:
    """Its class is the one that gains most wrong answers."""
    images = scene.unseen_first(lambda each: each, 2 * TESTED_IMAGES)
    shown, outputs = list[Tensor](), []
    for chunk in track(images.chunks(CHUNK_SIZE), "Editing"):
        pictures = edit.add(batch := scene.batch(chunk))
        shown = shown or [each[:SHOWN_IMAGES].to("cpu", copy=True) for each in (batch.pictures, pictures)]
        outputs.append(scene.run(scene.model, pictures).logits)
    before, after = scene.logits(images), torch.cat(outputs)
    was, now = before.argmax(1), after.argmax(1)
    errors = [each[each != images.labels].bincount(minlength=before.shape[1]) for each in (was, now)]
    output = max(images.present, key=lambda each: int(errors[1][each] - errors[0][each]))
    is_other, name = images.labels != output, scene.name(output)
    versions = {"untouched": before, "with_cue": after, "with_control": before}
    swap = Swap({key: logits[is_other] for key, logits in versions.items()}, [output])
    effect, is_confirmed = (swap.effect, swap.is_clear) if is_other.any() else (0.0, False)
    # As in the audit, an edit that takes a cue away shows as a fall in one class, whose answers may scatter.
    answers = Answers(images.labels, was, now, before.shape[1])
    if loss := answers.loss.max().item():
        effect, is_confirmed = max(effect, loss), True
    changed, accuracies = answers.changed, [replace(answers, after=each).accuracy for each in (was, now)]
    description = (
        f"{edit.name} changes {changed:.0f}% of the answers on {len(images)} images, and takes accuracy from "
        f"{accuracies[0]:.0f}% to {accuracies[1]:.0f}%."
    ) + f" Most new mistakes are {name}." * bool(errors[1][output] > errors[0][output])
    nowhere = partial(_has_value, values=np.full(images.total_rows, False), value=True)
    finding = Finding("edit", output, name, description, edit.name, (0.0, 0.0), nowhere, images[:0], cue_kind=edit.kind)
    finding.effect, finding.is_confirmed = max(effect, 0.0), is_confirmed and effect >= edit.least_effect
    finding.evidence = {"edit": edit.name, "changed": round(changed, 1), "accuracy": round(accuracies[1], 1)}
    finding.evidence |= swap.described if is_other.any() else {}
    titles = "A random draw", "The same, edited"
    finding.exhibits = [
        Exhibit(*each) for each in zip(titles, shown, (was[:SHOWN_IMAGES], now[:SHOWN_IMAGES]), strict=True)
    ]
    return finding


def descriptions_of(suspect: str | Sequence[str]) -> list[str]:
    given = [each.strip() for each in (suspect.split("|") if isinstance(suspect, str) else suspect)]
    if len({each.casefold() for each in given}) < max(len(given), 2) or {"", UNREAD} & {*given}:
        raise InputError(
            f'--suspect takes two or more different descriptions with | between them, such as "a man|a woman". '
            f"It got {'|'.join(given)!r}."
        )
    return given


@dataclass(frozen=True)
class Suspicion:
    """A model-labelled value for each row of DATA, or `UNREAD`."""

    descriptions: list[str]
    values: np.ndarray
    known: Images
    # How many of those the image-text model read itself. The others' values are estimated.
    read: int

    @classmethod
    def of(
        cls, scene: Scene, descriptions: list[str], describer: Describer, known: Images, more: Images
    ) -> "Suspicion":
        """It learns from `known`, and only labels `more`.

        The rare values within each class matter most, so each round reads the images most likely to have one.
        """
        if scene.scale is None:
            raise InputError("--suspect needs pictures, and DATA's inputs are none. Leave it out.")
        texts = describer.texts([f"this is a photo of {each.lower()}." for each in descriptions])

        def ask(chosen: Images) -> Tensor:
            chunks = track(chosen.chunks(CHUNK_SIZE // 4), "Reading with the image-text model")
            return torch.cat([describer.images(scene, each) for each in chunks]) @ texts.T

        read = known.sample_evenly(known.labels, ROUND_IMAGES, scene.generator)
        scores = ask(read)
        counts = scores.argmax(1).bincount(minlength=len(descriptions))
        if counts.topk(2).values[1] < min(MIN_GROUP_SIZE, len(read) / 8) / 2:
            raise InputError(
                f"The words of --suspect do not split the images: {counts.max()} of {len(read)} suit "
                f"“{descriptions[counts.argmax()]}” best. Describe what each kind of image shows in plain words, "
                "or add a column to DATA."
            )
        usual = F.one_hot(_tally(read.labels, scores, scene.model.class_count).argmax(1), len(descriptions)).bool()
        images = known + more
        if scene.model.example.is_cuda and len(rest := images - read):
            read, scores = read + rest, torch.cat([scores, ask(rest)])
        for _ in range(ROUNDS - 1):
            if len(rest := known - read):
                guess, is_usual = _spread(scene, read, scores, rest), usual[rest.labels]
                leads = guess[is_usual] - guess.masked_fill(is_usual, -torch.inf).amax(1)
                chosen = rest[leads.argsort()[:ROUND_IMAGES]]
                read, scores = read + chosen, torch.cat([scores, ask(chosen)])
        logits = torch.zeros(images.total_rows, len(descriptions))
        logits[read.rows] = scores
        if len(rest := images - read):
            logits[rest.rows] = _spread(scene, read, scores, rest).float()
        # Where a value is rare in a class, most images that only just have it are mistakes. So Bayes' rule applies.
        tally = _tally(known.labels, logits[known.rows], scene.model.class_count) + 1
        logits[known.rows] += tally.log()[known.labels]
        values = np.full(images.total_rows, UNREAD, dtype=object)
        values[images.rows.numpy()] = np.array(descriptions, object)[logits[images.rows].argmax(1).numpy()]
        return cls(descriptions, values, known, len(read - more))

    @property
    def described(self) -> dict[str, object]:
        counts = {each: int(_has_value(self.known, self.values, each).sum()) for each in self.descriptions}
        return {"values": counts, "read": self.read, "model_labelled_by": DESCRIBER}

    def finding(self, scene: Scene, column: str) -> Finding:
        """For the class and the value that are most closely tied. Only real images can confirm it."""
        known, train = self.known, self.known.in_split("train")
        table = pd.DataFrame({"label": train.labels.numpy(), column: self.values[train.rows.numpy()]})
        group = most_telling_group(table, [column])
        output, value = int(group["label"]), group[column]
        detect, name = partial(_has_value, values=self.values, value=value), scene.name(output)
        is_ours = train.labels == output
        ours, theirs = (100 * detect(train[side]).float().mean().nan_to_num().item() for side in (is_ours, ~is_ours))
        description = f"{ours:.0f}% of the images of {name} show “{value}”, against {theirs:.0f}% of the others."
        finding = Finding("suspicion", output, name, description, column, (ours, theirs), detect, train[:0], True)
        judged = held_out(scene, output)
        gap = compare_real(scene, finding, judged[torch.isin(judged.rows, known.rows)])
        finding.effect, finding.is_confirmed = gap or None, gap >= MIN_REAL_GAP
        finding.evidence["words"] = self.described | {"value": value}
        for each in self.descriptions:
            members = known[_has_value(known, self.values, each)]
            if len(drawn := members.sample_evenly(members.labels, SHOWN_IMAGES, scene.generator)):
                title = f"“{each}”: {len(members):,} images, model-labelled"
                finding.exhibits.append(Exhibit(title, scene.pictures(drawn).cpu(), scene.logits(drawn).argmax(1)))
        return finding


def _has_value(images: Images, values: np.ndarray, value: object) -> Tensor:
    return torch.tensor(values[images.rows.numpy()] == value, dtype=torch.bool)


def _tally(labels: Tensor, scores: Tensor, class_count: int) -> Tensor:
    """How often each class has each value."""
    return F.one_hot(labels, class_count).T.float() @ F.one_hot(scores.argmax(1), scores.shape[1]).float()


def _spread(scene: Scene, read: Images, scores: Tensor, rest: Images) -> Tensor:
    """Scores for `rest`, by regression on the onlooker's features, in which a class's rare values weigh more."""
    weights = balancing_weights(read.labels * scores.shape[1] + scores.argmax(1)).sqrt()

    def features(images: Images) -> Tensor:
        return torch.cat([scene.features(images), scene.textures(images).flatten(1)], 1)

    return Probe(features(read), read.rows, scores - scores.mean(1, keepdim=True), weights)(features(rest), rest.rows)
