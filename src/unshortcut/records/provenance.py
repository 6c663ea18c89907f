"""What went into a model's weights. Every claim about a model follows from this and from its requests."""

import hashlib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from unshortcut.caveats import Caveat
from unshortcut.records.files import Json

# Edited weights began as the original's. The others were trained from a base or from random ones, summed over a frozen
# backbone, or made by the user's trainer.
Origin = Literal["edited", "trained", "summed", "trainer"]
# As --base, and in a record: training began from random weights.
NO_BASE = "none"
# In place of a split, for the images of `debias --unlabelled`. They have no outputs.
UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class TrainingRows:
    """Sorted. Each has its content hash, output indices and split."""

    rows: list[tuple[str, str, str]]

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        # A run holds each hash in several lists, and so shares one string among them.
        cells = (map(sys.intern, line.split(",")) for line in raw.decode().splitlines())
        return cls([(content, label, split) for content, label, split in cells])

    def to_bytes(self) -> bytes:
        return "".join(f"{','.join(row)}\n" for row in self.rows).encode()

    @cached_property
    def hashes(self) -> frozenset[str]:
        return frozenset(content for content, _, _ in self.rows)

    @cached_property
    def unlabelled(self) -> frozenset[str]:
        return frozenset(content for content, _, split in self.rows if split == UNLABELLED)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def train_count(self) -> int:
        return sum(split == "train" for _, _, split in self.rows)

    def count_among(self, contents: Collection[str], classes: Sequence[int] = ()) -> int:
        """A row with several labels keeps its others when one is forgotten, so it counts by its content alone."""
        labels = set(map(str, classes))
        return sum(content in contents or label in labels for content, label, _ in self.rows)


@dataclass(frozen=True)
class BasePin:
    # What finds it again. None for a module.
    name: str | None = None
    # SHA-256 of the tensors that it gives, the same in any form that it comes in.
    digest: str | None = None
    # Its commit on the hub.
    revision: str | None = None
    # The files that its own record lists, if it is one of our models. Only the store has them.
    saw: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Provenance:
    KEYS: ClassVar = ("origin", "base", "base_digest", "base_revision", "replay")

    origin: Origin = "edited"
    base: BasePin = BasePin()
    # Every choice that a replay needs. Release 0.1 kept none.
    plan: Json | None = None
    seed: int = 0
    # The choices in `plan` that depended on the original model, in words, such as "when to stop".
    consulted: Sequence[str] = ()
    environment: Json = field(default_factory=dict)
    # The rows are in the private store. Without it, only their digest and their number are known.
    rows: TrainingRows | None = None
    rows_digest: str | None = None
    row_count: int | None = None
    # Signs that the weights took something from elsewhere too. A stored record has them among its caveats.
    doubts: Sequence[Caveat] = ()

    @property
    def starts_from_base(self) -> bool:
        return (self.plan or {}).get("start") == "base"

    @property
    def unlabelled(self) -> frozenset[str]:
        """The hashes of the images that went in without a label."""
        return self.rows.unlabelled if self.rows else frozenset()

    @property
    def trainer(self) -> str | None:
        return (self.plan or {}).get("trainer") if self.origin == "trainer" else None

    @staticmethod
    def fields_in(record: Mapping[str, Any]) -> Json:
        replay = record.get("replay") or {}
        known = {key: replay[key] for key in ("plan", "seed", "consulted", "environment", "row_count") if key in replay}
        base = {
            "name": record.get("base"),
            "digest": record.get("base_digest"),
            "revision": record.get("base_revision"),
        }
        return known | {"origin": record.get("origin", "edited"), "base": base, "rows_digest": replay.get("rows")}

    def to_json(self) -> Json:
        replay: Json = {"plan": self.plan, "seed": self.seed}
        replay |= {
            "base": self.base.digest if self.starts_from_base else None,
            "rows": self.rows_digest,
            "row_count": self.row_count,
        }
        replay |= {"consulted": list(self.consulted), "environment": self.environment}
        pinned = {"base": self.base.name, "base_digest": self.base.digest, "base_revision": self.base.revision}
        base = {key: value for key, value in pinned.items() if value}
        return {"origin": self.origin, **base, "replay": None if self.plan is None else replay}
