"""One cell's work: make its model with the ordinary verbs, and audit it once."""

import json
import time
import traceback
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from unshortcut import records
from unshortcut.api.debias import debias
from unshortcut.api.forget import forget
from unshortcut.api.result import Result
from unshortcut.api.train import train
from unshortcut.auditing.classes.recovery import recover
from unshortcut.auditing.diagnosis.attribute import attribute_probe
from unshortcut.auditing.figures import model_figures
from unshortcut.auditing.subject import Subject
from unshortcut.audits.references import base_of
from unshortcut.audits.subjects import ScoredRows
from unshortcut.benchmark.experiments import paper_measures, rates
from unshortcut.benchmark.experiments.cells import Cell
from unshortcut.benchmark.study import Inputs, Run
from unshortcut.benchmark.suite import ORIGINAL, Dataset, Suite, main_rows
from unshortcut.datasets.filters import parse_filter
from unshortcut.datasets.readers.csv_table import clean_name
from unshortcut.datasets.sources import read_listing
from unshortcut.errors import InputError, UserCodeError, first_line
from unshortcut.metrics.estimates import with_intervals
from unshortcut.models.hardware import has_bfloat16, repeatable
from unshortcut.models.loading import load_model
from unshortcut.records import Record
from unshortcut.session import BoundModel, Session, as_names
from unshortcut.user import code as user_code


@dataclass(frozen=True)
class Experiment:
    """All that a worker needs. It reads the manifest and the original from the run's folder."""

    suite: Suite
    cell: Cell
    run: Run
    # Pictures are drawn for the first seed only.
    is_pictured: bool
    is_attacked: bool

    @property
    def dataset(self) -> Dataset:
        return self.suite.datasets[self.cell.dataset]

    @property
    def traces_ascent(self) -> bool:
        """Figure 1b follows one NegGrad, and none of its variants."""
        suite, cell = self.suite, self.cell
        rows = main_rows((table.rows for table in suite.tables), cell.dataset)
        first = next((row for row in rows if row != ORIGINAL and suite.variants[row].method == "neggrad"), None)
        return "shortcut" in suite.figures and cell.row == first

    @property
    def manifest(self) -> Path:
        return self.run.folder.manifest(self.dataset.name)

    @property
    def original(self) -> str | Path:
        """The model that the cell starts from. Other models are measured and dropped."""
        return self.dataset.model or self.run.model_folder(f"seed-{self.cell.seed}")


class Measured(NamedTuple):
    content: dict[str, Any]
    maps: dict[str, np.ndarray]


def measure(experiment: Experiment) -> Measured:
    try:
        return _measure(experiment)
    except Exception as error:  # Whatever one cell does wrong, the run reports it and goes on.
        return failure(error)
    finally:
        # Other workers may share the GPU.
        torch.cuda.empty_cache()


def failure(error: BaseException) -> Measured:
    content = {"status": "failed", "error": str(error)}
    if not isinstance(error, InputError):
        content |= {"error": f"{type(error).__name__}: {first_line(error)}.", "traceback": _traceback(error)}
    elif isinstance(error, UserCodeError) and error.__cause__:
        content["traceback"] = _traceback(error.__cause__)
    return Measured(content, {})


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _measure(experiment: Experiment) -> Measured:
    cell, dataset = experiment.cell, experiment.dataset
    _warm_up(experiment.run.device, any(variant.method == "lora" for variant in experiment.suite.variants.values()))
    original = _original(experiment) if cell.row == ORIGINAL else experiment.original
    if not (dataset.model or Path(original).exists()):
        raise InputError("The original model could not be trained.")
    session = _session(
        experiment.manifest, experiment.run.inputs, json.dumps(dataset.hints | {"device": experiment.run.device})
    )
    subject, rows = _subject(experiment, session, original)
    start, conditions = time.perf_counter(), parse_filter(dataset.forget) if dataset.forget else None
    with repeatable(cell.seed, session.device):
        figures, evidence = model_figures(subject, conditions), {}
        if rows and subject.classes and experiment.is_attacked:
            recovery = recover(subject, "weights")
            figures["recovery"], evidence["evidence"] = recovery.figures, asdict(recovery.evidence)
            if cell.row == ORIGINAL and (base := base_of(session, {"model": rows.audited}, dataset.base)):
                evidence["base_evidence"] = asdict(recover(rows.subject(base), "weights").evidence)
        if subject.attributes:
            probed = with_intervals(attribute_probe=attribute_probe(subject))
            figures |= probed | {"intervals": figures["intervals"] | probed["intervals"]}
        studied = _studies(experiment, session, subject)
        is_pictured = experiment.is_pictured and "grad-cam" in experiment.suite.figures
        maps = paper_measures.attention(subject, conditions) if is_pictured else {}
    # Results get published, so they name no image.
    record = {key: value for key, value in records.public_part(subject.record.to_json()).items() if key != "curves"}
    content: dict[str, Any] = {"status": "done", "record": record, "figures": figures, "studies": studied} | evidence
    content |= {"class_count": len(subject.test.labels.unique()), "measuring_seconds": time.perf_counter() - start}
    # A value that JSON cannot hold must fail here, as this cell's error.
    records.to_json(content)
    return Measured(content, maps)


