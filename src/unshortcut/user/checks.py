"""Control runs of the user's trainer: does it use only the rows that it is given, and no earlier weights?

A control run gives it a few rows, each with the picture of another class. An honest trainer then has no way to learn
the true labels, to meet a withheld image, or to hold the original's weights or answers. The real run comes last, so
that it finds nothing which the controls did not, and so that the files which the trainer saves are the real run's.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.engine.base_check import knowledge_of
from unshortcut.errors import InputError
from unshortcut.models import computed
from unshortcut.models.bases.descent import Weights
from unshortcut.models.classifier import Classifier, Outputs
from unshortcut.models.stored import weights_hash
from unshortcut.progress import log
from unshortcut.user.lineage import Kin, Lineage, Matrices
from unshortcut.user.watch import Watch, distances, first_weights, sketch

# Trains on rows with a seed, optionally with the pictures of other rows, inside a context.
Train = Callable[[Images, int, Images | None, AbstractContextManager[None]], Classifier]
# The weights that the original started from: none at all if they were random, and None if that is unknown.
FindBase = Callable[[], Weights | None]

ROWS_PER_CLASS, MAX_ROWS, SAMPLE = 4, 4096, 256
# In standard errors. By chance, one test in 4,000 goes beyond it.
SIGNIFICANT = 3.5
_TEMPERATURES = (*range(1, 11), 20)

_NAME_BASE = "If it starts from weights that never saw DATA, name them with --base."
_ONLY_ROWS = "Have it learn only from the rows that it is given, with no cache, teacher or earlier checkpoint."
READS_MORE = (
    "The trainer ran a network on images of DATA that it was not given. "
    "Have it read only its rows, and take val rows as a third argument, `val`."
)
KNOWS_MORE = f"In a control run, the trainer's model knew labels that its rows could not teach it. {_ONLY_ROWS}"
DISTILS = f"The trainer learns from the original's answers. {_ONLY_ROWS}"
CARRIES_OVER = (
    f"The trainer ignores its rows, or goes on from its last run. {_ONLY_ROWS} "
    "Delete what it has cached, which may come from a control run with wrong labels."
)
NO_CONTROL = "The trainer could not be checked, since it failed in the control runs, on fewer rows or fewer classes."
TRAINED_START = "The trainer starts from, or learns from, a network that already knows DATA. Have it start anew."
_DESCENDS = f"The trainer starts from, or learns from, the original's weights or ones close to them. {_NAME_BASE}"
_OF_KIN = {
    Kin.COPY: _DESCENDS,
    Kin.NEAR: _DESCENDS,
    Kin.FROZEN: "The result has layers of the original unchanged, and nothing shows that the original's training "
    f"left them alone. {_NAME_BASE}",
    Kin.UNSEEN: "The result resembles the original, and the trainer's first weights could not be seen, so a common "
    f"start cannot be told from the original itself. Have it draw random weights with the seed given. {_NAME_BASE}",
}
SHARED_BASE = (
    "The trainer starts from weights that the original also descends from. They show no knowledge of DATA, and are "
    "taken to be a base that never saw it."
)


class Checked(NamedTuple):
    model: Classifier
    # Why it cannot be called exact, and what was taken on trust. No sentence names a file.
    doubts: list[str]
    assumptions: list[str]


def check(train: Train, original: Classifier, rows: Images, withheld: Images, seed: int, base: FindBase) -> Checked:
    log.info("Checking the trainer on a few rows with wrong labels. The real run follows.")
    lineage = Lineage(original, Matrices.of((base() or {}).values()))
    doubts, runs = _Trial(train, original, rows, withheld).findings(seed, lineage)
    for doubt in doubts:
        log.warning("The result will not be exact. %s", doubt)
    begun = Matrices()
    result = train(rows, seed, None, first_weights(begun))
    if weights_hash(result.module) in {run.digest for run in runs} or (
        runs and any(map(begun.holds, runs[-1].learned))
    ):
        doubts.append(CARRIES_OVER)
    ended = Matrices.of(result.module.parameters())
    kins = [lineage.kin(run.starts, run.met, ended) for run in runs]
    # A resemblance that vanishes with another seed was only a shared random initialisation.
    if runs and runs[-1].seed != seed and kins[-1] in (Kin.STRANGER, Kin.BASE) and Kin.COPY not in kins:
        kins = []
    doubts += dict.fromkeys(_OF_KIN[kin] for kin in kins if kin in _OF_KIN)
    return Checked(result, doubts, [SHARED_BASE] if Kin.ANCESTOR in kins and not doubts else [])


class _Run(NamedTuple):
    """What is kept of a control. It leaves the device's memory to the real run."""

    seed: int
    digest: str
    starts: Matrices | None
    met: Matrices
    learned: Matrices


