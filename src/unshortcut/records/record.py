"""A model's record: how its weights were made, and what was removed from it. It is JSON only in files and results."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from unshortcut.caveats import Caveat, described
from unshortcut.errors import InputError
from unshortcut.records.files import FORMAT_VERSION, Json
from unshortcut.records.provenance import Provenance


@dataclass(frozen=True)
class File:
    # Release 0.1 kept no names.
    name: str | None
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one command removed. docs/forgetting-images.md explains each field."""

    when: str = ""
    ticket: str | None = None
    classes: list[str] = field(default_factory=list)
    # What DATA called those classes, and the hashes of their images.
    labels: list[str] = field(default_factory=list)
    class_images: list[str] = field(default_factory=list)
    filters: list[str] = field(default_factory=list)
    # SHA-256 hashes, of "files" or of a Dataset's "items".
    images: list[str] = field(default_factory=list)
    hashed: str = "files"
    count: int = 0
    files: list[File] = field(default_factory=list)
    # Covered too, though they did not train the model.
    test_files: list[File] = field(default_factory=list)
    # The names of those files that were not asked for, but found as copies.
    copies: list[str] = field(default_factory=list)
    perceptual: list[str] = field(default_factory=list)
    # The hashes of look-alikes that stayed: those that may be copies, and those that the user says are none.
    doubtful: list[str] = field(default_factory=list)
    not_copies: list[str] = field(default_factory=list)
    method: str | None = None
    exact: bool = False
    goal_met: bool = False
    weights_before: str | None = None
    weights_after: str = ""

    def __bool__(self) -> bool:
        return bool(self.classes or self.filters or self.hashes)

    @property
    def hashes(self) -> set[str]:
        return {*self.images, *(each.sha256 for each in self.test_files)}

    @property
    def listed(self) -> list[File]:
        return self.files or [File(None, each) for each in self.images]


@dataclass(frozen=True)
class Decoding:
    """The choices that change an image's pixels. A record keeps them, so that its sums and replays still fit."""

    # Large pictures are decoded at a smaller size.
    draft: bool = True
    # The bits that DATA's 16-bit pictures use. None until one is met, and then found from a sample of them.
    bits: int | None = None
    # 16-bit colour pictures are scaled by those bits too.
    scales_colour: bool = True


@dataclass(frozen=True)
class DroppedOutput:
    index: int
    name: str


@dataclass(frozen=True)
class StoreMark:
    digest: str
    # The model must not be trained on without its store.
    required: bool


@dataclass(frozen=True)
class Hashes:
    """Of the weights that came in, and of DATA's rows with their files' sizes."""

    weights: str | None = None
    data: str | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    """The default one is false, and stands for a model that we did not make."""

    job: str | None = None
    method: str | None = None
    seed: int = 0
    # Decoding, search and method, without start-up, input checks or saving.
    seconds: float | None = None
    missed: list[str] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    exact: bool = False
    access: str | None = None
    debiased: bool = False
    layers: float = 1.0
    fitted_on_val: bool = False
    selected_on_val: bool = False
    classes: list[str] = field(default_factory=list)
    forgotten_classes: list[str] = field(default_factory=list)
    class_count: int = 0
    dropped_outputs: list[DroppedOutput] = field(default_factory=list)
    task: str | None = None
    decoding: Decoding = Decoding()
    recipe: Json | None = None
    trained_rows: int | None = None
    hashes: Hashes = Hashes()
    history: list[Request] = field(default_factory=list)
    # Files that a request covers, and that DATA held only after it.
    found_later: list[File] = field(default_factory=list)
    # The files that were searched for copies of every removed image, and cleared. Only the store has them.
    screened: frozenset[str] = frozenset()
    store: StoreMark | None = None
    # Where the stores of the models before this one lay.
    earlier_stores: list[str] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    # What a format needs in order to open the model again, and its own files do not keep.
    format: Json = field(default_factory=dict)
    # Figures and settings for people to read. Nothing is decided by them.
    report: Json = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self != Record()

    @property
    def goal_met(self) -> bool:
        return not self.missed

    @property
    def is_removable(self) -> bool:
        return bool((self.recipe or {}).get("removable"))

    @property
    def filters(self) -> list[str]:
        asked = [text for request in self.history for text in request.filters]
        return list(dict.fromkeys([*(self.recipe or {}).get("without", []), *asked]))

    @property
    def removed_hashes(self) -> set[str]:
        return {content for request in self.history for content in request.hashes}

    @property
    def removed_files(self) -> list[File]:
        return [each for request in self.history for each in (*request.listed, *request.test_files)] + self.found_later

    @property
    def has_removed_rows(self) -> bool:
        return bool(self.filters or any(request.images or request.test_files for request in self.history))

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """`content` has today's keys: see `upgrade`."""
        typed = {key: content[key] for key in _PLAIN_FIELDS & content.keys()}
        rest = {key: value for key, value in content.items() if key not in {*typed, *_FORMAT_KEYS, *_DERIVED_KEYS}}
        typed |= {"format": {key: content[key] for key in _FORMAT_KEYS if key in content}, "report": rest}
        try:
            return _RECORDS.validate_python(typed | {"provenance": Provenance.fields_in(content)})
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"The model's record is damaged at {key}. Copy the model's folder again.") from error

    def to_json(self) -> Json:
        plain = {each.name: _plain(getattr(self, each.name)) for each in fields(self) if each.name in _PLAIN_FIELDS}
        derived = {"goal_met": self.goal_met, **self.provenance.to_json(), **described(self.caveats)}
        return {"format_version": FORMAT_VERSION, **plain, **derived, **self.report, **self.format}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return asdict(value) if hasattr(value, "__dataclass_fields__") else value


_PLAIN_FIELDS = {each.name for each in fields(Record)} - {"provenance", "screened", "format", "report"}
_FORMAT_KEYS = ("checkpoint", "prompts", "preprocess")
_DERIVED_KEYS = ("format_version", "goal_met", "notes", *Provenance.KEYS)
_RECORDS: TypeAdapter[Any] = TypeAdapter(Record)