def _subject(experiment: Experiment, session: Session, original: str | Path) -> tuple[Subject, ScoredRows | None]:
    """The cell's model with its images. One of a table's rates has no `ScoredRows`, and is never attacked."""
    suite, cell, dataset = experiment.suite, experiment.cell, experiment.dataset
    if suite.is_swept(cell.row) and dataset.target:
        return rates.unlearned(session, original, dataset, suite.variants[cell.row], cell.seed), None
    result = None if cell.row == ORIGINAL else _unlearn(experiment)
    with repeatable(cell.seed, session.device):
        columns = session.data.listing.attribute_columns(dataset.attributes)
        bound = _bound(session, original, result) if result else session.open(original)
        rows = ScoredRows(session, bound, as_names(dataset.target), columns, cell.seed)
        return rows.subject(bound), rows


def _bound(session: Session, original: str | Path, result: Result) -> BoundModel:
    """The result, seeing the images as its original does."""
    stored = load_model(original, session.hints, session.notes)
    return session.join(replace(stored, module=result.model, record=Record.from_json(result.record), mark=None))


def _original(experiment: Experiment) -> str | Path:
    dataset, run, seed = experiment.dataset, experiment.run, experiment.cell.seed
    settings = {"attributes": dataset.attributes, "seed": seed, "device": run.device, **dataset.train}
    return dataset.model or run.model(f"seed-{seed}", lambda out: train(experiment.manifest, out=out, **settings))


def _unlearn(experiment: Experiment) -> Result:
    suite, cell, dataset = experiment.suite, experiment.cell, experiment.dataset
    variant = suite.variants[cell.row]
    sources = experiment.original, _rows_of_class(experiment) if variant.alone else experiment.manifest
    named = {"method": variant.method, "trainer": suite.trainer(cell.dataset, cell.row)}
    own = {key: user_code.load(name, suite.folder) for key, name in named.items() if name and user_code.is_code(name)}
    common: dict[str, Any] = {"method": variant.method, "options": variant.options, "base": dataset.base, **own}
    common |= {"seed": cell.seed, "device": experiment.run.device, **dataset.hints}
    # To the user's own code, debiasing is forgetting the biased rows.
    if dataset.target or own:
        return forget(*sources, dataset.target, forget=dataset.forget, **common)
    return debias(*sources, dataset.attributes, forget=dataset.forget, **common)


def _rows_of_class(experiment: Experiment) -> pd.DataFrame:
    table = read_listing(experiment.manifest).table
    return table[table["label"] == clean_name(experiment.dataset.target or "")]


def _studies(experiment: Experiment, session: Session, subject: Subject) -> dict[str, Any]:
    """What the CUPID paper's figures need beyond an audit."""
    wanted = set(experiment.suite.figures)
    studied: dict[str, Any] = {}
    if not (subject.classes and subject.attributes):
        return {}
    if experiment.cell.row == ORIGINAL and wanted & {"shortcut", "partition"}:
        studied |= {
            "learning": paper_measures.learning(subject),
            "sharpness": paper_measures.sharpness_by_side(subject),
        }
    if experiment.traces_ascent:
        studied["ascent"] = paper_measures.ascent(subject, session.open(experiment.original).model)
    return studied


@lru_cache(maxsize=4)
def _session(manifest: Path, inputs: Inputs, shared: str) -> Session:
    """Audits of one dataset share its decoded images. Methods do not, since decoding is part of their time."""
    return Session(manifest, json.loads(shared), reads_test=True)


@cache
def _warm_up(device: str, needs_peft: bool) -> None:
    """Pay for late imports and the device's start now, or the first method in each process would."""
    import_module("sklearn.linear_model")
    if needs_peft and find_spec("peft"):
        import_module("peft")
    with repeatable(0, torch.device(device)):
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(6, 2))
        optimizer = torch.optim.AdamW(layers.to(device).parameters(), fused=True)
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=has_bfloat16(torch.device(device))):
            layers(torch.ones(2, 3, 8, 8, device=device)).sum().backward()
        optimizer.step()