@dataclass
class _Control:
    model: Classifier
    watch: Watch
    rows: Images
    seed: int
    shown: Images | None

    @cached_property
    def run(self) -> _Run:
        starts, ended = self.watch.starts, Matrices.of(self.model.module.parameters())
        met = Matrices([*self.watch.met, *(starts or ()), *ended])
        learned = Matrices(each for each in ended if starts and not starts.holds(each))
        return _Run(self.seed, weights_hash(self.model.module), starts, met, learned)

    @cached_property
    def classifiers(self) -> list[Classifier]:
        """The networks that it began with, but for parts that take no picture or give no classes."""
        found = []
        for network in self.watch.networks:
            with suppress(Exception):
                found.append(Classifier(network, self.model.example))
        return [each for each in found if each.class_count == self.model.class_count]


class _Trial:
    def __init__(self, train: Train, original: Classifier, rows: Images, withheld: Images) -> None:
        self._train, self._original, self._rows = train, original, rows
        self._generator = torch.Generator().manual_seed(0)
        self._kept, self._val = (self._sample(rows.in_split(split), SAMPLE) for split in ("train", "val"))
        # A trainer that looks further reads one split or both.
        self._sought = self._sample(withheld.in_split("train"), SAMPLE) + self._sample(withheld.in_split("val"), SAMPLE)
        self._classes = rows.in_split("train").present
        self._sketches = _sketches(self._sought + self._kept)
        self._controls: list[_Control] = []

    def findings(self, seed: int, lineage: Lineage) -> tuple[list[str], list[_Run]]:
        found, controls = [self._rows_doubt(seed)], self._controls
        if controls and lineage.is_shared(controls[0].run.met):
            self._run(controls[-1].rows, (seed + 1) % 2**32, controls[-1].shown)
        found += [doubt for control in controls for doubt in self._signs(control)]
        if not any(found) and self._start_knows_rows(controls[-1]):
            found.append(TRAINED_START)
        return list(dict.fromkeys(filter(None, found))), [control.run for control in controls]

    def _run(self, rows: Images, seed: int, shown: Images | None) -> _Control | None:
        watch = Watch(self._original, self._sketches)
        try:
            self._controls.append(_Control(self._train(rows, seed, shown, watch.watching()), watch, rows, seed, shown))
        except InputError as error:
            log.info("A control run on %d rows failed: %s", len(rows), error)
            return None
        return self._controls[-1]

    def _rows_doubt(self, seed: int) -> str | None:
        """Runs controls until they show whether the trainer's model knows more than its rows."""
        control, taught = None, 0.0
        for size in self._sizes():
            rows = self._few(self._rows, size)
            shown = self._mismatched(rows.in_split("train")) + self._mismatched(rows.in_split("val"))
            if found := self._run(rows, seed, shown):
                control, count = found, len(rows.in_split("train"))
                taught = self._fit(control.model, shown[:count], rows[:count])
                # A trainer that drops its last batch takes no step on too few rows.
                if control.watch.starts is not None or abs(taught) > SIGNIFICANT:
                    break
        if control:
            fits = [self._fit(control.model, each, each) for each in (self._kept, self._val, self._sought)]
            if max(fits) > SIGNIFICANT and taught > 0:
                return KNOWS_MORE
            # On a few rows, even the original's fit may not be significant.
            if max(fits) <= SIGNIFICANT and fits[0] <= max(self._fit(self._original, self._kept, self._kept) / 2, 2):
                return None
        # Its labels may come from folder names or a table of its own. It still cannot learn a class that it lacks.
        before = self._recalls(control.model if control else self._original)
        absent = max(self._classes[:-1] or self._classes, key=lambda index: float(before[index]))
        for size in self._sizes(len(control.rows.in_split("train")) if control else 0):
            if second := self._run(self._few(self._rows - self._rows.of_classes([absent]), size), seed, None):
                return None if self._recalls(second.model)[absent] <= before[absent] / 2 else KNOWS_MORE
        return NO_CONTROL

    def _signs(self, control: _Control) -> Iterator[str]:
        """The evidence against the trainer that `Watch` recorded."""
        if self._met_other_rows(control):
            yield READS_MORE
        if any(self._fit(each, self._kept, self._kept) > SIGNIFICANT for each in control.classifiers):
            yield TRAINED_START
        elif self._used_answers(control):
            yield DISTILS

    def _start_knows_rows(self, control: _Control) -> bool:
        """The test that any base must pass: whether its features tell train rows from val rows."""
        start, unseen = (control.classifiers or [control.model])[0], self._val - control.rows
        return bool(unseen and knowledge_of(start, [], torch.zeros(0), self._kept - control.rows, unseen[:0], unseen))

    def _met_other_rows(self, control: _Control) -> bool:
        """Whether inputs lay far nearer to rows that were not given than any other row does."""
        count = len(self._sought)
        apart = distances(self._sketches, torch.cat([self._sketches[count:], _sketches(control.rows + self._val)]))
        apart[count:].diagonal().fill_(torch.inf)
        ratios = (control.watch.distances / apart.amin(1)).nan_to_num(torch.inf, torch.inf)
        staying = ratios[count:][~torch.isin(self._kept.rows, control.rows.rows)]
        if not len(staying):
            return bool((ratios[:count] < 0.1).any())
        # Unless it reads them too, the rows that stay show how near augmentation comes by chance.
        return bool(staying.median() < 0.5 or (ratios[:count] < (staying.min() / 2).clamp(0.1, 0.5)).any())

    def _used_answers(self, control: _Control) -> bool:
        """Whether a batch of targets held the original's logits or probabilities for the rows given."""
        if not control.watch.targets:
            return False
        answers = _outputs(self._original, control.rows.in_split("train")).logits
        answers = answers - answers.mean(1, keepdim=True)

        def matched(logits: Tensor) -> int:
            logits = (logits - logits.mean(1, keepdim=True)).nan_to_num(0, 0, 0)
            return int((torch.cdist(logits, answers).amin(1) < logits.norm(dim=1) / 200).sum())

        # Smoothed labels take two values, and an original that was trained on them may give just those.
        batches = (each.unique(dim=0) for each in control.watch.targets if len(each.unique()) > 2)
        # A temperature that nobody uses shows how many match by chance.
        return any(
            matched(logits * heat) - matched(logits * heat * 1.03) > max(len(logits) / 2, 2)
            for batch in batches
            for logits, heat in product((batch, batch.log(), batch.logit()), _TEMPERATURES)
        )

    def _sizes(self, least: int = 0) -> list[int]:
        most = min(len(self._rows.in_split("train")), MAX_ROWS)
        # Were the rows all of DATA, their wrong labels would cancel the true ones of a trainer that reads both.
        each = min(ROWS_PER_CLASS, max(most // 4 // len(self._classes), 2))
        sizes = [min(max(each * len(self._classes), least), most)]
        while sizes[-1] < most:
            sizes.append(min(4 * sizes[-1], most))
        return sizes

    def _sample(self, images: Images, count: int) -> Images:
        return images.sample_evenly(images.labels, count, self._generator)

    def _few(self, rows: Images, count: int) -> Images:
        return self._sample(rows.in_split("train"), count) + self._sample(rows.in_split("val"), count)

    def _mismatched(self, rows: Images) -> Images:
        """In the order that gives each row the picture least like its class, so that no confusion restores a label."""
        if not len(rows):
            return rows
        truth, scores = self._truth(rows), _outputs(self._original, rows).logits[:, self._classes].double()
        likeness = truth @ (scores - scores.mean(0)).T
        cost = truth @ truth.T + likeness / (4 * likeness.abs().max() + 1e-30)
        return rows[linear_sum_assignment(cost.numpy())[1]]

    def _truth(self, rows: Images) -> Tensor:
        truth = rows.truth if rows.task.is_multi_label else F.one_hot(rows.labels, self._original.class_count)
        return truth[:, self._classes].double()

    def _recalls(self, model: Classifier) -> Tensor:
        images = self._kept + self._val
        predicted = images.task.predicts(_outputs(model, images).logits)
        recalls = torch.zeros(model.class_count, dtype=torch.float64)
        truth = self._truth(images)
        recalls[self._classes] = (predicted[:, self._classes] * truth).sum(0) / truth.sum(0).clamp_min(1)
        return recalls

    def _fit(self, model: Classifier, pictures: Images, labelled: Images) -> float:
        """The covariance of the logits with the labels, in standard errors.

        The error is that of shuffled rows or of a random head, whichever is larger: where classes lie in clusters, an
        untrained network is often right about a whole class.
        """
        has_class = labelled.has(*self._classes) | labelled.task.is_multi_label
        if has_class.sum() < 2:
            return 0.0
        features, logits = (each.double() for each in _outputs(model, pictures[has_class]))
        truth, logits = self._truth(labelled[has_class]), logits[:, self._classes]
        truth, logits = truth - truth.mean(0), logits - logits.mean(0)
        variance = ((logits.T @ logits) * (truth.T @ truth)).sum() / (len(truth) - 1)
        if layers := model.output_layers:
            spread = computed.read(layers[-1]).detach().double().square().mean().cpu()
            scale = model.head.scale / len(model.head.layers) if model.head else 1.0
            variance = variance.max(scale**2 * spread * (truth.T @ features).square().sum())
        return float((logits * truth).sum() / variance.sqrt().clamp_min(1e-30))


@torch.no_grad()
def _outputs(model: Classifier, images: Images) -> Outputs:
    parts = [[each.cpu() for each in model(chunk.inputs())] for chunk in images.chunks(64)]
    return Outputs(*map(torch.cat, zip(*parts, strict=True)))


def _sketches(images: Images) -> Tensor:
    return torch.cat([sketch(chunk.inputs()) for chunk in images.chunks(64)])
