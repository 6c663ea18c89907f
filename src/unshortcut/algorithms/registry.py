"""The one list of methods, which feeds the command line, the benchmarks and the contract test."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_type_hints

from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job, JobKind
from unshortcut.engine.search import StepOptions, search_depths
from unshortcut.errors import InputError, unknown

Need = Literal[
    "retain",
    "attributes",
    "biased-rows",
    "cue",
    "every-class",
    "head",
    "head-bias",
    "multi-label",
    "sums",
    "unlabelled",
]
Run = TypeVar("Run", bound=Callable[[Job, Any], Outcome])

NEEDS: dict[Need, str] = {
    "retain": "images of the classes that stay",
    "attributes": "an attribute column (--attribute)",
    "biased-rows": "the biased rows (--forget or --attribute)",
    "cue": "a small mark that the biased rows share, and none was found",
    "every-class": "images of every class of the model",
    "head": "a model that ends in a linear layer",
    "head-bias": "a model that ends in a linear layer with a bias",
    "multi-label": "a multi-label model",
    "sums": "an unchanged model from train --removable, with its private store and its training rows",
    "unlabelled": "unlabelled images (--unlabelled)",
}


@dataclass(frozen=True)
class Method:
    name: str
    jobs: tuple[JobKind, ...]
    needs: tuple[Need, ...]
    options: type
    function: Callable[[Job, Any], Outcome]
    multi_label: bool = False
    # It can forget single images. The others move or hide a whole class's output.
    images: bool = False
    # It discards the original's weights and trains again, so it can serve --access weights.
    retrains: bool = False
    # It is held to the default --max-loss. The published methods keep their own, wider limits.
    strict: bool = False

    def run(self, job: Job, options: Any) -> Outcome:
        if isinstance(options, StepOptions):
            return search_depths(self.function, job, options)
        return self.function(job, options)

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    def lacking(self, offered: Collection[Need]) -> list[str]:
        unserved = (
            ["a model that picks one class per image"] if "multi-label" in offered and not self.multi_label else []
        )
        return unserved + [NEEDS[need] for need in self.needs if need not in offered]

    def require(self, kind: JobKind, offered: Collection[Need], *, for_images: bool = False) -> None:
        if lacking := self.lacking(offered):
            usable = [name for name in serving(kind, for_images) if not METHODS[name].lacking(offered)]
            raise InputError(
                f"Method {self.name} needs {' and '.join(lacking)}. These work without: {', '.join(usable)}."
            )


METHODS: dict[str, Method] = {}


def method(name: str, *jobs: JobKind, needs: tuple[Need, ...] = (), **traits: Any) -> Callable[[Run], Run]:
    """Register `run(job, options)`. The annotation of `options` is the dataclass that `--set` fills.

    `traits` are the remaining fields of `Method`.
    """

    def register(run: Run) -> Run:
        if name in METHODS:
            raise ValueError(f"Two methods are named {name!r}.")
        METHODS[name] = Method(name, jobs, needs, get_type_hints(run)["options"], run, **traits)
        return run

    return register


def serving(kind: JobKind, for_images: bool = False) -> list[str]:
    return [name for name, each in METHODS.items() if (each.images if for_images else kind in each.jobs)]


def find_method(name: str, kind: JobKind, *, for_images: bool = False) -> Method:
    names = serving(kind, for_images)
    if name in METHODS and name not in names:
        cause = "cannot forget single images" if for_images else f"is not for {kind}"
        raise InputError(f"Method {name} {cause}. Use one of: {', '.join(names)}.")
    if name not in names:
        raise unknown("method", name, names)
    return METHODS[name]


def offered_by(job: Job) -> set[Need]:
    head, covered = job.model.head, set(job.train.present) | set(job.forgotten)
    holds: dict[Need, object] = {
        "retain": len(job.retain),
        "attributes": job.attributes,
        "biased-rows": len(job.to_forget),
        "cue": job.cues,
        "every-class": len(covered) == job.model.class_count,
        "head": head,
        "head-bias": head and head.has_bias,
        "multi-label": job.train.task.is_multi_label,
        "sums": job.removable_head,
        "unlabelled": job.teacher,
    }
    return {need for need, value in holds.items() if value}
