"""SUITE as a TOML file. Everything in it is checked before any work starts."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unshortcut.algorithms.registry import METHODS, find_method
from unshortcut.api.train import DEFAULT_ARCH
from unshortcut.benchmark.study import STUDIES
from unshortcut.benchmark.suite import ORIGINAL, RETRAIN, SWEEP, Dataset, Suite, Table, Variant
from unshortcut.benchmark.suite_keys import (
    MethodKeys,
    ModelKeys,
    ProfilesKeys,
    RatesKeys,
    SuiteKeys,
    TableKeys,
    require_known,
)
from unshortcut.engine.search import StepOptions
from unshortcut.errors import InputError, first_line, unknown
from unshortcut.models.loading import PathLike
from unshortcut.options import build_options, expected
from unshortcut.user import code as user_code

PACKAGED = Path(__file__).with_name("suites")
_DEFAULT_COLUMNS = {
    "forget": ["retain_accuracy", "forget_accuracy", "recovery.rebias", "recovery.relearn", "verdict"],
    "debias": ["accuracy", "worst_group_accuracy", "drops.demographic_parity", "drops.equalized_odds"],
}
_SWEPT_COLUMNS = ["train.retain_accuracy", "train.forget_accuracy", "retain_accuracy", "forget_accuracy"]


def find_suite(suite: PathLike) -> Path:
    packaged = {file.stem: file for file in sorted(PACKAGED.glob("*.toml"))}
    file = packaged.get(str(suite), Path(suite).expanduser())
    if not file.is_file():
        raise unknown("suite", str(suite), [*packaged, *STUDIES], "Name one of these, or a TOML file that exists.")
    return file


def read_suite(file: Path, profile: str | None, seeds: int | None) -> Suite:
    """The suite under one profile, by default its first."""
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the suite {file} as UTF-8 TOML: {first_line(error)}.") from error
    with _blamed(file):
        whole = ProfilesKeys.model_validate(content)
        profile = profile or next(iter(whole.profiles), None)
        require_known("profile", filter(None, [profile]), whole.profiles)
        keys = SuiteKeys.model_validate(_under(whole, profile))
    folder, variants, tables = file.absolute().parent, {}, []
    datasets: dict[str, Dataset] = {}
    for name, part in keys.datasets.items():
        with _blamed(file, "datasets", name):
            require_known("row", part.skip, keys.methods)
            dataset = _dataset(name, keys, folder, seeds)
            parts = {f"{name}/{each}": replace(dataset, target=each) for each in part.classes}
            datasets |= parts if len(parts) > 1 else {name: dataset}
    for name, row in keys.methods.items():
        with _blamed(file, "methods", name):
            variants[name] = _variant(name, row, keys.budget, {})
    for name, table in (keys.tables or {"results": TableKeys()}).items():
        with _blamed(file, "tables", name):
            named = table.rows or [ORIGINAL, *keys.methods]
            require_known("row", named, [ORIGINAL, *keys.methods])
            stepping = [row for row in named if table.rates and row != ORIGINAL and _takes_steps(variants[row].method)]
            rows = {row: [row] for row in named}
            rows |= {row: _add_rates(row, keys.methods[row], table, variants) for row in stepping}
            tables.append(_table(name, table, rows, keys, datasets, variants))
    if sweep := keys.sweep:
        with _blamed(file, SWEEP):
            if SWEEP in keys.tables:
                raise InputError("The sweep makes the table 'sweep'. Give the one under [tables] another name.")
            points = (point for each in sweep.methods for point in _add_rates(each, MethodKeys(), sweep, variants))
            title = "Every method at fixed rates"
            table = TableKeys(title=title, datasets=sweep.datasets, rates=sweep.rates, seeds=sweep.seeds)
            tables.append(_table(SWEEP, table, {ORIGINAL: [ORIGINAL, *points]}, keys, datasets, variants))
    return Suite(file.stem, profile, datasets, variants, tables, keys.plots, folder)


@contextmanager
def _blamed(file: Path, *place: str) -> Iterator[None]:
    """Name the file and its table in an error, in one line."""

    def blame(path: list[str], message: object) -> InputError:
        return InputError(f"{file}, [{'.'.join(path)}]: {message}" if path else f"{file}: {message}")

    try:
        yield
    except InputError as error:
        raise blame(list(place), error) from error.__cause__
    except ValidationError as error:
        first = error.errors()[0]
        path = [key for key in first["loc"] if isinstance(key, str)]
        if first["type"] == "value_error":
            raise blame(path, first["ctx"]["error"]) from None
        raise blame(path[:-1], f"{path[-1]} must be {expected(error)}, but got {first['input']!r}.") from None


def _under(whole: ProfilesKeys, profile: str | None) -> dict[str, Any]:
    """The file with the profile laid over it, and under that the earlier profile that it `extends`."""
    if profile is None:
        return whole.model_extra or {}
    changes, names = dict(whole.profiles[profile]), list(whole.profiles)
    if (parent := changes.pop("extends", None)) is not None and parent not in names[: names.index(profile)]:
        raise InputError(f"The profile {profile} extends {parent!r}. Name a profile that stands above it.")
    return _merged(_under(whole, parent), changes)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, and `false` drops one. Anything else is replaced."""
    merged = base | changes
    for key in (key for key in changes if isinstance(base.get(key), dict)):
        if changes[key] is False:
            del merged[key]
        elif isinstance(changes[key], dict):
            merged[key] = _merged(base[key], changes[key])
    return merged


