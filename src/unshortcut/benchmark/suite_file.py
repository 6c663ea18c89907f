"""SUITE as a TOML file. Everything in it is checked before any work starts."""

import tomllib
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from unshortcut.algorithms.registry import METHODS, find_method
from unshortcut.api.train import DEFAULT_ARCH
from unshortcut.benchmark.output.columns import COLUMNS
from unshortcut.benchmark.sections import Section, merged
from unshortcut.benchmark.study import STUDIES
from unshortcut.benchmark.suite import ORIGINAL, PLOTS, SWEEP, Dataset, Suite, Table, Variant
from unshortcut.datasets.fashion import CLASSES
from unshortcut.datasets.filters import parse_filter
from unshortcut.engine.search import StepOptions
from unshortcut.engine.training import Recipe
from unshortcut.errors import InputError, first_line, unknown
from unshortcut.models.formats.timm import require_architecture
from unshortcut.models.loading import PathLike
from unshortcut.options import build_options

PACKAGED = Path(__file__).with_name("suites")
_KEYS = ("seeds", "plots", "sweep", "train", "budget", "datasets", "methods", "tables")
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


def read_suite(file: Path, profile: str | None, seeds: int | None) -> tuple[Suite, dict[str, Path]]:
    """The suite under one profile, by default its first, and the manifests that the file names."""
    try:
        top = Section(tomllib.loads(file.read_text(encoding="utf-8-sig")), str(file))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the suite {file} as UTF-8 TOML: {first_line(error)}.") from error
    top.allow(*_KEYS, "profiles")
    profiles = top.sections("profiles")
    profile = profile or next(iter(profiles), None)
    if profile is not None:
        top.require_known("profile", [profile], profiles)
        profiles[profile].allow(*_KEYS)
        top = Section(merged(top.values, profiles[profile].values), top.origin)
    parts = top.sections("datasets")
    if not parts:
        raise top.error("The suite has no dataset. Add a table such as [datasets.mine].")
    datasets = {name: _dataset(name, part, top, seeds) for name, part in parts.items()}
    budget = top.section("budget")
    with budget.blamed():
        build_options(StepOptions, budget.values, "the budget")
    variants = {name: _variant(name, part, budget.values) for name, part in top.sections("methods").items()}
    if not variants:
        raise top.error("The suite has no method. Under [methods], add a line such as cupid = {}.")
    skipped = {name: part.names("skip") for name, part in parts.items()}
    for name, part in parts.items():
        part.require_known("row", skipped[name], variants)
    described = top.sections("tables") or {"results": top.section("tables")}
    tables = [_table(name, part, datasets, variants, skipped) for name, part in described.items()]
    if "sweep" in top.values:
        swept = _swept(top.section("sweep"), variants)
        variants |= swept
        table = {key: value for key, value in top.section("sweep").values.items() if key in ("datasets", "seeds")}
        table |= {"title": "Every method at fixed rates", "rows": [ORIGINAL, *swept], "columns": _SWEPT_COLUMNS}
        tables.append(_table(SWEEP, Section(table, top.origin, "sweep"), datasets, variants, skipped))
    plots = top.names("plots")
    top.require_known("plot", plots, PLOTS)
    manifests = {name: text for name, part in parts.items() if (text := part.text("manifest"))}
    suite = Suite(file.stem, profile, datasets, variants, tables, plots)
    return suite, {name: file.parent / Path(text).expanduser() for name, text in manifests.items()}


def _dataset(name: str, part: Section, top: Section, seeds: int | None) -> Dataset:
    part.allow("manifest", "embedded", "class", "forget", "attribute", "seeds", "limit", "train", "skip")
    target, forget, attributes = part.text("class"), part.text("forget"), part.names("attribute")
    if (target is None) == (forget is None):
        raise part.error('Give either class = "NAME" to forget a class, or forget = "FILTER" to debias.')
    if forget:
        with part.blamed():
            parse_filter(forget)
        if not attributes:
            raise part.error('Debiasing is scored by group. Add attribute = "COLUMN".')
    limit = part.section("limit")
    limit.allow("train", "val", "test")
    part.require_known("embedded class", part.names("embedded"), CLASSES)
    if len(part.names("embedded")) == 1:
        raise part.error("embedded needs two classes or more.")
    own_seeds = part.count("seeds") or top.count("seeds") or 1
    return Dataset(
        name=name,
        target=target,
        forget=forget,
        attributes=attributes,
        seeds=seeds or own_seeds,
        train={"arch": DEFAULT_ARCH} | _training(top.section("train")) | _training(part.section("train")),
        limit={split: count for split in limit.values if (count := limit.count(split))},
        embedded=part.names("embedded") or None,
    )


def _training(part: Section) -> dict[str, Any]:
    names = [field.name for field in fields(Recipe)]
    part.allow("arch", "size", *names)
    given = {"arch": part.text("arch"), "size": part.count("size")}
    with part.blamed():
        require_architecture(part.values.get("arch", DEFAULT_ARCH))
        recipe = build_options(Recipe, {key: part.values[key] for key in names if key in part.values}, "train")
    return {key: value for key, value in (asdict(recipe) | given).items() if key in part.values}


def _variant(name: str, part: Section, budget: dict[str, Any]) -> Variant:
    if name == ORIGINAL:
        raise part.error(f"The row {ORIGINAL!r} is the trained model. Give this one another name.")
    method_name = part.text("method") or name
    part.require_known("method", [method_name], METHODS)
    method = METHODS[method_name]
    options = {key: value for key, value in part.values.items() if key != "method"}
    if issubclass(method.options, StepOptions):
        options = budget | options
    with part.blamed():
        typed = asdict(build_options(method.options, options, method.name))
    return Variant(method.name, {key: typed[key] for key in (key.replace("-", "_") for key in options)})


def _swept(part: Section, variants: dict[str, Variant]) -> dict[str, Variant]:
    part.allow("methods", "rates", "options", "datasets", "seeds")
    names, rates = part.names("methods"), part.values.get("rates")
    if not (names and isinstance(rates, list) and rates and all(type(rate) in (int, float) for rate in rates)):
        raise part.error('A sweep needs methods and rates, such as methods = ["neggrad"] and rates = [1e-5, 1e-4].')
    rows = {
        f"{name} at {rate:g}": part.section("options").values | {"method": name, "lr": rate}
        for name in names
        for rate in rates
    }
    for taken in rows.keys() & variants.keys():
        raise part.error(f"The sweep makes the row {taken!r}. Give the one under [methods] another name.")
    return {row: _variant(row, Section(values, part.origin, part.path), {}) for row, values in rows.items()}


def _table(
    name: str, part: Section, datasets: dict[str, Dataset], variants: dict[str, Variant], skipped: dict[str, list[str]]
) -> Table:
    part.allow("title", "datasets", "rows", "columns", "seeds")
    chosen, named = part.names("datasets") or list(datasets), part.names("rows") or [ORIGINAL, *variants]
    part.require_known("dataset", chosen, datasets)
    part.require_known("row", named, [ORIGINAL, *variants])
    rows = {dataset: [row for row in named if row not in skipped[dataset]] for dataset in chosen}
    with part.blamed():
        for dataset, its_rows in rows.items():
            for row in filter(variants.__contains__, its_rows):
                find_method(variants[row].method, datasets[dataset].job)
    usual = [column for dataset in chosen for column in _DEFAULT_COLUMNS[datasets[dataset].job]]
    columns = part.names("columns") or list(dict.fromkeys(usual))
    part.require_known("column", columns, COLUMNS)
    return Table(name, part.text("title") or name, rows, columns, part.count("seeds"))
