"""How the weights in a trainer's run are related to the original's.

Hidden units can come in any order, so two hidden layers resemble each other only if they have an ancestor in common.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from unshortcut.models.bases.descent import is_related
from unshortcut.models.classifier import Classifier

# A common ancestor lies about as far from the original as from the result. A start that is this much nearer is none.
NEARER = 3


class Matrix(NamedTuple):
    size: int
    # A few thousand entries tell as much as all.
    entries: Tensor


class Matrices(list[Matrix]):
    """Weight matrices without their names, which differ between wrappers and libraries."""

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> Self:
        matrices = (each.detach() for each in tensors if not nn.parameter.is_lazy(each) and each.ndim > 1)
        return cls(
            Matrix(each.numel(), each.flatten()[:: each.numel() // 4096 | 1].to("cpu", torch.float32, copy=True))
            for each in matrices
            if each.is_floating_point()
        )

    def relative(self, of: Matrix) -> Matrix | None:
        """The nearest one that resembles it."""
        alike = (each for each in self if each.size == of.size and is_related(each.entries, of.entries))
        return min(alike, key=lambda each: _gap(each, of), default=None)

    def holds(self, matrix: Matrix) -> bool:
        return any(_is_same(each, matrix) for each in self)


class Kin(Enum):
    """How a trainer's weights are related to the original's."""

    STRANGER = auto()
    BASE = auto()
    # An ancestor of the original and of the result, which is not the base that is known.
    ANCESTOR = auto()
    # The original's weights, and never trained: its backbone, or a base that neither model changed.
    FROZEN = auto()
    # Related, and trained where no start could be seen.
    UNSEEN = auto()
    NEAR = auto()
    COPY = auto()


@dataclass
class Lineage:
    original: Classifier
    base: Matrices

    def is_shared(self, weights: Matrices) -> bool:
        """Whether they resemble a hidden layer of the original that the base does not explain."""
        hidden = (each for each, is_head in self._originals if not is_head)
        return any(weights.relative(each) and not self.base.relative(each) for each in hidden)

    def kin(self, starts: Matrices | None, met: Matrices, result: Matrices) -> Kin:
        """`met` are all the weights that a control run held, and `starts` those at its first gradient."""
        body = Counter(self._kin(each, starts, met, result) for each, is_head in self._originals if not is_head)
        # Heads on equal features resemble each other by learning alone, so only an equal one tells.
        heads = (each for each, is_head in self._originals if is_head and each.entries.any())
        if body[Kin.COPY] or any(met.holds(each) and not self.base.holds(each) for each in heads):
            return Kin.COPY
        if body[Kin.NEAR] > body[Kin.ANCESTOR] + body[Kin.BASE]:
            return Kin.NEAR
        # Frozen layers below an ancestor's are that ancestor's too.
        return next((kin for kin in (Kin.UNSEEN, Kin.ANCESTOR, Kin.FROZEN, Kin.BASE) if body[kin]), Kin.STRANGER)

    def _kin(self, theirs: Matrix, starts: Matrices | None, met: Matrices, result: Matrices) -> Kin:
        base, start = self.base.relative(theirs), starts.relative(theirs) if starts else None
        if not (ours := met.relative(theirs)) or (base and _is_same(base, theirs)):
            return Kin.STRANGER
        if _is_same(ours, theirs):
            return Kin.FROZEN if result.holds(ours) and not base else Kin.COPY
        if base:
            # A checkpoint of the original's run has left the base in the original's direction.
            is_on_the_way = start and not _is_same(start, base) and _moved_alike(start, theirs, base)
            return Kin.NEAR if is_on_the_way or _gap(ours, theirs) < _gap(ours, base) else Kin.BASE
        ended = result.relative(ours)
        if (starts and not start) or NEARER * _gap(ours, theirs) <= _gap(ours, ended or _zero(ours)):
            return Kin.NEAR
        return Kin.ANCESTOR if starts or result.holds(ours) else Kin.UNSEEN

    @cached_property
    def _originals(self) -> list[tuple[Matrix, bool]]:
        """Each matrix, and whether it is a head. Position embeddings and scales may be the same in any model."""
        heads = {each for layer in self.original.output_layers for each in layer.parameters()}
        return [
            (matrix, each in heads)
            for each in self.original.module.parameters()
            for matrix in Matrices.of([each])
            if each in heads or 1 < len(each) < each.numel()
        ]


def _gap(one: Matrix, other: Matrix) -> float:
    return float((one.entries - other.entries).norm())


def _zero(like: Matrix) -> Matrix:
    return Matrix(like.size, torch.zeros_like(like.entries))


def _moved_alike(one: Matrix, other: Matrix, origin: Matrix) -> bool:
    return is_related(one.entries - origin.entries, other.entries - origin.entries)


def _is_same(one: Matrix, other: Matrix) -> bool:
    """Either may have been stored in 16 bits."""
    return one.size == other.size and any(
        torch.equal(these.entries.to(dtype).float(), those.entries)
        for these, those in ((one, other), (other, one))
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
