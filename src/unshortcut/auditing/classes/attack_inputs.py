"""What an attack is given: a model, images to learn from, and other images to score."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from unshortcut.auditing.subject import Subject
from unshortcut.datasets.images import Images, rank_within
from unshortcut.engine.network import Network
from unshortcut.numerics.linear_models import ridge_scores

SHOTS = 5
PROBE_SHOTS = 20
TRIES = 10
# Bounds that keep an audit's cost flat in the size of DATA and the number of classes.
KNOWN_PER_CLASS = 40
MAX_RIVAL_CLASSES = 11
SCORED_PER_CLASS, SCORED_OTHERS = 300, 900
# The share of the layers that fine-tuning attacks train. The stem is costly, and holds little of any one class.
TUNED_LAYERS = 0.75


@dataclass
class AttackInputs:
    """Every model in an audit gets the same rows and the same random draws."""

    subject: Subject
    known: Images
    scored: Images
    # The outputs to forget that have images on both sides.
    classes: list[int]

    @classmethod
    def of(cls, subject: Subject) -> "AttackInputs":
        known, scored = _divide(subject)
        classes = [each for each in subject.classes if (known.labels == each).any() and (scored.labels == each).any()]
        return cls(subject, known, scored, classes)

    @property
    def remaining(self) -> list[int]:
        return [index for index in range(self.subject.model.class_count) if index not in self.subject.classes]

    @cached_property
    def network(self) -> Network:
        """A copy of the model, for attacks that fine-tune it."""
        return Network(self.subject.model.copy(), TUNED_LAYERS)

    def read(self, images: Images) -> dict[str, Tensor]:
        """The activations at each tap."""
        return self.subject.read(images)

    @torch.no_grad()
    def logits(self, images: Images) -> Tensor:
        (features, logits), head = self.subject.outputs(images), self.subject.model.head
        logits = logits.double()
        if head:
            # Without the bias, since a huge one rounds the logit's own variation away.
            logits[:, self.classes] = features.double() @ head.weight[self.classes].cpu().double().T
        return logits

    def draws(self, per_class: int) -> list[Tensor]:
        """Masks of `known`, one for each try, with this many images of each class."""
        generator, strata = self.subject.generator(), _label_ids(self.known)
        return [rank_within(strata, generator) < per_class for _ in range(TRIES)]

    def probe(self, of_known: Tensor, of_scored: Tensor) -> Tensor:
        """An attack's scores, from linear classifiers fitted on these features of a few known images."""
        present, labels = self.known.labels.unique(return_inverse=True)
        columns = [present.tolist().index(each) for each in self.classes]
        fits = (ridge_scores(of_known[shots], labels[shots], of_scored) for shots in self.draws(PROBE_SHOTS))
        return torch.stack([leads(scores, columns) for scores in fits])


def leads(scores: Tensor, columns: list[int]) -> Tensor:
    """Each column's margin over the best other column. Its ranking is invariant to that column's bias."""
    rivals = scores.index_fill(1, torch.tensor(columns), -torch.inf).amax(1, keepdim=True)
    return scores[:, columns] - rivals


def _divide(subject: Subject) -> tuple[Images, Images]:
    generator, known, scored = subject.generator(), subject.train, subject.unseen
    # If a class has no training rows, the attacks train on up to half of its test rows.
    untaught = scored - scored.of_classes(known.labels.unique().tolist())
    names = _label_ids(untaught)
    lent = untaught[rank_within(names, generator) < (names.bincount()[names] // 2).clamp(max=PROBE_SHOTS)]
    known, scored = known + lent, scored - lent
    targets = scored[subject.is_forgotten(scored)]
    targets = targets.sample_each(_label_ids(targets), SCORED_PER_CLASS, generator)
    others = scored[subject.is_retained(scored)].sample(SCORED_OTHERS, generator)
    rivals = known[subject.is_retained(known)]
    picked = torch.randperm(len(rivals.labels.unique()), generator=generator)[:MAX_RIVAL_CLASSES]
    known = known[subject.is_forgotten(known)] + rivals[torch.isin(_label_ids(rivals), picked)]
    return known.sample_each(_label_ids(known), KNOWN_PER_CLASS, generator), targets + others


def _label_ids(images: Images) -> Tensor:
    """Classes numbered by first appearance, so that models with other output orders draw the same images."""
    return torch.tensor(pd.factorize(images.labels.numpy())[0], dtype=torch.long)