def _dataset(name: str, suite: SuiteKeys, folder: Path, seeds: int | None) -> Dataset:
    keys = suite.datasets[name]
    given = {key: getattr(keys, key) or getattr(suite, key) for key in ModelKeys.model_fields if key != "train"}
    given = {key: value for key, value in given.items() if value}
    for key in given.keys() & {"model", "base", "labels", "preprocess", "label_map"}:
        given[key] = _located(given[key], folder) if isinstance(given[key], str) else given[key]
    if given and "model" not in given:
        raise InputError(f'{min(given)} describes a model of your own. Add model = "FILE", or use the table `train`.')
    if given and keys.train.arguments():
        raise InputError("Give either model or train: a model of your own is not trained again.")
    return Dataset(
        name=name,
        target=next(iter(keys.classes), None),
        classes=keys.classes,
        forget=keys.forget,
        attributes=keys.attribute,
        seeds=seeds or keys.seeds or suite.seeds,
        manifest=keys.manifest and str(folder / Path(keys.manifest).expanduser()),
        limit=keys.limit.model_dump(exclude_none=True),
        embedded=keys.embedded or None,
        train={} if given else {"arch": DEFAULT_ARCH} | suite.train.arguments() | keys.train.arguments(),
        model=given.pop("model", None),
        base=given.pop("base", None),
        trainer=given.pop("trainer", None),
        hints=given,
    )


def _located(name: str, folder: Path) -> str:
    """The absolute path of a file beside the suite or in the current folder. Anything else may be a hub id."""
    try:
        paths = (start / Path(name).expanduser() for start in (folder, Path.cwd()))
        return next((str(path) for path in paths if path.exists()), name)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot look for {name[:80]!r}: {first_line(error)}.") from None


def _variant(row: str, keys: MethodKeys, budget: dict[str, Any], changes: dict[str, Any]) -> Variant:
    if row == ORIGINAL:
        raise InputError(f"The row {ORIGINAL!r} is the trained model. Give this one another name.")
    name, options = keys.method or row, (keys.model_extra or {}) | changes
    if user_code.is_code(name):
        if options:
            raise InputError(f"{name} takes no options. Write a function for each setting, and give each a row.")
        return Variant(name, {}, keys.alone)
    require_known("method", [name], METHODS)
    options = budget | options if _takes_steps(name) else options
    typed = asdict(build_options(METHODS[name].options, options, name))
    return Variant(name, {key: typed[key] for key in (key.replace("-", "_") for key in options)}, keys.alone)


def _takes_steps(method: str) -> bool:
    return method in METHODS and issubclass(METHODS[method].options, StepOptions)


def _add_rates(row: str, method: MethodKeys, keys: RatesKeys, variants: dict[str, Variant]) -> list[str]:
    """Add a variant of the row for each rate, and return their names. Tables share those that they have in common."""
    stem = ", ".join(filter(None, [row, keys.label]))
    rates = {f"{stem} at {rate:g}" if rate != "search" else f"{stem}, searched": rate for rate in keys.rates}
    for name, rate in rates.items():
        changes = keys.options | {"lr": None if rate == "search" else rate}
        point = replace(_variant(row, method, {}, changes), swept=True)
        if variants.setdefault(name, point) != point:
            raise InputError(f"The row {name!r} exists with other options. Add a label, or rename the other.")
    return list(rates)


def _table(
    name: str,
    keys: TableKeys,
    named: dict[str, list[str]],
    suite: SuiteKeys,
    datasets: dict[str, Dataset],
    variants: dict[str, Variant],
) -> Table:
    """`named` has the rows that each name in the file stands for."""
    require_known("dataset", keys.datasets, [*suite.datasets, *datasets])
    wanted = keys.datasets or list(datasets)
    chosen = {key: each for wish in wanted for key, each in datasets.items() if wish in (key, each.name)}
    rows = {
        key: [row for stem, its in named.items() if stem not in suite.datasets[each.name].skip for row in its]
        for key, each in chosen.items()
    }
    for key, dataset in chosen.items():
        for variant in (variants[row] for row in rows[key] if row != ORIGINAL):
            if variant.method == RETRAIN and variant.options and dataset.trainer:
                raise InputError(f"The trainer of {key} decides how it is retrained. Give retrain no options.")
            if variant.alone and not dataset.target:
                raise InputError(f"alone gives a method the class's images, and {key} names no class. Skip that row.")
            if not user_code.is_code(variant.method):
                find_method(variant.method, dataset.job)
    usual = [column for dataset in chosen.values() for column in _DEFAULT_COLUMNS[dataset.job]]
    columns = keys.columns or (_SWEPT_COLUMNS if keys.rates else list(dict.fromkeys(usual)))
    return Table(name, keys.title or name, rows, columns, keys.seeds, bool(keys.rates))
